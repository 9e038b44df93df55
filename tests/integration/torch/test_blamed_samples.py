"""A sample is blamed only if it brings the fault back when it is loaded again."""

import functools
import math
import random

import numpy as np
import pytest
import torch
import watched
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info
from verdicts import check
from watched import Net, table, train

fault_of = functools.partial(watched.fault_of, on_fault="stop", capsule_limit=0)


class Augmented(Dataset):
    """Calls `change(x, every_x, draw)` on each sample, where `draw()` is a random number in [0, 1)."""

    def __init__(self, change, own_generator=False, **poison):
        self.x, self.y = table(**poison).tensors
        self.change, self.draw = change, np.random.default_rng(3).random if own_generator else random.random

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.change(self.x[index], self.x, self.draw), self.y[index]


def mixed(x, every, draw):
    return (x + every[int(draw() * len(every))]) / 2


def mosaic(x, every, draw):
    return torch.stack([x, *(every[int(draw() * len(every))] for _ in range(5))]).mean(0)


def erased(x, every, draw):
    return x * (draw() > 0.06)


def erased_and_scaled(x, every, draw):
    x = erased(x, every, draw)
    return x / x.max()


def jittered(x, every, draw):
    return x * (1 + draw() / 10)


def cropped(x, every, draw):
    return x[[int(draw() * 4)] * 4]


def stacked(samples):
    return default_collate(samples)


def fault_in(data, model=None, **loader):
    options = {"batch_size": 8, **loader}
    return fault_of(lambda: train(model or Net(), DataLoader(data, **options), epochs=20))


LOADERS = pytest.mark.parametrize(
    ("own_generator", "loader"),
    [(False, {}), (True, {}), (True, {"collate_fn": stacked}), (False, {"batch_size": 1})],
    ids=["plain", "own generator", "own collate", "single"],
)


@LOADERS
@pytest.mark.parametrize("change", [mixed, mosaic])
def test_a_sample_that_drew_a_bad_partner_is_not_blamed(change, own_generator, loader):
    data = Augmented(change, own_generator, r63=math.nan)
    fault = fault_in(data, sampler=range(56), **loader)
    check(fault, code="FF0501", phase="input", sample=None, sample_test=None)


@LOADERS
def test_a_sample_that_drew_an_unlucky_transform_is_not_blamed(own_generator, loader):
    check(fault_in(Augmented(erased, own_generator), **loader), op="log", sample=None, sample_test=None)


def test_the_line_of_an_unlucky_transform_is_found():
    fault = fault_in(Augmented(erased_and_scaled))
    check(fault, op="div", phase="input", line="x / x.max()", sample=None)
    assert any("does not bring it back" in note for note in fault["notes"])


@LOADERS
def test_a_bad_sample_under_a_harmless_transform_is_blamed(own_generator, loader):
    check(fault_in(Augmented(jittered, own_generator, r21=-1.0), **loader), op="log", sample=21)


def test_a_bad_sample_is_blamed_when_it_is_the_one_that_draws_a_partner():
    check(fault_in(Augmented(mixed, r0=math.nan)), step=0, sample=0)


@LOADERS
def test_a_stored_nan_that_only_some_crops_show_is_blamed(own_generator, loader):
    check(fault_in(Augmented(cropped, own_generator, r21=math.nan), **loader), code="FF0501", sample=21)


def test_a_dataset_that_loads_only_in_a_worker_is_loaded_as_in_one():
    def connect(_):
        get_worker_info().dataset.change = jittered

    check(fault_in(Augmented(None, r21=-1.0), num_workers=1, worker_init_fn=connect), sample=21)


@pytest.mark.parametrize(("change", "sample"), [(jittered, 21), (mixed, None)])
def test_samples_are_loaded_in_a_child_when_the_model_is_replayed_on_a_thread(monkeypatch, change, sample):
    monkeypatch.setattr("firstfault._integrations.torch.compat.survives_fork", lambda: False)
    loads = []

    def counted(*given):
        loads.append(None)
        return change(*given)

    data = Augmented(counted, True, r21=math.nan)
    fault = fault_in(data, nn.Linear(4, 1), sampler=range(64) if sample else range(32, 64))
    check(fault, code="FF0501", sample=sample)
    assert len(loads) == 8 * (fault["step"] + 1)
