"""Each function of ours that a healthy PyTorch run enters is made to raise, in turn. The program must not notice."""

import os
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from watched import Net, batches, check, fault_of, identical, seed, table, train

import firstfault
from firstfault import apart

OURS = os.path.dirname(firstfault.__file__)
# These only make the program's own call, or guard a check, so whatever they raise is taken to be the program's.
CONDUITS = ("wrapper", "safely", "clip", "step", "run_backward")


class Planted(Exception):
    pass


def program():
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
    return model


def traced(on_entry, out):
    def trace(frame, event, argument):
        if frame.f_code.co_filename.startswith(OURS):
            on_entry(frame.f_code)

    seed()
    with firstfault.watch(out=out) as watch:
        sys.settrace(trace)
        try:
            model = program()
        finally:
            sys.settrace(None)
    return model, watch.report


def name_of(code):
    return f"{os.path.relpath(code.co_filename, OURS)}:{code.co_name}"


def test_an_exception_in_any_check_leaves_the_training_unchanged(tmp_path):
    seed()
    expected, entered, harmed = program(), {}, {}
    traced(lambda code: None, tmp_path)  # what is done once in a process
    traced(entered.setdefault, tmp_path)
    assert len(entered) > 30
    for target in (each for each in entered if each.co_name not in CONDUITS):

        def fail(code, target=target):
            if code is target:
                raise Planted

        try:
            model, report = traced(fail, tmp_path)
        except Planted:
            harmed[name_of(target)] = "raised"
            continue
        if not identical(model, expected) or report["fault"]:
            harmed[name_of(target)] = "changed"
    assert not harmed, " ".join(harmed)


class Greedy(nn.Module):
    """Misbehaves only when a diagnosis runs it again."""

    def __init__(self, misbehave):
        super().__init__()
        self.misbehave = misbehave

    def forward(self, x):
        if apart.is_diagnosing():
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
    monkeypatch.setattr(apart, "can_fork", lambda: forks)
    if misbehave is spin:
        monkeypatch.setattr(apart, "TIME_LIMIT", 1.0)
    fault = fault_of(lambda: train(Net(Greedy(misbehave)), batches(r27=-1.0)))
    check(fault, code="FF0002", kind="nan", step=3, confidence="observed", line=".backward()")
    assert words in str(fault["notes"]) + fault["cause"]
    assert not any(isinstance(each, apart.Bench) for each in threading.enumerate())
