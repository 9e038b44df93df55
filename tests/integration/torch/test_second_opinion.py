"""A diagnosis blames the installation for a broken kernel, and for nothing else."""

import contextlib
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from verdicts import check
from watched import fault_of, table, train

import firstfault
from firstfault._base.findings import Finding
from firstfault._diagnosis.second_opinion import Suspect, reconsider


@contextlib.contextmanager
def broken(name, sound, dtypes=(torch.float32,)):
    """Replaces a kernel with one whose first value is NaN. `sound` computes it from other kernels."""

    def kernel(*arguments, **options):
        result = sound(*arguments, **options)
        first = result[0] if isinstance(result, tuple) else result
        if first.dtype in dtypes:
            first[(0,) * first.dim()] = float("nan")
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl(name, kernel, "CPU")
        yield


def convolution(x, weight, bias, *settings):
    return torch.ops.aten._convolution(x, weight, bias, *settings, False, False, False, False)


def softmax_backward(gradient, y, dim, dtype):
    return y * (gradient - (gradient * y).sum(dim, keepdim=True))


def layer_norm(x, shape, weight, bias, eps):
    mean, scale = x.mean(-1, keepdim=True), (x.var(-1, correction=0, keepdim=True) + eps).rsqrt()
    return (x - mean) * scale * weight + bias, mean, scale


def program():
    layers = [nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 2, 3), nn.Flatten(), nn.LayerNorm(4), nn.Softmax(1)]
    train(nn.Sequential(*layers, nn.Linear(4, 1)), DataLoader(table(), batch_size=8))


@pytest.mark.parametrize(
    ("name", "sound", "op", "phase"),
    [
        ("convolution", convolution, "conv1d", "forward"),
        ("native_layer_norm", layer_norm, "layer_norm", "forward"),
        ("_softmax_backward_data", softmax_backward, "softmax", "backward"),
    ],
)
def test_a_broken_kernel_is_blamed_on_the_installation(name, sound, op, phase):
    with broken(name, sound):
        fault = fault_of(program)
    check(fault, code="FF1209", kind="nan", op=op, phase=phase, step=0, sample=None)
    assert "firstfault doctor" in fault["fix"]
    assert not any("range" in note for note in fault["notes"])


def test_a_step_that_is_inspected_live_gets_the_same_answer():
    with broken("convolution", convolution):
        check(fault_of(program, inspect=0), code="FF1209", op="convolution", confidence="observed")


def test_no_blame_when_float64_agrees():
    with broken("convolution", convolution, (torch.float32, torch.float64)):
        check(fault_of(program), code="FF0001", op="conv1d")


def test_a_function_outside_its_domain_is_still_the_models_fault():
    class Zeta(nn.Linear):
        def forward(self, x):
            return super().forward(torch.special.zeta(x / 4, 1.0))

    check(fault_of(lambda: train(Zeta(4, 1), DataLoader(table(), batch_size=8))), code="FF0001")


def opinion(kernel="convolution", dtype="float32", given=(1.0, -2.0), numbers=(), result=(3.0,), code="FF0001"):
    def recompute():
        if result is None:
            raise NotImplementedError
        return [firstfault.scan(np.array(result))]

    suspect = Suspect(kernel, "cuda:0", ["float32", dtype], [firstfault.scan(np.array(given))], numbers)
    return reconsider(Finding(code, "nan", "It gave NaN.", "", "reproduced"), suspect, recompute)


@pytest.mark.parametrize("change", [{}, {"dtype": "float16"}, {"kernel": "native_group_norm", "numbers": [1e-12]}])
def test_ordinary_operands_and_a_finite_answer_accuse_the_device(change):
    assert "computed wrongly on cuda:0" in opinion(**change).cause


@pytest.mark.parametrize(
    "change",
    [
        {"code": "FF0204"},
        {"kernel": "cholesky_ex"},
        {"kernel": "convert_element_type"},
        {"dtype": "float8_e4m3fn"},
        {"given": [1.0, -np.inf]},
        {"kernel": "gelu_backward", "given": [1e13]},
        {"dtype": "float16", "given": [200.0, -200.0]},
        {"dtype": "float16", "kernel": "native_layer_norm", "numbers": [1e-12]},
        {"kernel": "native_group_norm", "given": [1e4], "result": [300.0]},
        {"dtype": "float16", "result": [7e4]},
        {"result": [np.nan]},
        {"result": None},
    ],
    ids=str,
)
def test_range_precision_and_doubt_accuse_nobody(change):
    assert opinion(**change) is None
