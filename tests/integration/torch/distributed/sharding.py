"""Trains a sharded model into a fault for each case in a JSON argument, and loads back what the report offers.

One set of processes runs every case, because importing PyTorch takes longer than any of them.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import firstfault

STEP = 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 12), nn.Linear(12, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 5), nn.Linear(5, 5)
        self.last.weight = self.first.weight
        self.blocks = nn.Sequential(Block(), Block())
        self.conv = nn.Conv2d(5, 3, 2, padding=1)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += self.training
        hidden = self.last(self.blocks(self.first(x.log())))
        return self.conv(hidden[:, :, None, None]).mean((1, 2, 3))


def build(kind, seed, strategy="FULL_SHARD", bfloat16=False, channels_last=False, checkpointing=False, norm=False, **_):
    torch.manual_seed(seed)
    model = Net().to(memory_format=torch.channels_last) if channels_last else Net()
    if norm:
        model.blocks.append(nn.BatchNorm1d(5))
    dtype, world = torch.bfloat16 if bfloat16 else None, dist.get_world_size()
    if kind in ("flat", "orig"):
        mesh = init_device_mesh("cpu", (2, world // 2)) if strategy == "HYBRID_SHARD" else None
        options = {"auto_wrap_policy": ModuleWrapPolicy([Block]), "sharding_strategy": ShardingStrategy[strategy]}
        options |= {"mixed_precision": MixedPrecision(dtype), "device_mesh": mesh}
        model = FSDP(model, device_id=torch.device("cpu"), use_orig_params=kind == "orig", **options)
    elif kind != "plain":
        mesh = init_device_mesh(
            "cpu",
            (world,) if kind == "fsdp2" else (2, world // 2),
            mesh_dim_names=("a", "tp" if kind == "2d" else "b")[: 1 + (kind != "fsdp2")],
        )
        if kind == "2d":
            for block in model.blocks:
                parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        for part in model.blocks if kind == "2d" else (*model.blocks, model):
            fully_shard(part, mesh=mesh["a"] if kind == "2d" else mesh, mp_policy=MixedPrecisionPolicy(dtype))
    if checkpointing:
        apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
    group = {"params": model.parameters(), "schedule": Path("cosine.yaml")}  # a setting that is not plain data
    return model, torch.optim.Adam([group], lr=np.float64(0.01 * (seed + 1)), foreach=False)


def train(model, optimizer, steps, fault=None):
    # Under tensor parallelism, two ranks share each batch.
    sharing = (
        max(getattr(getattr(p, "device_mesh", None), "mesh_dim_names", None) == ("a", "tp") for p in model.parameters())
        + 1
    )
    replicas = dist.get_world_size() // sharing
    x = torch.rand(24 * replicas, 5, generator=torch.Generator().manual_seed(0)) + 0.5
    if fault == "log":
        x[(4 * STEP + 2) * replicas - 1, 1] = -1  # the second row of the last rank's batch
    data = TensorDataset(x)
    sampler = DistributedSampler(data, replicas, dist.get_rank() // sharing, shuffle=False)
    for step, (inputs,) in enumerate(DataLoader(data, 4, sampler=sampler)):
        if step in steps:
            optimizer.zero_grad()
            outputs = model(inputs).float()
            outputs.square().mean().backward()
            if (fault, step) == ("rate", STEP):
                optimizer.param_groups[0]["lr"] = torch.inf
            optimizer.step()


def whole(model):
    """Return the model's weights as PyTorch itself gathers them."""
    state = {key: getattr(value, "full_tensor", value.detach)() for key, value in model.state_dict().items()}
    return {key: value.float().tolist() for key, value in state.items()}


def run(name, rank, world, fault="log", full_disk=None, has_room=True, into=(), **options):
    def connect(stage):
        dist.init_process_group("gloo", f"file://{os.path.abspath(name)}.{stage}", rank=rank, world_size=world)

    connect("train")
    os.environ["LOCAL_WORLD_SIZE"] = str(world if has_room else 10**12)  # the ranks that share this host's memory
    model, optimizer = build(seed=0, **options)
    train(model, optimizer, range(STEP))
    seen = {"true": whole(model)}
    train(model, optimizer, range(STEP + 1, 6))
    seen["true later"] = whole(model)
    model, optimizer = build(seed=0, **options)
    with contextlib.suppress(firstfault.Fault), firstfault.watch("auto", f"{name}-{rank}") as watch:
        if rank == full_disk:  # a folder is in the way of its file
            (attempt,) = Path(f"{name}-{rank}").glob("attempt-*")
            (attempt / f"last-good-{os.getppid()}" / f"rank-{rank}.part").mkdir(parents=True)
        train(model, optimizer, range(6), fault)
    seen["report"] = watch.report
    dist.barrier()
    for saved in (entry for entry in watch.report["saved"] if entry["kind"] == "checkpoint"):
        for kind in (options["kind"], *into):
            model, optimizer = build(seed=1, **(options if kind == options["kind"] else {"kind": kind}))
            with torch.no_grad():
                model.eval()(torch.ones(1, 5))
            exec("\n".join(saved["lines"]), {"model": model.train(), "optimizer": optimizer})
            train(model, optimizer, range(STEP + 1, 6))
            seen[f"{kind} later"] = whole(model)
            exec("\n".join(saved["lines"]), {"model": model, "optimizer": optimizer})
            seen[kind] = whole(model)
    dist.destroy_process_group()
    return seen


if __name__ == "__main__":
    world, rank, children = int(sys.argv[1]), 0, []
    while len(children) < world - 1 and not rank:
        children.append(os.fork())
        rank = 0 if children[-1] else len(children)
    seen = {name: run(name, rank, world, **options) for name, options in json.loads(sys.argv[2]).items()}
    Path(f"seen-{rank}.json").write_text(json.dumps(seen))
    sys.exit(not rank and max((os.waitpid(child, 0)[1] for child in children), default=0) > 0)
