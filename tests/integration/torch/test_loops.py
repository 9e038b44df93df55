"""The ways that training loops are written: each is diagnosed with a fault, and left alone without one."""

import math
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from verdicts import check
from watched import Net, batches, fault_of, outcome, unharmed

import firstfault

pytestmark = pytest.mark.quick


def accumulation(data, every=4):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    for index, (x, y) in enumerate(data):
        (F.mse_loss(model(x), y) / every).backward()
        if index % every == every - 1:
            optimizer.step()
            model.zero_grad()
    return model


def closure(data):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in data:

        def evaluate(x=x, y=y):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            return loss

        optimizer.step(closure=evaluate)
    return model


def lbfgs(data):
    model = Net()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    for x, y in data:

        def evaluate(x=x, y=y):
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), y)).backward()
            return loss

        optimizer.step(evaluate)
    return model


def two_optimizers(data):
    model = Net()
    optimizers = [torch.optim.Adam(model.body.parameters()), torch.optim.SGD(model.head.parameters(), lr=0.1)]
    for x, y in data:
        model.zero_grad(set_to_none=False)
        F.mse_loss(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
    return model


def by_hand(data):
    model = Net()
    for x, y in data:
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.1)
    return model


def by_hand_with_momentum(data):
    model = Net()
    velocities = [torch.zeros_like(p) for p in model.parameters()]
    for x, y in data:
        gradients = torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters()))
        with torch.no_grad():
            for parameter, velocity, gradient in zip(model.parameters(), velocities, gradients, strict=True):
                parameter -= 0.1 * velocity.mul_(0.9).add_(gradient)
    return model


def without_modules(data):
    weight = torch.zeros(4, 1, requires_grad=True)
    for x, y in data:
        ((torch.log(x) @ weight - y) ** 2).mean().backward()
        weight = (weight - 0.1 * weight.grad).detach().requires_grad_()
    return [weight]


def autocast(data, fused=False):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    for x, y in data:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


def fused(data):
    return autocast(data, fused=True)


def gradient_penalty(data):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, _ in data:
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        optimizer.zero_grad()
        (slope.norm(dim=1) - 1).square().mean().backward()
        optimizer.step()
    return model


def trainer_module(data):
    class Trainer(nn.Module):
        def forward(self):
            return autocast(data)

    return Trainer()()


def on_a_thread(data):
    results = []

    def work():
        try:
            results.append(autocast(data))
        except firstfault.Fault as fault:
            results.append(fault)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    if isinstance(results[0], Exception):
        raise results[0]
    return results[0]


# Each loop, with the updates that it makes for one batch.
LOOPS = {accumulation: 0.25, two_optimizers: 2} | dict.fromkeys(
    (closure, lbfgs, by_hand, by_hand_with_momentum, without_modules, autocast, fused, gradient_penalty), 1
)
LOOPS |= {trainer_module: 1, on_a_thread: 1}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_healthy_loop_is_bit_identical(loop):
    unharmed(lambda: loop(batches()), steps=8 * LOOPS[loop])


@pytest.mark.parametrize("loop", LOOPS)
def test_a_fault_is_named(loop):
    fault = fault_of(lambda: loop(batches(r43=-1.0)))
    check(fault, kind="nan", step=int(5 * LOOPS[loop]), phase="forward", op="log", line="torch.log(x)")


def test_the_first_of_many_accumulated_batches_is_named():
    fault = fault_of(lambda: accumulation(batches(size=1, r3=-1.0, r50=-2.0), every=64))
    check(fault, op="log", context={"index": 3})


def test_a_bad_gradient_early_in_a_long_accumulation_is_named():
    def program():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for index, (x, _) in enumerate(batches(size=1)):
            (model(x) * (index != 5)).abs().sqrt().sum().backward()
        optimizer.step()

    check(fault_of(program), phase="backward", op="sqrt", context={"index": 5})


def test_a_fault_in_a_hand_written_update_is_the_optimizers():
    def program():
        model = Net()
        for step, (x, y) in enumerate(batches()):
            model.zero_grad()
            F.mse_loss(model(x), y).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.addcdiv_(parameter.grad, parameter.grad.abs() * (step != 3), value=-0.01)

    check(fault_of(program), step=3, phase="optimizer", op="addcdiv", tensor="body.0.weight", weights_intact=False)


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}])
def test_an_eps_that_underflows_is_named(options):
    def program():
        model = nn.Sequential(nn.Embedding(10, 2)).half()
        optimizer = torch.optim.Adam(model.parameters(), **options)
        model(torch.tensor([1])).float().sum().backward()
        optimizer.step()

    fault = fault_of(program)
    check(fault, code="FF0401", step=0, phase="optimizer", tensor="0.weight", line="optimizer.step()")


def test_a_learning_rate_that_turns_nan_is_named():
    def program():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step, (x, y) in enumerate(batches()):
            optimizer.param_groups[0]["lr"] = math.nan if step == 2 else 0.1
            F.mse_loss(model(x), y).backward()
            optimizer.step()

    check(fault_of(program), code="FF0402", step=2, phase="optimizer")


@pytest.mark.parametrize("when", ["before backward", "after backward", "after the clip"])
def test_a_step_that_the_program_discards_is_no_fault(when):
    def program():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in batches(r20=-1.0):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            if when == "before backward" and math.isnan(loss.item()):
                continue
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if torch.isfinite(norm if when == "after the clip" else loss):
                optimizer.step()
        return model

    unharmed(program, steps=7)


def test_gradients_that_the_program_mends_give_a_warning():
    def program():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in batches(r20=-1.0):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            for parameter in model.parameters():
                parameter.grad.nan_to_num_()
            optimizer.step()
        return model

    unharmed(program, steps=8, warnings=["FF0102"])


def test_infinities_that_a_parameter_holds_on_purpose_are_healthy():
    def program():
        table = nn.Parameter(torch.zeros(4, 4))
        optimizer = torch.optim.Adam([table])
        for step, (x, _) in enumerate(batches()):
            table.data[0, step % 3] = -math.inf
            optimizer.zero_grad()
            (x[:, :, None] + table).logsumexp(1).sum().backward()
            optimizer.step()
        return [table]

    unharmed(program, steps=8)


def test_an_optimizer_and_a_scheduler_made_before_the_watch_are_seen():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)

    def program():
        for x, y in batches():
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            scheduler.step()

    assert outcome(program)[1]["coverage"]["steps"] == 8


def stepping(
    between=lambda model: None, loss=F.mse_loss, after=lambda model, step: None, kind=torch.optim.SGD, **poison
):
    model = Net()
    optimizer = kind(model.parameters(), lr=0.1)
    for step, (x, y) in enumerate(batches(**poison)):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        between(model)
        optimizer.step()
        after(model, step)
    return model


@pytest.mark.parametrize("between", [lambda model: Net().zero_grad(), lambda model: model.head.weight.grad.div_(2)])
def test_a_bad_loss_with_finite_gradients_is_not_excused_by_other_work_on_gradients(between):
    def program():
        stepping(between, loss=lambda out, y: F.mse_loss(out, y) + y.sum() / 0)

    check(fault_of(program, on_fault="stop"), step=0, op="div")


def test_an_optimizer_that_skips_bad_gradients_itself_is_healthy():
    class Careful(torch.optim.SGD):
        def step(self):
            if all(p.grad.isfinite().all() for p in self.param_groups[0]["params"]):
                super().step()

    unharmed(lambda: stepping(kind=Careful, r20=-1.0))


def test_an_infinite_bound_on_a_weight_is_healthy():
    unharmed(lambda: stepping(after=lambda model, _: model.head.weight.data.clamp_(max=1 / torch.zeros(1))), steps=8)


def test_a_constraint_after_the_step_is_blamed_for_its_own_nan():
    def constrain(model, step):
        model.head.weight.data = model.head.weight.data * (step != 3) / (step != 3)

    check(fault_of(lambda: stepping(after=constrain)), step=4, phase="optimizer", op="div", tensor="head.weight")


def test_a_program_that_discards_every_step_is_warned():
    def program():
        model = stepping()
        for _ in range(60):
            model.zero_grad()
            (model(torch.ones(4)) * 0).abs().sqrt().backward()
            assert not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite()
        return model

    unharmed(program, steps=8, warnings=["FF0301"])
