"""Which tensors the engine may read in place, by the fast way and by the one for a PyTorch whose layout is unknown."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

from firstfault import _native

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True, params=[False, True], ids=["in_place", "fallback"])
def way(request):
    _native.force_tensor_fallback(request.param)
    yield
    _native.force_tensor_fallback(False)


def grid():
    return torch.arange(-4.0, 8.0).reshape(4, 3)


def freed(start):
    tensor = grid()
    view = tensor[start:]
    tensor.untyped_storage().resize_(0)
    return view


class Subclass(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} went through __torch_function__")


READABLE = {
    "plain": grid,
    "transposed": lambda: grid().t(),
    "requires_grad": lambda: grid().requires_grad_() * 1,
    "parameter": lambda: torch.nn.Parameter(grid()),
    "inference": torch.inference_mode()(grid),
    "subclass": lambda: grid().as_subclass(Subclass),
    "offset": lambda: torch.arange(-9.0, 8.0)[5:],
    "shared": lambda: grid().share_memory_(),
    "rank_16": lambda: grid().reshape([1] * 15 + [12]),
    "int64": lambda: grid().long(),
    "int8": lambda: grid().to(torch.int8),
    "float8": lambda: grid().to(torch.float8_e5m2),
}

UNREADABLE = {
    "meta": lambda: grid().to("meta"),
    "coo": lambda: grid().to_sparse(),
    "csr": lambda: grid().to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([grid(), grid()[1:]]),
    "jagged": lambda: torch.nested.nested_tensor([grid(), grid()[1:]], layout=torch.jagged),
    "mkldnn": lambda: grid().to_mkldnn(),
    "quantized": lambda: torch.quantize_per_tensor(grid(), 0.1, 0, torch.qint8),
    "complex": lambda: grid().cfloat(),
    "negated": lambda: grid()._neg_view(),
    "zeros": lambda: torch._efficientzerotensor(3),
    "zeros_with_offset": lambda: torch._efficientzerotensor(3)[1:],
    "fake": lambda: FakeTensorMode().from_tensor(grid()),
    "wrapper": lambda: TwoTensor(grid(), grid()),
    "lazy": torch.nn.UninitializedParameter,
    "freed": lambda: freed(0),
    "freed_with_offset": lambda: freed(1),
    "rank_17": lambda: grid().reshape([1] * 16 + [12]),
    "uint16": lambda: torch.zeros(3, dtype=torch.uint16),
    "uint4": lambda: torch.empty(3, dtype=torch.uint4),
    "bits": lambda: torch.empty(3, dtype=torch.bits8),
    "fnuz": lambda: grid().to(torch.float8_e4m3fnuz),
    "ndarray": lambda: grid().numpy(),
    "none": lambda: None,
}


@pytest.mark.parametrize("kind", READABLE)
def test_reads(kind):
    stats = _native.scan(READABLE[kind]())
    assert (stats.count, stats.min, stats.max) == (12, -4, 7)
    assert stats.norm == pytest.approx(170**0.5)


def test_reads_booleans_scalars_and_empty_tensors():
    assert _native.scan(grid() > 3).norm == 2
    assert _native.scan(torch.tensor(-2.5)).min == -2.5
    assert _native.scan(torch.empty(0, 3)).count == 0


@pytest.mark.parametrize("kind", UNREADABLE)
def test_refuses(kind):
    assert not _native.is_viewable(UNREADABLE[kind]())


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_refuses_the_tensors_of_a_transform(transform):
    seen = []

    def function(tensor):
        seen.extend([_native.is_viewable(tensor), _native.is_viewable(tensor[1:])])
        return tensor.sum()

    transform(function)(grid())
    assert seen == [False, False]


def test_a_function_mode_sees_nothing():
    calls = []

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **(kwargs or {}))

    tensors = [grid(), grid().to_sparse()]
    with Recorder():
        viewable = [_native.is_viewable(tensor) for tensor in tensors]
    assert (viewable, calls) == ([True, False], [])


FIRST_USE = """
import sys, torch
from torch.utils._python_dispatch import TorchDispatchMode
from firstfault import _native

class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        print("dispatched", func)
        return func(*args, **(kwargs or {}))

tensor = torch.ones(4, requires_grad=True)
with torch.inference_mode(), torch.device("meta"), Recorder():
    print(_native.scan(tensor).norm, torch.is_inference_mode_enabled())
torch.Tensor.data_ptr = None  # only the fallback needs it
print(_native.is_viewable(tensor))
"""


@pytest.mark.parametrize("way", [False], indirect=True)
@pytest.mark.skipif(not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this PyTorch has no exchange API")
def test_the_fast_way_is_found_under_the_programs_modes(way):
    result = subprocess.run([sys.executable, "-c", FIRST_USE], capture_output=True, text=True, check=True)
    assert result.stdout == "2.0 True\nTrue\n"
