"""A replay needs little memory beyond the step's, and what it does to save memory changes no diagnosis."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from verdicts import check
from watched import fault_of, train

from firstfault._integrations.torch.diagnose import investigation

REMAINS, FINITE = "remains in float64", "is finite in float64"


def anonymous_bytes():
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) << 10


class Allowance(nn.Module):
    """In a forked replay, fails on the way forward or back if the process has grown by more than `megabytes`."""

    def __init__(self, megabytes):
        super().__init__()
        program, first = os.getpid(), []

        def enforce(tensor):
            if os.getpid() != program:
                first.append(anonymous_bytes())
                assert first[-1] - first[0] < megabytes << 20

        self.enforce = enforce

    def forward(self, x):
        self.enforce(x)
        if x.requires_grad:
            x.register_hook(self.enforce)
        return x


def identity(width):
    layer = nn.Linear(width, width, bias=False)
    nn.init.eye_(layer.weight)
    return layer


def loader(*shape, **rows):
    """One batch of ones. `r2=0.0` fills that row with that value."""
    x = torch.ones(shape)
    for row, value in rows.items():
        x[int(row[1:])] = value
    return DataLoader(TensorDataset(x, torch.zeros(len(x))), len(x))


def squares(out):
    return out.flatten(1).square().sum(1)


def root_loss(out, y):
    """Finite for a row of zeros, whose gradient is not."""
    return squares(out).sqrt().mean()


def log_loss(out, y):
    return squares(out).log().mean()


def notes_of(fault):
    return " ".join(fault["notes"])


@pytest.mark.parametrize(("loss", "op"), [(log_loss, "log"), (root_loss, "sqrt")])
def test_96_megabytes_of_weights_are_diagnosed_in_48(loss, op):
    allowance = Allowance(48)
    model = nn.Sequential(*[part for _ in range(24) for part in (allowance, identity(1024))])
    fault = fault_of(lambda: train(model, loader(4, 1024, r2=0.0), loss=loss))
    check(fault, op=op, sample=2, confidence="reproduced")
    assert REMAINS in notes_of(fault)


@pytest.mark.parametrize(("loss", "megabytes"), [(log_loss, 48), (root_loss, 144)])
def test_96_megabytes_of_activations_are_kept_only_for_a_backward_pass_and_never_doubled(loss, megabytes):
    allowance = Allowance(megabytes)
    model = nn.Sequential(identity(16), *[part for _ in range(48) for part in (allowance, nn.Tanh())])
    fault = fault_of(lambda: train(model, loader(4, 8192, 16, r2=0.0), loss=loss))
    check(fault, sample=2, confidence="reproduced")
    assert REMAINS in notes_of(fault)


@pytest.mark.parametrize(
    ("rows", "note"),
    [({"r0": 1e-30}, FINITE), ({"r0": 1e-30, "r3": 0.0}, REMAINS), ({"r0": 0.0, "r3": 1e-30}, REMAINS)],
)
def test_a_batch_that_goes_by_halves_is_finite_in_float64_only_if_both_are(rows, note, monkeypatch):
    monkeypatch.setattr(investigation, "_LEAST_HALVED_BYTES", 0)
    assert note in notes_of(fault_of(lambda: train(identity(8), loader(4, 8, **rows), loss=root_loss)))


def test_a_fault_that_needs_the_whole_batch_gets_it_in_float64(monkeypatch):
    def loss(out, y):
        return out.sum().abs().sqrt()

    monkeypatch.setattr(investigation, "_LEAST_HALVED_BYTES", 0)
    assert REMAINS in notes_of(fault_of(lambda: train(identity(8), loader(4, 8, r0=-3.0), loss=loss)))


class Slope(nn.Module):
    """Differentiates inside its forward pass."""

    def forward(self, x):
        return torch.autograd.grad(x.square().sum(), x, create_graph=True)[0]


class Clamped(nn.Module):
    """Writes to a large weight as it runs."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(256))

    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-1, 1)
        return x @ self.weight


class Twice(nn.Module):
    """Stores its weight's gradient in two parts."""

    def __init__(self):
        super().__init__()
        self.layer = identity(256)

    def forward(self, x):
        return checkpoint(self.layer, checkpoint(self.layer, x, use_reentrant=True), use_reentrant=True)


@pytest.mark.parametrize(("loss", "op"), [(log_loss, "log"), (root_loss, "sqrt")])
@pytest.mark.parametrize("part", [Slope, Clamped, Twice])
def test_a_model_that_needs_what_is_saved_on_still_gets_its_whole_diagnosis(part, loss, op):
    fault = fault_of(lambda: train(nn.Sequential(identity(256), part()), loader(4, 256, r1=0.0), loss=loss))
    check(fault, op=op, sample=1, confidence="reproduced")
    assert REMAINS in notes_of(fault)
