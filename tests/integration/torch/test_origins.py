"""The operation, the line, the step and the phase of a fault, in the ways that models are written."""

import collections
import dataclasses
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from verdicts import check
from watched import Log, Net, batches, fault_of, finding_of, train

import firstfault

pytestmark = pytest.mark.quick


def test_a_forward_fault_is_named_whole():
    def program():
        firstfault.note(fold="a")
        try:
            train(Net(), batches(r21=-1.0), epochs=2)
        finally:
            firstfault.note(fold=None)

    fault = fault_of(program)
    check(fault, code="FF0102", kind="nan", step=2, phase="forward", op="log", module="features", line="torch.log(x)")
    check(fault, context={"epoch": 0, "fold": "a"}, confidence="reproduced", weights_intact=True)
    assert [frame["function"] for frame in fault["stack"]][:4] == ["forward", "forward", "train", "program"]
    assert "-1" in fault["cause"]
    assert (fault["path"][0], fault["path"][-1]) == ("log", "loss")


def test_a_finished_loop_leaves_no_context():
    def program():
        for client in ("a", "b"):  # noqa: B007
            model = Net()
        for round_number, (name, weight) in enumerate([("x", 0.5)], 7):  # noqa: B007
            train(model, batches(r1=-1.0))
        return client

    check(fault_of(program), context={"round_number": 7, "name": "x", "weight": 0.5, "epoch": 0})


def test_a_backward_fault_is_given_its_forward_line():
    def loss(prediction, target):
        distance = torch.sqrt((prediction - prediction.detach()) ** 2)
        return distance.mean() + F.mse_loss(prediction, target)

    fault = fault_of(lambda: train(Net(), batches(), loss=loss))
    check(fault, code="FF0301", step=0, phase="backward", op="sqrt", line="distance = torch.sqrt")


def test_a_harmless_nan_in_the_same_tensor_is_not_blamed():
    def loss(prediction, target):
        harmless = torch.sqrt(torch.where(torch.arange(8)[:, None] == 0, -1.0, 1.0))
        harmful = torch.log(target - 5)
        return (prediction * (harmless + harmful).detach().nan_to_num(0, 0, 0)).sum() + (harmless + harmful)[1:].sum()

    check(finding_of(lambda: train(Net(), batches(), loss=loss)), op="log", line="harmful = ")


def test_a_mask_is_not_the_origin():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.score = nn.Linear(4, 4)

        def forward(self, x):
            scores = self.score(x).masked_fill(x[:, :1] < 0, -math.inf)
            return scores.softmax(-1)[:, :1]

    fault = finding_of(lambda: train(Attention(), batches(r9=-1.0)))
    check(fault, code="FF0203", step=1, op="softmax", module=None)
    assert "masked at test_origins.py" in fault["cause"]


def test_a_custom_function_is_named_with_both_its_lines():
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(root := x.abs().sqrt())
            return root

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (2 * ctx.saved_tensors[0])

    class Inside(nn.Module):
        def forward(self, x):
            return Root.apply(x * 0)

    fault = fault_of(lambda: train(Net(Inside()), batches()))
    check(fault, code="FF0305", phase="backward", op="root", module="body.1", line="Root.apply(x * 0)")
    assert any("its backward method is test_origins.py" in note for note in fault["notes"])
    fault = fault_of(lambda: train(Net(), batches(), loss=lambda out, y: Root.apply(out - out).sum()))
    check(fault, code="FF0305", op="root", line="Root.apply(out - out)")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("in_module", [False, True])
def test_activation_checkpointing(reentrant, phase, in_module):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.drop = nn.Linear(8, 8), nn.Dropout(0.3)

        def forward(self, x):
            x = self.drop(self.mix(x)).abs()
            return (x - (phase == "forward") * 1e-9).sqrt()

    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.block = nn.Linear(4, 8), Block()

        def forward(self, x):
            return checkpoint(self.block, self.stem(x), use_reentrant=reentrant).sum(1, keepdim=True)

    def program():
        model = Checkpointed()
        train(model if in_module else model.forward, batches(), torch.optim.SGD(model.parameters(), lr=0.01))

    check(fault_of(program), step=0, phase=phase, op="sqrt", module="block", line=".sqrt()")


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.rand(()).item(),
        lambda: abs(torch.randn(()).item()) / 4,
        random.random,
        np.random.rand,
        lambda: abs(np.random.randn()) / 4,
    ],
)
def test_a_replay_draws_the_same_random_numbers(draw):
    class Noisy(nn.Module):
        def forward(self, x):
            return x / (draw() > 0.01)

    fault = fault_of(lambda: train(Net(Noisy()), batches(), epochs=200))
    check(fault, op="div", module="body.1", confidence="reproduced")


Pair = collections.namedtuple("Pair", "features extra")


@dataclasses.dataclass
class Box:
    features: torch.Tensor


@pytest.mark.parametrize("pack", [lambda x: Pair(x, 1), Box, lambda x: collections.UserDict(features=x)])
def test_tensors_inside_objects_keep_their_history(pack):
    class Unpacking(Net):
        def forward(self, packed):
            return self.head(self.body(packed["features"] if hasattr(packed, "keys") else packed.features))

    def program():
        model = Unpacking()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        train(lambda x: model(pack(torch.acos(x - 1))), batches(r17=9.0), optimizer)

    check(fault_of(program), step=2, phase="input", op="acos", line="torch.acos")


def test_a_loss_that_a_module_keeps_on_itself_is_traced_into_it():
    class Regularised(Net):
        def forward(self, x):
            self.penalty = torch.rsqrt(self.head.bias * 0 + x.min() - 0.5)
            return self.head(self.body(x))

    def program():
        model = Regularised()
        train(model, batches(r30=0.0), loss=lambda out, y: F.mse_loss(out, y) + model.penalty.sum())

    check(fault_of(program), step=3, op="rsqrt", line="self.penalty = ")


def test_writes_in_place_and_through_views_are_followed():
    def loss(prediction, target):
        terms = torch.zeros(3)
        terms[0] = F.mse_loss(prediction, target)
        terms[1:][0].add_(target.sum()).div_(target.sum() * 0)
        return terms.sum()

    check(finding_of(lambda: train(Net(), batches(), loss=loss)), kind="inf", op="div", line="terms[1:][0]")


def test_an_input_buffer_that_the_program_reuses_is_replayed_as_it_was():
    def program():
        model, staging = Net(), torch.empty(8, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x, _ in batches(r10=-1.0):
            optimizer.zero_grad()
            loss = model(staging.copy_(x)).sum()
            staging.fill_(1)
            loss.backward()
            optimizer.step()

    check(fault_of(program), step=1, op="log", module="features")


def test_a_tensor_made_from_numpy_is_blamed_where_it_was_made():
    def program():
        made = ((torch.tensor(np.where(x == 0, np.nan, x)), y) for x, y in batches(r26=0.0))
        train(Net(), made)

    check(fault_of(program), code="FF0502", step=3, phase="input", line="torch.tensor(np.where")


def test_a_parameter_that_starts_bad_is_named():
    def program():
        model = Net()
        model.head.weight.data[0, 3] = math.nan
        train(model, batches())

    check(fault_of(program), code="FF0503", step=0, phase="state", tensor="head.weight")


def test_functional_call_is_replayed_with_the_weights_that_it_was_given():
    def program():
        model = nn.Sequential(nn.Linear(4, 1), Log())
        nn.init.ones_(model[0].weight)

        def negated(x):
            return torch.func.functional_call(model, {name: -p for name, p in model.named_parameters()}, (x,))

        train(negated, batches(), torch.optim.SGD(model.parameters(), lr=0.01))

    check(fault_of(program), op="log", module="1")


def test_float64_tells_range_from_mathematics():
    def notes(loss):
        return " ".join(fault_of(lambda: train(Net(nn.Dropout(0.1)), batches(), loss=loss))["notes"])

    assert "is finite in float64" in notes(lambda out, y: (out.float().abs() + 100).exp().sum())
    assert "remains in float64" in notes(lambda out, y: (out.abs() + 1000).exp().sum())
    assert "remains in float64" in notes(lambda out, y: (out - 100).sqrt().sum())


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x / (self.calls - 4)


def test_a_stateful_module_is_admitted_to_and_then_inspected_live():
    fault = fault_of(lambda: train(Net(Counting(), nn.LayerNorm(8)), batches()))
    check(fault, code="FF0002", step=3, op=None, confidence="observed")
    assert "inspect=3" in fault["fix"]
    fault = fault_of(lambda: train(Net(Counting(), nn.LayerNorm(8)), batches()), inspect=3)
    check(fault, code="FF0108", step=3, op="div", module="body.1", line="self.calls - 4", confidence="observed")


def test_a_second_derivative_is_given_its_forward_line():
    def loss(out, y):
        bump = (out - out.detach()).abs() ** 1.5
        (slope,) = torch.autograd.grad(bump.sum(), out, create_graph=True)
        return slope.sum()

    check(fault_of(lambda: train(Net(), batches(), loss=loss)), phase="backward", op="pow", line="bump = ")


def test_what_a_module_has_cached_from_the_real_step_is_not_blamed():
    class Caching(Net):
        def forward(self, x):
            self.cache = [*getattr(self, "cache", []), torch.sqrt(x).mean(0)]
            return self.head(self.body(torch.stack(self.cache).mean(0) + x))

    check(fault_of(lambda: train(Caching(), batches(r20=-1.0))), step=2, op="sqrt", line="self.cache = ")


def test_a_loss_weight_that_python_made_infinite_is_no_mask():
    check(fault_of(lambda: train(Net(), batches(), loss=lambda out, y: math.inf * F.mse_loss(out, y))), code="FF0504")
