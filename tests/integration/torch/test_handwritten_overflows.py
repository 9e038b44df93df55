"""Hand-written clips and updates whose overflow stops the learning in silence, and parameters that are being filled."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from verdicts import check
from watched import Net, batches, fault_of, train, unharmed

stop_of = functools.partial(fault_of, on_fault="stop")


def losses(model, factor):
    for step, (x, y) in enumerate(batches()):
        yield F.mse_loss(model(x), y) * (factor if step == 3 else 1)


def norm_of(gradients):
    return torch.stack([gradient.norm() for gradient in gradients]).norm()


def scaled_copies(parameters, gradients):
    scale = (1 / norm_of(gradients)).clamp(max=1)
    for parameter, gradient in zip(parameters, [gradient * scale for gradient in gradients], strict=True):
        parameter -= 0.01 * gradient


def scaled_rate(parameters, gradients):
    rate = 0.01 * min(1.0, 1 / norm_of(gradients).item())
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.add_(gradient, alpha=-rate)


def each_on_its_own(parameters, gradients):
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter -= 0.01 * gradient / gradient.norm().clamp(min=1)


def by_value_with_a_log(parameters, gradients):
    print((gradients[0] / norm_of(gradients)).max())
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter -= 0.01 * gradient.clamp(-1, 1)


def updated(update, factor, returned=False):
    model = Net()
    parameters = list(model.parameters())
    for loss in losses(model, factor):
        model.zero_grad()
        gradients = torch.autograd.grad(loss, parameters) if returned else loss.backward()
        with torch.no_grad():
            update(parameters, gradients or [p.grad for p in parameters])
    return model


@pytest.mark.parametrize("returned", [False, True])
@pytest.mark.parametrize("update", [scaled_copies, scaled_rate, each_on_its_own])
def test_a_clip_that_writes_no_gradient(update, returned):
    unharmed(lambda: updated(update, 1e6, returned), steps=8)
    fault = stop_of(lambda: updated(update, 1e24, returned))
    check(fault, code="FF0601", step=3, phase="clip", line=".norm()")
    assert "weight" in fault["cause"]


def test_a_norm_that_overflows_only_for_a_log_is_healthy():
    unharmed(lambda: updated(by_value_with_a_log, 1e24), steps=8)


def hooked(register, factor):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for parameter in model.parameters():
        register(parameter)
    for loss in losses(model, factor):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


def clip_on_the_way(parameter):
    parameter.register_hook(lambda gradient: gradient / gradient.norm().clamp(min=1))


def clip_when_accumulated(parameter):
    parameter.register_post_accumulate_grad_hook(lambda done: (nn.utils.clip_grad_norm_(done, 1.0), None)[1])


@pytest.mark.parametrize("register", [clip_on_the_way, clip_when_accumulated])
def test_a_clip_in_a_gradient_hook(register):
    unharmed(lambda: hooked(register, 0.0), steps=8)
    check(stop_of(lambda: hooked(register, 1e24)), code="FF0601", step=3, phase="clip", line="_hook(lambda")


def in_place(parameter, gradient, state):
    state.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
    parameter.addcdiv_(gradient, state.sqrt() + 1e-8, value=-0.01)
    return state


def rebinding(parameter, gradient, state):
    state = state + gradient * gradient
    parameter -= 0.01 * gradient / (state.sqrt() + 1e-8)
    return state


def with_a_power(parameter, gradient, state):
    state = state + gradient.square()
    parameter -= 0.01 * gradient * (state + 1e-8) ** -0.5
    return state


def masking(parameter, gradient, state):
    state += gradient.square()
    parameter -= 0.01 * gradient / state.masked_fill(state < 0.01, math.inf).sqrt()
    return state


def adaptive(rule, factor, returned=False):
    states = {}

    def update(parameters, gradients):
        for at, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
            states[at] = rule(parameter, gradient, states[at] if at in states else torch.zeros_like(parameter))

    return updated(update, factor, returned)


@pytest.mark.parametrize("returned", [False, True])
@pytest.mark.parametrize("rule", [in_place, rebinding, with_a_power])
def test_a_second_moment_that_overflows(rule, returned):
    unharmed(lambda: adaptive(rule, 1e6, returned), steps=8)
    fault = stop_of(lambda: adaptive(rule, 1e24, returned))
    check(fault, code="FF0602", step=3, phase="optimizer", tensor="body.0.weight", line="state")


def test_a_divisor_that_is_infinite_on_purpose_is_healthy():
    unharmed(lambda: adaptive(masking, 1.0), steps=8)


@pytest.fixture
def empty_holds_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def by_slices(old):
    new = nn.Parameter(torch.empty(2, 8))
    new[:1] = old
    new[1:].normal_().mul_(0.1)
    return new


def scaled_while_half_full(old):
    new = nn.Parameter(torch.empty(2, 8))
    new.data[0].copy_(old[0])
    new.mul_(0.5)
    nn.init.zeros_(new[1:])
    return new


def by_replacing_the_data(old):
    old.data = torch.cat([old.data, torch.empty(1, 8)])
    old.data[1:] = 0.25
    old.grad = None
    return old


def half_forgotten(old):
    new = nn.Parameter(torch.empty(2, 8))
    new[:1] = old
    return new


def widened(grow):
    model = train(Net(), batches())
    with torch.no_grad():
        model.head.weight, model.head.bias = grow(model.head.weight), None
    return train(model, batches(), loss=lambda out, y: (out - y).square().mean())


@pytest.mark.usefixtures("empty_holds_nan")
@pytest.mark.parametrize("grow", [by_slices, scaled_while_half_full, by_replacing_the_data])
def test_a_new_parameter_that_is_filled_before_use_is_healthy(grow):
    unharmed(lambda: widened(grow), steps=16)


@pytest.mark.usefixtures("empty_holds_nan")
def test_a_new_parameter_that_is_used_half_filled_is_a_fault():
    check(stop_of(lambda: widened(half_forgotten)), code="FF0503", step=8, tensor="head.weight")


@pytest.mark.usefixtures("empty_holds_nan")
def test_a_write_that_spoils_a_parameter_in_use_is_still_a_fault():
    def program():
        model = train(Net(), batches())
        with torch.no_grad():
            model.head.weight.sub_(5).sqrt_()

    check(stop_of(program), tensor="head.weight", line="sqrt_()")
