"""Our own code fails, in a check or in a diagnosis. The tests of each other framework have the first of these too."""

import threading

import pytest
import torch
from planting import survives_our_failures
from torch import nn
from torch.utils.data import DataLoader
from verdicts import check
from watched import Net, batches, bits, fault_of, seed, table, train

from firstfault._base import isolation


def program():
    seed()
    model = Net(nn.BatchNorm1d(8))
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    for x, y in DataLoader(table(), batch_size=16, shuffle=True):
        optimizer.zero_grad()
        scaler.scale(nn.functional.mse_loss(model(x), y)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    model.load_state_dict(model.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, batches())
    with torch.no_grad():
        model.eval()(table().tensors[0]).sum().item()
    return bits(model)


def test_an_exception_in_any_check_leaves_pytorch_unchanged():
    survives_our_failures(program, "wrapper guarded untraced under clip step run_backward", at_least=30)


class Greedy(nn.Module):
    """Misbehaves only when a diagnosis runs it again."""

    def __init__(self, misbehave):
        super().__init__()
        self.misbehave = misbehave

    def forward(self, x):
        if isolation.is_diagnosing():
            self.misbehave()
        return x


def spin():
    while True:
        pass


@pytest.mark.parametrize("forks", [True, False])
@pytest.mark.parametrize(
    ("misbehave", "words"),
    [(lambda: bytearray(1 << 60), "MemoryError"), (lambda: torch.empty(1 << 60), "allocate"), (spin, "out of time")],
)
def test_a_diagnosis_that_runs_out_still_reports_what_was_observed(monkeypatch, misbehave, words, forks):
    monkeypatch.setattr(isolation, "can_fork", lambda: forks)
    if misbehave is spin:
        monkeypatch.setattr(isolation, "TIME_LIMIT", 1.0)
    fault = fault_of(lambda: train(Net(Greedy(misbehave)), batches(r27=-1.0)))
    check(fault, code="FF0002", kind="nan", step=3, confidence="observed", line=".backward()")
    assert words in str(fault["notes"]) + fault["cause"]
    assert not any(isinstance(thread, isolation.DiagnosisThread) for thread in threading.enumerate())
