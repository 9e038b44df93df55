"""A healthy step reads none of its own values on the host."""

import contextlib
import copy
import os
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from watched import Net, batches, identical, outcome, seed

import firstfault
from firstfault import _native
from firstfault._numeric.device import cuda

OURS = os.path.dirname(firstfault.__file__)
READERS = ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__", "__array__")


class Reads:
    """Every way that values have to the host, with the step that each value belongs to."""

    def __init__(self, monkeypatch):
        self.step, self.early, self.late = None, [], 0
        for name in READERS:
            monkeypatch.setattr(torch.Tensor, name, self._spy(getattr(torch.Tensor, name), name))
        for name in ("scan", "p_norms", "bad_values_in"):
            monkeypatch.setattr(_native, name, self._spy(getattr(_native, name), name))
        make, wait = cuda.Reading.__init__, cuda.Reading.wait

        def made(reading, **rows):
            make(reading, **rows)
            reading.step = self.step

        def waited(reading):
            if self.step is not None and reading.step == self.step:
                self.early.append("a reading of this step")
            self.late += 1
            return wait(reading)

        monkeypatch.setattr(cuda.Reading, "__init__", made)
        monkeypatch.setattr(cuda.Reading, "wait", waited)
        self._wait = wait.__code__

    def _spy(self, read, name):
        def spy(*args, **kwargs):
            caller = sys._getframe(1).f_code
            if self.step is not None and caller.co_filename.startswith(OURS) and caller is not self._wait:
                self.early.append(f"{name} in {caller.co_name}")
            return read(*args, **kwargs)

        return spy


def clip_by_hand(parameters):
    factor = (0.5 / torch.stack([parameter.grad.norm() for parameter in parameters]).norm()).clamp(max=1.0)
    for parameter in parameters:
        parameter.grad.mul_(factor)


def program(device, style, reads=None):
    model = Net(nn.BatchNorm1d(8)).to(device)
    teacher = copy.deepcopy(model).requires_grad_(False).eval()
    fused = {"fused": True} if "fused" in style else {}
    parts = [model.body, model.head] if style == "two optimizers" else [model]
    optimizers = [torch.optim.AdamW(part.parameters(), **fused) for part in parts]
    scaler = torch.amp.GradScaler(device, init_scale=4.0, enabled="scaler" in style)
    data = [(x.to(device), y.to(device)) for x, y in batches()]

    def backward(x, y):
        if style == "teacher":
            with torch.no_grad():
                y = y + teacher(x).tanh()
        scaler.scale(F.mse_loss(model(x), y)).backward()

    for step, (x, y) in enumerate(data):
        with strictly(reads, step, device):
            model.zero_grad()
            if style == "closure":
                optimizers[0].step(lambda x=x, y=y: backward(x, y))
                continue
            backward(x, y)
            if style == "clip":
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            elif style == "safe clip":
                firstfault.clip_grad_norm_(model.parameters(), 0.5)
            elif style == "clip by hand":
                clip_by_hand(list(model.parameters()))
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            with torch.no_grad():
                if style == "teacher":
                    for average, weight in zip(teacher.parameters(), model.parameters(), strict=True):
                        average.lerp_(weight, 0.1)
                elif style == "evaluation":
                    F.mse_loss(teacher(x), y).sqrt()
    return [*model.state_dict().values(), *teacher.state_dict().values()]


@contextlib.contextmanager
def strictly(reads, step, device):
    """The first steps meet the model, the optimizer and what is written between steps."""
    if reads is None or step < 2:
        yield
        return
    reads.step = step
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        reads.step = None
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


STYLES = "plain, fused, fused scaler, clip, safe clip, clip by hand, closure, two optimizers, teacher, evaluation"


@pytest.mark.parametrize(("style", "policy"), [*((style, "stop") for style in STYLES.split(", ")), ("fused", "warn")])
def test_a_healthy_step_reads_nothing_of_its_own(device, style, policy, monkeypatch):
    seed()
    plain = program(device, style)
    reads = Reads(monkeypatch)
    watched, report = outcome(lambda: program(device, style, reads), on_fault=policy)
    assert (reads.early, report["verdict"], report["warnings"]) == ([], "healthy", [])
    assert reads.late >= 7
    assert report["coverage"]["steps"] == (16 if style == "two optimizers" else 8)
    assert identical(watched, plain)


@pytest.mark.usefixtures("switch")
@pytest.mark.parametrize("why", ["skip", "no room", "asked to"])
def test_a_step_that_cannot_be_taken_back_waits(why, monkeypatch):
    if why == "no room":
        monkeypatch.setattr(cuda, "spare_bytes", lambda device: 0)
    elif why == "asked to":
        monkeypatch.setenv("FIRSTFAULT_DEVICE_WAIT", "1")
    reads = Reads(monkeypatch)
    _, report = outcome(lambda: program("cpu", "plain", reads), on_fault="skip" if why == "skip" else "stop")
    assert "tolist in _device_norms" in reads.early
    assert report["verdict"] == "healthy"


@pytest.mark.usefixtures("switch")
def test_the_engine_reads_no_tensor_under_the_switch():
    survey = _native.survey_tensors([torch.ones(3)])
    assert (survey.norms, len(survey.elsewhere)) == ([0.0], 1)
