"""A bad value is blamed for an exception if the exception depends on it, whatever the message or the source says."""

import functools
import gc
import math
import weakref

import pytest
import torch
import watched
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from verdicts import check
from watched import Net, batches, outcome, table, train

fault_of = functools.partial(watched.fault_of, on_fault="stop", capsule_limit=0)


def bucket(out):
    index = out.sigmoid().mul(4).long()
    for _ in range(14):
        index = index.clone().contiguous() * 1
    return torch.arange(5)[index]


def silent_test(out):
    if not (out == out).all():
        raise RuntimeError


def through_a_number(out):
    value = out.sum().item()
    usable = abs(value) < 1e9
    if not usable:
        raise RuntimeError("giving up")


def require(value):
    if value < 1e9:
        return
    raise RuntimeError("giving up")


def through_a_helper(out):
    require(out.sum().item())


def converted(out):
    int(out.sum().item())


def in_module(raiser):
    class Raising(Net):
        def forward(self, x):
            raiser(out := super().forward(x))
            return out

    return Raising()


def in_loss(raiser):
    def loss(out, y):
        raiser(out)
        return F.mse_loss(out, y)

    return loss


@pytest.mark.parametrize("raiser", [bucket, silent_test, through_a_number, through_a_helper, converted])
@pytest.mark.parametrize("inside", [False, True], ids=["between calls", "in a module"])
def test_an_exception_that_does_not_name_its_nan_is_traced(raiser, inside):
    def program():
        model, loss = (in_module(raiser), F.mse_loss) if inside else (Net(), in_loss(raiser))
        train(model, DataLoader(table(r19=-1.0), 8), loss=loss)

    check(fault_of(program), step=2, op="log", module="features", sample=19)


def gaps(out):
    return torch.where(torch.arange(8)[:, None] == 3, math.nan, out.detach())


def wrong_shape(out):
    gaps(out) @ torch.ones(5, 5)


def wrong_index(out):
    gaps(out).gather(1, torch.full((8, 1), 7))


def commented(out):
    print(gaps(out).sum().item())
    if len(out) == 8:  # check isnan here
        raise RuntimeError("no room left")


def missing_file(out):
    print(gaps(out).sum().item())
    raise FileNotFoundError("data/nan.csv")


def too_large_anyway(out):
    if gaps(out).nansum() > -1e9:
        raise RuntimeError("too large")


def wrong_width(out):
    values = gaps(out) * 2
    if values.shape[1] != 3:
        raise RuntimeError("three columns are needed")


UNRELATED = [wrong_shape, wrong_index, commented, missing_file, too_large_anyway, wrong_width]


@pytest.mark.parametrize("raiser", UNRELATED)
@pytest.mark.parametrize("inside", [False, True], ids=["between calls", "in a module"])
def test_a_nan_that_the_exception_does_not_depend_on_is_not_blamed(raiser, inside):
    model, loss = (in_module(raiser), F.mse_loss) if inside else (Net(), in_loss(raiser))
    with pytest.raises((RuntimeError, FileNotFoundError)) as caught:
        outcome(lambda: train(model, batches(), loss=loss))
    assert type(caught.value) in (RuntimeError, FileNotFoundError)


def test_a_harmless_nan_beside_the_harmful_one_is_passed_over():
    def raiser(out):
        index = out.sigmoid().long()
        index + gaps(torch.ones(8, 1)).isnan()
        torch.arange(5)[index]

    check(fault_of(lambda: train(in_module(raiser), batches(r19=-1.0))), op="log", module="features")


@pytest.mark.parametrize("kind", [list, lambda data: TensorDataset(*data.tensors)], ids=["list", "dataset"])
@pytest.mark.parametrize("named", [False, True], ids=["in the for statement", "in a variable"])
def test_the_sample_is_found_after_the_exception_has_freed_the_loader(kind, named):
    def program():
        model, loader = Net(), DataLoader(kind(table(r19=-1.0)), 8) if named else None
        for x, _ in loader or DataLoader(kind(table(r19=-1.0)), 8):
            torch.distributions.Normal(model(x), 1.0, validate_args=True)  # compiling turns the default off

    check(fault_of(program), op="log", sample=19)


def test_a_dataset_is_freed_with_its_loop():
    alive = weakref.WeakSet()

    def data():
        alive.add(made := table())
        return made

    def fail():
        for _ in DataLoader(data(), 8):
            raise KeyError

    def program():
        for x, _ in DataLoader(data(), 8):
            nn.Linear(4, 1)(x)
            break
        counts = [len(alive)]
        try:
            fail()
        except KeyError:
            counts.append("caught")
        return [*counts, len(alive)]

    gc.disable()
    try:
        assert outcome(program)[0] == [0, "caught", 0]
    finally:
        gc.enable()
