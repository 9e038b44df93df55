"""Trains on two ranks once for each case named in a JSON argument, and prints what each rank saw.

One pair of processes runs every case, because importing PyTorch takes longer than any of them.
"""

import contextlib
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import firstfault

SAMPLE = 27  # the second row of rank 1's fourth batch


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, x):
        size = (x[:, 3] * self.scale[3]).abs().sqrt()  # its gradient belongs to rank 1's shard
        other = (x[:, 0] * self.scale[0]).abs().sqrt()  # and this one's to rank 0's
        return x * (size + other)[:, None] + x[:, 1:2].log()


class Unloadable(TensorDataset):
    def __getitem__(self, index):
        if index == 10:  # in rank 0's second batch
            raise OSError("unreadable")
        return super().__getitem__(index)


def training(
    wrap, fault=None, loads=True, norm=False, clip=None, without=None, gather=False, by_hand=False, bfloat16=False
):
    torch.manual_seed(0)
    x, y = torch.rand(48, 4) + 0.5, torch.rand(48, 1)
    column, value = {"forward": (1, -1.0), "backward": (0, 0.0), "input": (2, torch.nan)}.get(fault, (2, 1.0))
    x[SAMPLE, column] = value
    data = (TensorDataset if loads else Unloadable)(x, y)
    model = nn.Sequential(Gate(), nn.Linear(4, 6), nn.BatchNorm1d(6) if norm else nn.Tanh(), nn.Linear(6, 1))
    if wrap == "fsdp":
        policy = MixedPrecisionPolicy(torch.bfloat16 if bfloat16 else None)
        for part in (model[0], model[1], model):
            fully_shard(part, mp_policy=policy)
    elif wrap in ("flat", "orig"):
        options = {"device_id": torch.device("cpu"), "auto_wrap_policy": ModuleWrapPolicy([Gate])}
        model = FullyShardedDataParallel(model, use_orig_params=wrap == "orig", **options)
    elif wrap == "ddp":
        model = DistributedDataParallel(model)
    optimizer = None if by_hand else torch.optim.Adam(model.parameters(), lr=0.01)
    for step, (inputs, targets) in enumerate(DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))):
        if step == without:
            continue
        model.zero_grad()
        outputs = model(inputs).float()
        loss = nn.functional.mse_loss(outputs, targets)
        if gather:
            everyone = [torch.zeros_like(outputs), torch.zeros_like(outputs)]
            dist.all_gather(everyone, outputs.detach())
            loss = loss * torch.cat(everyone).std()
        if fault == "loss" and (step, dist.get_rank()) == (3, 1):
            loss = loss + torch.zeros(()).log()
        (loss * (1e24 if fault == "huge" and step == 3 else 1)).backward()
        for parameter in model.parameters() if wrap == "none" else ():
            dist.all_reduce(parameter.grad)
        if clip and wrap in ("flat", "orig"):
            model.clip_grad_norm_(0.1)
        elif clip:
            (firstfault if clip == "safe" else nn.utils).clip_grad_norm_(model.parameters(), 0.1)
        if not by_hand:
            optimizer.step()
            continue
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
    return torch.cat([getattr(part, "_local_tensor", part).flatten() for part in model.state_dict().values()]).tolist()


def run(name, rank, policy=None, ignore=(), absent=None, saves=False, **options):
    dist.init_process_group("gloo", f"file://{os.path.abspath(name)}.store", rank=rank, world_size=2)
    seen = {}
    watch = firstfault.watch(policy or "stop", f"{name}-{rank}", ignore=ignore, capsule_limit="2GB" if saves else 0)
    watching = policy and rank != absent
    with contextlib.suppress(firstfault.Fault), watch if watching else contextlib.nullcontext():
        seen["weights"] = training(**options)
    dist.destroy_process_group()
    return {**seen, "report": watch.report if watching else None}


if __name__ == "__main__":
    child = os.fork()
    rank = int(child == 0)
    seen = {name: run(name, rank, **options) for name, options in json.loads(sys.argv[1]).items()}
    with open(f"seen-{rank}.json", "w") as file:
        json.dump(seen, file)
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
