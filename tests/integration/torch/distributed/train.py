"""A DDP program for torchrun. Its argument says what goes wrong on rank 1 at step 3."""

import ctypes
import datetime
import os
import signal
import sys
import time

import torch
import torch._dynamo  # or DDP would import it, and keep the other rank waiting
import torch.distributed as dist

trouble = sys.argv[1]
dist.init_process_group("gloo")
if trouble == "late":
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=4))
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
model = torch.nn.parallel.DistributedDataParallel(model, process_group=group if trouble == "late" else None)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(6):
    now = trouble if (step, dist.get_rank()) == (3, 1) else None
    if now == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif now == "segfault":
        ctypes.string_at(0)
    elif now == "raise":
        raise KeyError("label")
    elif now == "leave":
        break
    elif now in ("stuck", "late"):
        time.sleep(600)
    optimizer.zero_grad()
    loss = model(torch.ones(2)).square().sum()
    (loss * torch.tensor(-1.0 if now == "nan" else 1.0).sqrt()).backward()
    optimizer.step()
print("final", model.module.weight.tolist())
dist.destroy_process_group()
