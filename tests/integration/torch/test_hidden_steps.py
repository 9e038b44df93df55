"""An optimizer's step in a backward hook or in compiled code cannot ruin a run unnoticed."""

import pytest
import torch
from torch.nn import functional as F
from verdicts import check
from watched import Net, batches, seed

import firstfault


def in_hooks(model, loss_of):
    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    optimizers = {parameter: torch.optim.SGD([parameter], lr=0.05) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    return lambda x, y: loss_of(model(x), x, y).backward()


def compiled_with_a_closure(model, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def step(x, y):
        def closure():
            optimizer.zero_grad()
            loss_of(model(x), x, y).backward()

        optimizer.step(closure)

    torch._dynamo.reset()
    return torch.compile(step, backend="eager")


def bad_loss(out, x, y):
    return F.mse_loss(out, y)


def bad_gradient(out, x, y):
    return (out * (x[:, :1] - 3)).abs().sqrt().mean()


@pytest.mark.parametrize(
    ("make", "loss_of", "value", "op"),
    [
        (in_hooks, bad_loss, -1.0, "log"),
        (in_hooks, bad_gradient, 3.0, "sqrt"),
        (compiled_with_a_closure, bad_loss, -1.0, "log"),
    ],
)
def test_the_origin_is_named(make, loss_of, value, op, tmp_path):
    seed()
    with pytest.raises(firstfault.Fault) as caught, firstfault.watch(out=tmp_path, on_fault="stop"):
        step = make(Net(), loss_of)
        for x, y in batches(r21=value):
            step(x, y)
    check(caught.value.report["fault"], op=op)
