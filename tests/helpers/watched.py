"""Runs a training function under `firstfault.watch`, in the tests' own process: importing PyTorch takes seconds."""

import random
import tempfile

import numpy as np
import pytest
import torch
import torch._dynamo  # the first optimizer would import it, after the heap has been frozen
from torch import nn
from torch.utils.data import TensorDataset
from verdicts import stopped_report, whole_outcome

import firstfault


def seed():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def outcome(program, **options):
    """What the program returned, and the report."""
    seed()
    return whole_outcome(program, **options)


def report_of(program, out=None, **options):
    """The report of a run that a fault must stop."""
    seed()
    return stopped_report(program, out, **options)


def fault_of(program, **options):
    """The fault that must stop the run. Nothing could read its capsule, which takes most of the time to write."""
    return report_of(program, **({} if "out" in options else {"capsule_limit": 0}) | options)["fault"]


def stays_an_error(program, kind):
    """The program raises an exception of this kind, which is no fault."""
    seed()
    with tempfile.TemporaryDirectory() as out, pytest.raises(kind), firstfault.watch(out=out) as watch:
        program()
    assert (watch.report["verdict"], watch.report["fault"]) == ("error", None)


def finding_of(program, **options):
    """The one finding of a run that must go on to its end."""
    report = outcome(program, **{"capsule_limit": 0} | options)[1]
    assert (report["verdict"], len(report["findings"])) == ("suspect", 1), report
    return report["findings"][0]


def bits(result):
    parts = result.state_dict().values() if isinstance(result, nn.Module) else result
    return [part.detach().flatten().contiguous().view(torch.uint8).tolist() for part in parts]


def identical(one, other):
    return bits(one) == bits(other) != []


def unharmed(program, steps=None, warnings=()):
    """The program returns a module or a list of tensors, which watching must not change by one bit."""
    seed()
    plain = program()
    after = (torch.rand(1).item(), random.random(), np.random.rand())
    result, report = outcome(program)
    verdict = "suspect" if warnings else "healthy"
    assert (report["verdict"], [warning["code"] for warning in report["warnings"]]) == (verdict, list(warnings)), report
    assert identical(result, plain)
    assert (torch.rand(1).item(), random.random(), np.random.rand()) == after
    assert steps is None or report["coverage"]["steps"] == steps
    return report


def table(rows=64, **poison):
    """Features in (1, 2) and a target. `r13=0.0` puts that value into the first feature of row 13."""
    generator = torch.Generator().manual_seed(1)
    x = 1 + torch.rand(rows, 4, generator=generator)
    y = x.sum(1, keepdim=True) / 6
    for row, value in poison.items():
        x[int(row[1:]), 0] = value
    return TensorDataset(x, y)


def batches(size=8, **poison):
    x, y = table(**poison).tensors
    return list(zip(x.split(size), y.split(size), strict=True))


class Log(nn.Module):
    def forward(self, x):
        return torch.log(x)


class Net(nn.Module):
    """Fails in `features` for a feature of 0 or less."""

    def __init__(self, *middle):
        super().__init__()
        self.features = Log()
        self.body = nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh())
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.body(self.features(x)))


def train(model, loader, optimizer=None, loss=nn.functional.mse_loss, epochs=1):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(epochs):  # noqa: B007
        for x, y in loader:
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
    return model
