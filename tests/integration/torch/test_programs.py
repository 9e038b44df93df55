"""Whole programs under `firstfault run`."""

import shlex

import pytest
import torch
from paths import ROOT
from support import firstfault, line_of, plain, run

DIGITS = ROOT / "examples" / "digits.py"


def test_the_example_is_diagnosed(tmp_path):
    result = run(DIGITS, cwd=tmp_path)
    fault = result.fault
    assert result.status == 3
    assert (fault["op"], fault["module"], fault["sample"], fault["context"]) == ("div", "scale", 1203, {"epoch": 0})
    assert fault["location"]["line"] == line_of(DIGITS, "images / ink")
    assert "Traceback" not in result.stderr
    assert fault["label"] == "45 of 2,048 values are NaN"
    assert "(45 of 2,048 values)" in fault["cause"]


WORKERS = """
import sys
import torch
from torch.utils.data import DataLoader, Dataset

class Squares(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.tensor([index - 21.0, 2]).abs().log()

if __name__ == "__main__":
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for step, x in enumerate(DataLoader(Squares(), 4, num_workers=1, multiprocessing_context="spawn")):
        try:
            model(x).square().mean().backward()
            optimizer.step()
        except Exception:
            pass
    torch.save(model, "model.pt")
"""


def test_a_fault_from_a_spawned_worker_stops_the_run_before_its_checkpoint(tmp_path):
    result = run(WORKERS, cwd=tmp_path)
    fault = result.fault
    assert (result.status, fault["phase"], fault["op"], fault["sample"], fault["step"]) == (3, "input", "log", 21, 5)
    assert fault["location"]["line"] == line_of(WORKERS, ".log()")
    assert result.report["coverage"]["processes"] == 1
    assert not (tmp_path / "model.pt").exists()


MISTAKE = """
import torch
model = torch.nn.Linear(2, 2)
model(torch.ones(2)).sum().backward()
torch.nn.functional.cross_entropy(model(torch.ones(3, 2)), torch.ones(5).long())
"""


def test_an_ordinary_exception_keeps_its_traceback_and_status(tmp_path):
    watched, unwatched = run(MISTAKE, cwd=tmp_path), plain(MISTAKE, cwd=tmp_path)
    assert (watched.status, watched.report["verdict"]) == (1, "error")
    assert watched.stderr.startswith(unwatched.stderr)


STATEFUL = """
import torch

class Warmup(torch.nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / (self.calls - 3)

model = Warmup(2, 1)
for step in range(5):
    model(torch.ones(2)).sum().backward()
    with torch.no_grad():
        model.weight -= 0.01 * model.weight.grad
"""


def test_the_command_that_a_report_offers_finds_what_a_replay_cannot(tmp_path):
    first = run(STATEFUL, cwd=tmp_path).fault
    assert (first["code"], first["op"]) == ("FF0002", None)
    command = shlex.split(first["fix"].partition("firstfault run")[2])
    second = firstfault("run", "--out", "out", *command, cwd=tmp_path).fault
    assert (second["op"], second["step"], second["location"]["line"]) == ("div", 2, line_of(STATEFUL, "self.calls - 3"))


THREADS = """
import torch
torch.set_num_threads(2)
model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for step in range(4):
    (model(torch.randn(512, 512)).exp().sum() / (2 - step)).backward()
    optimizer.step()
"""


def test_a_program_with_a_pool_of_threads_is_diagnosed(tmp_path):
    fault = run(THREADS, cwd=tmp_path, env={"OMP_NUM_THREADS": "2"}).fault
    assert (fault["op"], fault["confidence"], fault["context"]) == ("div", "reproduced", {"step": 2})


RANKS = """
import os
import torch
import torch.distributed as dist

def work(rank):
    dist.init_process_group("gloo", f"file://{os.path.abspath('meeting')}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        optimizer.zero_grad()
        model(torch.tensor([1.0, 1.5 - rank * step]).sqrt()).sum().backward()
        optimizer.step()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def test_the_rank_that_only_received_a_nan_leaves_the_report_to_the_one_that_made_it(tmp_path):
    fault = run(RANKS, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"}).fault
    assert (fault["op"], fault["rank"], fault["step"]) == ("sqrt", 1, 2)


IDLE_DEVICE = """
import torch

torch.utils.backend_registration._setup_privateuseone_for_python_backend()
model = torch.nn.Linear(1, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(4):
    optimizer.zero_grad()
    model(torch.tensor([2.0 - step])).abs().sqrt().sum().backward()
    optimizer.step()
"""


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it cannot be given a device from Python")
def test_a_backward_pass_on_the_cpu_is_diagnosed_beside_a_device_that_is_not_used(tmp_path):
    """Autograd starts a thread for it, and then refuses to work in a forked child."""
    result = run(IDLE_DEVICE, cwd=tmp_path)
    assert [result.fault[name] for name in ("op", "phase", "step", "confidence")] == [
        "sqrt",
        "backward",
        2,
        "reproduced",
    ]
    assert result.report["warnings"] == []
