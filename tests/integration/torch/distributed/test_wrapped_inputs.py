"""A replay takes DDP and DataParallel off a model, and must then move the inputs as they did."""

import pytest
import support
import torch

# The `meta` device stands in for a GPU: PyTorch's own DDP moves the input there, and the model fails on one that
# is still on the CPU. DataParallel scatters only to CUDA, so there its `scatter` is replaced.
ON_META = """
import sys
import torch
import torch.distributed as dist
from torch import nn

class Model(nn.Module):
    def forward(self, batch, *, mask):
        rows = len(torch.cat([batch["x"], mask, torch.empty(0, 2, device="meta")]))
        return torch.tensor(20.0 - rows).log()

class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)

class Scattering(nn.DataParallel):
    def scatter(self, inputs, kwargs, device_ids):
        return dist.utils._to_kwargs(inputs, kwargs, self.src_device_obj, False)

if sys.argv[1] == "dp":
    model = Scattering(Model())
    model.device_ids, model.output_device, model.src_device_obj = [0], 0, torch.device("meta")
else:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    inner = Model()
    inner.unused = nn.Parameter(torch.ones(1))
    model = nn.parallel.DistributedDataParallel(inner)
    model.device_ids, model.device_type = [0], "meta"
    model.require_backward_grad_sync = False
    model = Outer(model) if sys.argv[1] == "nested" else model
weight = nn.Parameter(torch.ones(()))
optimizer = torch.optim.SGD([weight], 0.01)
for size in range(7, 13, 2):
    optimizer.zero_grad()
    (weight * model({"x": torch.ones(size, 2)}, mask=torch.ones(size, 2))).backward()
    optimizer.step()
"""

ON_CUDA = """
import sys
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.utils.data import DataLoader

class Model(nn.Linear):
    def forward(self, x):
        return super().forward(x.log())

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
model = Model(2, 1).cuda()
if sys.argv[1] == "dp":
    model = nn.DataParallel(model)
elif sys.argv[1] == "ddp":
    model = nn.parallel.DistributedDataParallel(model, device_ids=[0])
else:
    model = fsdp.FullyShardedDataParallel(model, device_id=0, mixed_precision=fsdp.MixedPrecision(torch.float16))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
data = torch.rand(48, 2) + 1
data[27, 1] = -1
for batch in DataLoader(list(data), 8):
    optimizer.zero_grad()
    model(batch).float().square().mean().backward()
    optimizer.step()
"""


def diagnosed_and_replayed(program, wrapper, folder):
    fault = support.run(program, cwd=folder, args=[wrapper], env={"GLOO_SOCKET_IFNAME": "lo"}).fault
    assert (fault["op"], fault["confidence"]) == ("log", "reproduced"), fault["notes"]
    assert fault["location"]["line"] == support.line_of(program, ".log()")
    replayed = support.firstfault("replay", "out", cwd=folder)
    assert (replayed.status, "log made NaN" in replayed.stdout + replayed.stderr) == (3, True), replayed.stderr
    return fault


@pytest.mark.parametrize("wrapper", ["ddp", "nested", "dp"])
def test_inputs_are_moved_in_the_replay_and_in_the_capsule(tmp_path, wrapper):
    assert diagnosed_and_replayed(ON_META, wrapper, tmp_path)["step"] == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("wrapper", ["ddp", "dp", "fsdp1"])
def test_a_batch_on_the_cpu_for_a_model_on_cuda(tmp_path, wrapper):
    assert diagnosed_and_replayed(ON_CUDA, wrapper, tmp_path)["sample"] == 27
