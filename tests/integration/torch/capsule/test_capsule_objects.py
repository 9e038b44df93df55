"""What goes into a capsule comes out the same."""

import functools
import importlib
import types

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from firstfault._diagnosis.capsule.unpacking import NotStored
from firstfault._integrations.torch.capsule.arrays import Arrays, Layout
from firstfault._integrations.torch.capsule.objects import Packer, Unpacker


def find(module, name):
    return functools.reduce(getattr, filter(None, name.split(".")), importlib.import_module(module))


@pytest.fixture
def through(tmp_path):
    def round_trip(value, earlier=None, device=None):
        packer, path = Packer(earlier or {}, set()), tmp_path / "tensors.safetensors"
        packed = packer.pack(value)
        views = Layout(packer.dense).write(path, {})
        round_trip.size = path.stat().st_size
        views = [{**view, "device": device or view["device"]} for view in views]
        return Unpacker(packer.shared, Arrays(path, views), types.SimpleNamespace(find=find)).unpack(packed)

    return round_trip


@pytest.mark.filterwarnings("ignore:Sparse")
def test_tensors_of_every_sort(through):
    grid = torch.arange(24.0).reshape(2, 3, 4)
    dtypes = (torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.complex128, torch.uint16)
    originals = [grid.to(dtype) for dtype in dtypes]
    originals += [grid.clone().permute(2, 0, 1), torch.ones(1).expand(5, 5), torch.empty(0, 3), torch.tensor(2.5)]
    for original, copy in zip(originals, through(originals), strict=True):
        assert (copy.dtype, copy.stride()) == (original.dtype, original.stride())
        assert copy.tolist() == original.tolist()
    others = [grid[0].to_sparse(), grid[0].to_sparse_csr(), grid[0].to_sparse_csc(), (grid * 1j).conj()]
    for original, copy in zip(others, through(others), strict=True):
        assert copy.layout == original.layout and torch.equal(copy.to_dense(), original.to_dense())


def test_views_share_their_memory_and_leave_the_rest_behind(through):
    table = torch.rand(100_000, 4)
    originals = [table[501:509], table[501:509, 1], table[501:509].view(torch.uint8), table[90_000]]
    rows, column, raw, far = copies = through(originals)
    assert all(map(torch.equal, originals, copies)) and through.size < 1000
    rows.zero_()
    assert not column.any() and not raw.any() and far.any()
    assert torch.equal(through(table[::1000, 0]), table[::1000, 0]) and through.size < 1000


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpus_tensors_load_on_the_cpu(through):
    tensor, device = through([torch.ones(2), torch.device("cuda:1")], device="cuda:1")
    assert tensor.is_cpu and device == torch.device("cpu")


def test_modules_keep_their_ties_and_their_earlier_buffers(through):
    tied, norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
    model = nn.Sequential(tied, nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), norm, tied, nn.GRU(3, 2))
    model.dataset = TensorDataset(torch.rand(100_000))
    batch, earlier = torch.rand(5, 3), {id(norm.running_mean): norm.running_mean.clone()}
    expected = model(batch)[0]
    copy, weight = through([model, tied.weight], earlier)
    assert copy[0] is copy[3] and copy[0].weight is weight and isinstance(weight, nn.Parameter)
    assert not copy[2].running_mean.any() and through.size < 10_000
    assert torch.equal(copy(batch)[0], expected)
    with pytest.raises(NotStored, match="a TensorDataset"):
        len(copy.dataset)


def test_torch_functions_come_back_as_themselves(through):
    tensor, functional = torch.Tensor, nn.functional
    functions = [torch.cat, tensor.__rsub__, tensor.__pow__, tensor.add, tensor.grad.__get__, tensor.data.__set__]
    functions += [functional.gelu, functional.max_pool2d, torch.linalg.norm, torch.ops.aten.add.Tensor]
    assert through(functions) == functions
