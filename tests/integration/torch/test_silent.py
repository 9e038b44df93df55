"""Faults that leave the loss and the weights finite, and the healthy runs that look like them."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from verdicts import check
from watched import Net, batches, fault_of, identical, outcome, seed, table, train, unharmed

import firstfault


def by_hand(parameters, limit):
    gradients = [p.grad for p in parameters]
    norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
    for gradient in gradients:
        gradient.mul_((limit / norm).clamp(max=1))


def in_floats(parameters, limit):
    gradients = [p.grad.data for p in parameters]
    norm = math.sqrt(sum(gradient.norm().item() ** 2 for gradient in gradients))
    for gradient in gradients:
        gradient *= min(1, limit / norm)


def capped(parameters, limit):
    gradients = [p.grad for p in parameters]
    norm = torch.stack([gradient.norm() for gradient in gradients]).norm().nan_to_num(posinf=1e10)
    for gradient in gradients:
        gradient.mul_((limit / norm).clamp(max=1))


def in_numpy(parameters, limit):
    gradients = [p.grad for p in parameters]
    norm = float(np.sqrt(sum(np.square(gradient.numpy()).sum() for gradient in gradients)))
    for gradient in gradients:
        gradient.mul_(min(1, limit / norm))


def by_value(parameters, limit):
    gradients = [p.grad for p in parameters]
    print(torch.stack([gradient.norm() for gradient in gradients]).norm())
    for gradient in gradients:
        gradient.clamp_(-limit, limit)


def clipped(clip, factor=1e24, optimizer=torch.optim.SGD):
    model = Net()
    optimizer = optimizer(model.parameters(), lr=0.01)
    for step, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        (F.mse_loss(model(x), y) * (factor if step in (3, 5) else 1)).backward()
        clip(model.parameters(), 1.0)
        optimizer.step()
    return model


def torch_clip(parameters, limit, **options):
    nn.utils.clip_grad_norm_(parameters, limit, **options)


def in_two_calls(parameters, limit):
    parameters = list(parameters)
    total = torch.stack([nn.utils.get_total_norm([p.grad for p in parameters])]).norm()
    nn.utils.clip_grads_with_norm_(parameters, limit, total)


@pytest.mark.parametrize(
    ("clip", "line", "effect"),
    [
        (torch_clip, "clip_grad_norm_", "to 0"),
        (lambda *given: torch_clip(*given, error_if_nonfinite=True), "clip_grad_norm_", "overflows"),
        (by_hand, "gradient.norm()", "to 0"),
        pytest.param(
            in_two_calls,
            "get_total_norm",
            "to 0",
            marks=pytest.mark.skipif(torch.__version__ < "2.6", reason="it is new in PyTorch 2.6"),
        ),
        (in_floats, "gradient.norm()", "to 0"),
        (in_numpy, "gradient.mul_", "to 0"),
        (capped, "gradient.norm()", "failed to limit"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_clip_whose_norm_overflows(clip, line, effect):
    fault = fault_of(lambda: clipped(clip))
    check(fault, code="FF0601", kind="silent", step=3, phase="clip", line=line)
    assert effect in fault["cause"]
    assert "e+24" in fault["cause"].replace("e24", "e+24")
    assert "head." in fault["cause"]


@pytest.mark.parametrize("clip", [by_value, lambda *given: firstfault.clip_grad_norm_(*given)])
def test_a_clip_that_works_is_healthy(clip):
    unharmed(lambda: clipped(clip), steps=8)


def test_gradients_that_are_simply_zero_are_healthy():
    unharmed(lambda: clipped(by_hand, factor=0.0), steps=8)


def test_a_clip_inside_the_optimizer():
    class Clipping(torch.optim.SGD):
        def step(self):
            by_hand(self.param_groups[0]["params"], 1.0)
            super().step()

    check(
        fault_of(lambda: clipped(lambda *_: None, optimizer=Clipping)), code="FF0601", step=3, line="optimizer.step()"
    )


def test_skip_repairs_the_clip():
    repaired, report = outcome(lambda: clipped(torch_clip), on_fault="skip", max_skips=1)
    assert (report["fault"]["code"], report["coverage"]["steps"], report["skips"]) == ("FF0601", 8, [])
    seed()
    for ours, theirs in zip(repaired.parameters(), clipped(firstfault.clip_grad_norm_).parameters(), strict=True):
        torch.testing.assert_close(ours, theirs)


def test_a_parameter_frozen_by_its_optimizers_state():
    fault = fault_of(lambda: clipped(lambda *_: None, optimizer=torch.optim.Adam), on_fault="skip")
    check(fault, code="FF0602", kind="silent", step=3, phase="optimizer", line="optimizer.step()")
    assert fault["tensor"].endswith(".exp_avg_sq")


def normalised():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))


def test_a_running_variance_that_overflows():
    fault = fault_of(lambda: train(normalised(), DataLoader(table(r21=1e24), 8)))
    check(fault, code="FF0603", kind="silent", step=2, tensor="1.running_var", sample=21)


def test_statistics_that_a_discarded_batch_has_poisoned():
    def program():
        model = Net(nn.BatchNorm1d(8))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in batches(r21=-1.0):
            if (loss := F.mse_loss(model(x), y)).isfinite():
                loss.backward()
                optimizer.step()

    fault = fault_of(program)
    check(fault, step=2, op="log")
    assert "body.1.running_mean" in " ".join(fault["notes"])


def test_a_buffer_that_a_module_replaces():
    class Tracking(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.zeros(()))

        def forward(self, x):
            self.level = 0.9 * self.level + x.detach().square().mean()
            return x

    fault = fault_of(lambda: train(nn.Sequential(Tracking(), nn.Tanh(), nn.Linear(4, 1)), batches(r21=1e24)))
    check(fault, kind="silent", step=2, op="square", tensor="0.level", line="self.level = 0.9")


def test_a_buffer_that_the_program_writes():
    def program():
        model = train(normalised(), batches())
        model[1].running_var.sub_(5)
        model.eval()(torch.ones(2, 4))

    check(fault_of(program), code="FF0604", step=8, phase="state", tensor="1.running_var", line="sub_(5)")


@pytest.mark.parametrize(
    ("key", "value", "code"),
    [("1.running_var", -0.5, "FF0604"), ("1.running_mean", math.nan, "FF0603"), ("0.weight", math.inf, "FF0603")],
)
def test_loaded_state(key, value, code):
    def program():
        state = normalised().state_dict()
        state[key].view(-1)[2] = value
        normalised().load_state_dict(state)

    check(fault_of(program), code=code, phase="state", tensor=key, line="load_state_dict")


def test_loaded_optimizer_state():
    def program():
        model = normalised()
        train(model, batches(), optimizer := torch.optim.Adam(model.parameters()))
        state = optimizer.state_dict()
        state["state"][1]["exp_avg_sq"] = -torch.ones(8)
        optimizer.load_state_dict(state)

    check(fault_of(program), code="FF0604", tensor="optimizer.0.bias.exp_avg_sq")


def test_buffers_with_deliberate_infinities_are_healthy():
    class Deliberate(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("future", torch.full((8, 8), -math.inf).triu(1))
            self.register_buffer("lowest", torch.tensor(math.inf))
            self.register_buffer("lazy", torch.zeros(8, 8))
            self.register_buffer("unset", torch.tensor(math.nan))
            self.register_buffer("prior", torch.zeros(2))
            self.transitions = nn.Parameter(torch.tensor([0, -math.inf]))

        def forward(self, x):
            self.lowest = torch.minimum(self.lowest, x.detach().min())
            self.prior.copy_(torch.arange(2.0).log())
            self.lazy.masked_fill_(self.future < 0, -math.inf)
            return (x @ x.T + self.future + self.lazy).softmax(1) @ x

    def program():
        model = Net(Deliberate())
        model.load_state_dict(train(model, batches()).state_dict())
        return model

    unharmed(program, steps=8)


def scaled(loss, scale, epochs, fused=False):
    model = Net()
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=fused), torch.amp.GradScaler("cpu", scale)
    for epoch in range(epochs):
        for x, y in batches():
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                out = model(x)
            scaler.scale(loss(out.float(), y, epoch)).backward()
            scaler.step(optimizer)
            scaler.update()
    return model


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_searches_for_its_scale_is_healthy(fused):
    report = unharmed(lambda: scaled(lambda out, y, _: F.mse_loss(out, y), 2.0**45, 6, fused))
    assert 0 < report["coverage"]["steps"] < 24


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("epochs", [2, 10])
def test_a_scaler_that_skips_for_ever(epochs, fused):
    def loss(out, y, epoch):
        return (out * (epoch == 0)).abs().sqrt().mean()

    fault = fault_of(lambda: scaled(loss, 256.0, epochs, fused))
    check(fault, code="FF0605", kind="silent", step=8, phase="backward", op="sqrt", context={"epoch": 1})


def diverging(steps, by_hand=False):
    model = nn.Sequential(nn.Linear(4, 1))
    optimizer = None if by_hand else torch.optim.SGD(model.parameters(), lr=0.02)
    for step in range(steps):
        x = torch.randn(32, 4) * (20 if by_hand and step >= 50 else 1)
        model.zero_grad()
        F.mse_loss(model(x), x.sum(1, keepdim=True) + torch.randn(32, 1)).backward()
        if by_hand:
            for parameter in model.parameters():
                parameter.data -= 0.02 * parameter.grad
        else:
            optimizer.param_groups[0]["lr"] = 2 if step >= 50 else 0.02
            optimizer.step()
    return model


@pytest.mark.parametrize(("by_hand", "change"), [(False, "learning rate"), (True, "input")])
def test_a_divergence_is_dated(by_hand, change):
    fault = fault_of(lambda: diverging(300, by_hand))
    check(fault, code="FF0701", kind="divergence", op=None, module="0")
    assert 50 <= fault["step"] <= 53
    assert change in fault["cause"]


def test_a_divergence_is_followed_from_one_optimizer_to_the_next():
    def program():
        model = nn.Linear(4, 1)
        for stage in range(40):
            data = [(x, x.sum(1, keepdim=True) + torch.randn(32, 1)) for x in torch.randn(10, 32, 4)]
            train(model, data, torch.optim.SGD(model.parameters(), lr=2.0 if stage >= 5 else 0.02))

    check(fault_of(program), kind="divergence", step=50)


def test_a_divergence_only_warns_while_it_is_finite():
    model, report = outcome(lambda: diverging(75))
    assert (report["verdict"], [warning["code"] for warning in report["warnings"]]) == ("suspect", ["FF0702"])
    seed()
    assert identical(model, diverging(75))
