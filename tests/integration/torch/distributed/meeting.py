"""Trains with DDP on ranks that fail to meet in a collective, in the way that its JSON argument says."""

import contextlib
import ctypes
import datetime
import json
import os
import sys
import threading
import time

import torch
import torch._dynamo  # or each rank would import it
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

PREFIX = "[PG ID 0 PG GUID 0(default_pg) Rank 0] Process group watchdog thread terminated with exception: "
ERRORS = {
    "timeout": "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE, NumelIn=3, "
    "NumelOut=3, Timeout(ms)=3000) ran for 3021 milliseconds before timing out.",
    "cuda": "CUDA error: an illegal memory access was encountered",
}


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(torch.ones(self.length, 2))


def dump(rank):
    with open(f"{os.environ['TORCH_FR_DUMP_TEMP_FILE']}{rank}", "wb") as file:
        file.write(torch._C._distributed_c10d._dump_fr_trace())


def misbehave(trouble, rank, group, other):
    if trouble == "dump":
        dump(rank)
    if trouble in ("stuck", "dump"):
        time.sleep(600)  # stuck
    elif trouble == "loader":
        next(iter(DataLoader([600], num_workers=1, collate_fn=lambda batch: time.sleep(*batch))))  # in a worker
    elif trouble == "slow":
        time.sleep(3)
    elif trouble == "abort":
        threading.Timer(2, ctypes.CDLL(None).abort).start()
    elif trouble == "barrier":
        dist.barrier(other)  # a branch that only some take
    elif trouble == "reduce":
        dist.all_reduce(torch.ones(4000), group=group)
    elif trouble in (*ERRORS, "device", "kernel"):
        driver = ctypes.CDLL(os.environ["DRIVER"])
        if trouble != "kernel":
            dist.all_reduce(torch.ones(3), group=group, async_op=True)
        if trouble in ERRORS:
            driver.start_watchdog((PREFIX + ERRORS[trouble]).encode(), 2)
        driver.cudaStreamSynchronize()  # waits for the device


def train(rank, world=2, batches=None, epochs=1, troubles=None, at=3, timeout=600, barrier=None, join=False, pace=0):
    dist.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=rank, world_size=world)
    group, other = dist.new_group(), dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    trouble, step = (troubles or {}).get(str(rank)), 0
    for _ in range(epochs):
        with model.join() if join else contextlib.nullcontext():
            for batch in DataLoader(Stream(batches[rank] if batches else 6)):
                if step == at:
                    misbehave(trouble, rank, group, other)
                optimizer.zero_grad()
                model(batch).square().sum().backward()
                optimizer.step()
                time.sleep(pace)
                if (step := step + 1) == 2:  # the first steps may take long
                    for each in (group, other):
                        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=timeout), each)
        if at == "end":
            misbehave(trouble, rank, group, other)
        if barrier:
            dist.barrier(other if barrier == "other" else group)
    print("final", model.module.weight.tolist(), flush=True)
    dist.destroy_process_group()


def start(index, ranks, options):
    train(ranks[index], **options)


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    ranks = options.pop("ranks", range(options.get("world", 2)))
    torch.multiprocessing.start_processes(start, (ranks, options), len(ranks), start_method="fork")
