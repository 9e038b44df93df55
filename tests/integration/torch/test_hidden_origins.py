"""Bad values that are made or passed on where the tape cannot see: in torch.func, and in kernels that use pointers."""

import ctypes
import functools
import math

import numpy as np
import pytest
import torch
from torch import func, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from verdicts import check
from watched import Net, batches, fault_of, identical, table, train, unharmed

stop_of = functools.partial(fault_of, on_fault="stop")


def trained(loss_of, **poison):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in DataLoader(table(**poison), 8):
        optimizer.zero_grad()
        if (loss := loss_of(model, x, y)) is not None:
            loss.backward()
        optimizer.step()
    return model


def mapped(model, x, y):
    return torch.vmap(lambda row, target: (model(row.log()) - target).square())(x, y).mean()


def mapped_over_a_closure(model, x, y):
    return torch.vmap(lambda scale: F.mse_loss(model(x.log() * scale), y))(torch.tensor([1.0, 2.0])).mean()


def with_a_jacobian(model, x, y):
    return (func.jacrev(lambda rows: model(rows.log()).sum())(x) - y).square().mean()


def with_a_tangent(model, x, y):
    value, slope = func.jvp(lambda rows: model(rows.log()), (x,), (torch.ones_like(x),))
    return F.mse_loss(value + slope, y)


def with_a_hessian(model, x, y):
    return func.hessian(lambda shift: model(x.log() + shift).sum())(torch.zeros(4)).square().mean()


def per_sample(model, x, y):
    def loss(weights, row, target):
        return F.mse_loss(func.functional_call(model, weights, (row.log(),)), target)

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    gradients = torch.vmap(func.grad(loss), (None, 0, 0))(weights, x, y)
    for name, parameter in model.named_parameters():
        parameter.grad = gradients[name].mean(0)


TRANSFORMS = [mapped, mapped_over_a_closure, with_a_jacobian, with_a_tangent, with_a_hessian, per_sample]


@pytest.mark.parametrize("loss_of", TRANSFORMS)
def test_an_origin_inside_a_transform(loss_of):
    unharmed(lambda: trained(loss_of), steps=8)
    fault = stop_of(lambda: trained(loss_of, r21=-1.0))
    check(fault, step=2, phase="forward", op="log", line=".log()", sample=21)


def test_bad_data_that_enters_a_transform_is_still_the_data():
    check(stop_of(lambda: trained(mapped_over_a_closure, r21=math.nan)), code="FF0501", phase="input", sample=21)


def test_a_gradient_that_goes_bad_inside_a_transform():
    def loss_of(model, x, y):
        def loss(weights):
            return (func.functional_call(model, weights, (x,)) * x[:, :1]).abs().sqrt().mean()

        gradients = func.grad(loss)(dict(model.named_parameters()))
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name].detach()

    check(stop_of(lambda: trained(loss_of, r21=0.0)), step=2, phase="backward", op="sqrt", sample=21)


def test_transforms_compile_to_one_graph():
    def loss(rows):
        return func.vmap(func.grad(lambda row: row.sin().sum()))(rows) + func.jacrev(torch.cos)(rows[0])

    def program():
        torch._dynamo.reset()
        train(Net(), batches())
        return [torch.compile(loss, backend="eager", fullgraph=True)(torch.ones(4, 4))]

    unharmed(program)


def floats_at(address, tensor):
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(address))


def root_kernel(x):
    out = torch.empty_like(x)
    with np.errstate(invalid="ignore"):
        np.sqrt(floats_at(x.data_ptr(), x), out=floats_at(out.data_ptr(), out))
    return out


def extension_kernel(x):
    """As a C++ extension, which asks for no address through Python."""
    out = torch.zeros(x.shape)
    with torch._C.DisableTorchFunction(), np.errstate(invalid="ignore"):
        np.sqrt(floats_at(x.data_ptr(), x), out=floats_at(out.data_ptr(), out))
    return out


def numpy_kernel(x):
    return torch.from_numpy(np.abs(x.detach().numpy()))


def custom(kernel):
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return kernel(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    return lambda x: Root.apply(x)  # from PyTorch 2.14 on, one bound before `watch` is not taped


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.head = function, nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.function(x))


def through(function, where, **poison):
    if where == "module":
        return train(Applying(function), DataLoader(table(**poison), 8))
    return trained(lambda model, x, y: F.mse_loss(model(function(x)), y), **poison)


PLACES = [
    (custom(root_kernel), "module"),
    (custom(root_kernel), "loop"),
    (custom(extension_kernel), "module"),
    (root_kernel, "module"),
    (root_kernel, "loop"),
]


@pytest.fixture(params=[False, True], ids=["plain", "empty holds NaN"])
def filling(request):
    torch.use_deterministic_algorithms(request.param)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("filling")
@pytest.mark.parametrize(("kernel", "where"), [*PLACES, (custom(numpy_kernel), "module")])
def test_a_kernel_that_passes_a_nan_on_is_not_blamed(kernel, where):
    fault = stop_of(lambda: through(lambda x: kernel(x.log()), where, r21=-1.0))
    check(fault, step=2, op="log", line="x.log()", sample=21)


@pytest.mark.parametrize(("kernel", "where"), PLACES)
def test_a_kernel_that_makes_a_nan_is_named(kernel, where):
    fault = stop_of(lambda: through(kernel, where, r21=-1.0))
    check(fault, code="FF0001", step=2, op="root_kernel" if kernel is root_kernel else "root")
    assert "through a pointer" in fault["cause"]


def test_a_harmless_nan_beside_a_kernel_is_not_blamed():
    def function(x):
        unused = (-x.abs()).log()
        out = torch.empty_like(x)
        with np.errstate(invalid="ignore"):
            np.sqrt(floats_at(x.data_ptr(), x), out=floats_at(out.data_ptr(), out))
        return out + unused.nan_to_num(0.0)

    check(stop_of(lambda: through(function, "module", r21=-1.0)), op="function", sample=21)


def test_bad_data_that_a_kernel_passes_on_is_still_the_data():
    fault = stop_of(lambda: through(custom(extension_kernel), "module", r21=math.nan))
    check(fault, code="FF0501", phase="input", sample=21)


def test_what_a_model_computed_in_an_earlier_step_is_not_called_input():
    def program():
        model, state = nn.Linear(4, 4), torch.zeros(8, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step, (x, _) in enumerate(batches()):
            optimizer.zero_grad()
            (out := model(x + state)).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                state = out.detach().normal_(generator=torch.Generator()) / (step != 2)

    assert stop_of(program)["phase"] != "input"


@pytest.mark.parametrize("part", ["encoder", "layer", "attention"])
def test_a_direct_call_of_forward_keeps_the_fast_path(part):
    def program():
        train(Net(), batches())
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
        x, padding = torch.randn(3, 5, 16), torch.arange(5) >= torch.tensor([[5], [3], [2]])
        with torch.no_grad():
            if part == "attention":
                return encoder.layers[0].self_attn.forward(x, x, x, key_padding_mask=padding)
            return [(encoder if part == "encoder" else encoder.layers[0]).forward(x, src_key_padding_mask=padding)]

    unharmed(program)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_attention_can_still_be_scripted_and_compiled():
    def program():
        torch._dynamo.reset()
        train(Net(), batches())
        layer, x = nn.TransformerEncoderLayer(8, 2, 8, 0.0).eval(), torch.randn(3, 2, 8)
        script = getattr(torch.jit, "script", lambda model: model)  # PyTorch 2.16 has no TorchScript
        results = [script(layer)(x), torch.compile(layer, backend="eager", fullgraph=True)(x)]
        assert identical(results[1:], [layer(x)])
        return results

    unharmed(program)
