"""Runs in which GradScaler skips every step, however few they are."""

import functools

import pytest
import torch
import watched
from torch import nn
from verdicts import check
from watched import outcome

fault_of = functools.partial(watched.fault_of, on_fault="stop", capsule_limit=0)


class Root(nn.Module):
    def forward(self, x, keep):
        return (x * keep).abs().sqrt()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.first, self.second = nn.Linear(4, 1), Root(), Root()

    def forward(self, x, gain=1.0, first=1.0, second=1.0):
        with torch.autocast("cpu", dtype=torch.float16):
            out = (self.linear(x) + 4) * gain
        return (self.first(out.float(), first) + self.second(out.float(), second)).square().mean()


def scaled(steps, scale, options):
    model = Model()
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", scale)
    for turn in range(steps):
        optimizer.zero_grad()
        scaler.scale(model(torch.rand(8, 4), **options(turn))).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("steps", [1, 4, 7])
@pytest.mark.parametrize("scale", [1.0, 2.0**40])
@pytest.mark.parametrize(
    ("options", "op", "phase"), [({"gain": 6e4}, "mul", "forward"), ({"second": 0.0}, "sqrt", "backward")]
)
def test_a_short_run_that_no_scale_would_cure_is_a_fault(steps, scale, options, op, phase):
    fault = fault_of(lambda: scaled(steps, scale, lambda _: options))
    check(fault, code="FF0605", step=0, op=op, phase=phase, context={"turn": 0})


@pytest.mark.parametrize("steps", [1, 7])
def test_a_run_that_ends_while_the_scale_is_being_found_gets_a_warning_and_no_fault(steps):
    _, report = outcome(lambda: scaled(steps, 2.0**40, lambda _: {}))
    assert (report["fault"], [warning["code"] for warning in report["warnings"]]) == (None, ["FF0605"])


def test_a_short_run_that_finds_its_scale_is_healthy():
    _, report = outcome(lambda: scaled(4, 2.0**16, lambda _: {}))
    assert report["verdict"] == "healthy"
    assert 0 < report["coverage"]["steps"] < 4


def test_every_field_describes_the_same_skipped_step():
    def options(turn):
        return {} if turn < 2 else {"first": 0.0} if turn == 2 else {"second": 0.0}

    check(fault_of(lambda: scaled(9, 8.0, options)), code="FF0605", step=2, module="second", context={"turn": 8})
