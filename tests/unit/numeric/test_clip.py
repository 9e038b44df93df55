"""`clip_grad_norm_` in the place of PyTorch's, and `clip_norm_` for NumPy."""

import inspect
import math
import sys

import numpy as np
import pytest
import support
import torch
from torch import nn

from firstfault import clip_grad_norm_, clip_norm_

pytestmark = pytest.mark.filterwarnings("ignore:Sparse:UserWarning")


def holding(*grads):
    parameters = [
        torch.empty_like(grad) if grad.is_sparse_csr else torch.empty(grad.shape).to(grad.device, grad.dtype)
        for grad in grads
    ]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    return parameters


def model_with_gradients():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Flatten(), nn.Linear(16, 3)).to(memory_format=torch.channels_last)
    model[0].bias.requires_grad_(False)
    model(torch.randn(5, 2, 4, 4)).square().sum().backward()
    return model


def test_takes_pytorchs_arguments():
    ours, theirs = (inspect.signature(clip).parameters for clip in (clip_grad_norm_, nn.utils.clip_grad_norm_))
    assert [(p.name, p.default) for p in ours.values()] == [(p.name, p.default) for p in theirs.values()]


@pytest.mark.parametrize("limit", [0, 0.5, 1e6, math.inf])
@pytest.mark.parametrize("p", [2, 1, 3.5, "inf", 0])
def test_agrees_with_pytorch_on_ordinary_gradients(p, limit):
    ours, theirs = model_with_gradients(), model_with_gradients()
    norm = clip_grad_norm_(ours.parameters(), limit, p)
    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(theirs.parameters(), limit, p))
    torch.testing.assert_close([w.grad for w in ours.parameters()], [w.grad for w in theirs.parameters()])


def test_keeps_the_gradients_that_pytorch_wipes():
    ours, theirs = holding(torch.full((100,), 1e30), torch.full((100,), 1e30))
    assert nn.utils.clip_grad_norm_(theirs, 1).isinf() and not theirs.grad.any()
    assert clip_grad_norm_(ours, 1).item() == pytest.approx(1e31)
    torch.testing.assert_close(ours.grad, torch.full((100,), 0.1))


def test_the_norm_is_widened_only_when_its_type_cannot_hold_it():
    assert clip_grad_norm_(holding(torch.ones(4).half()), 1).dtype == torch.float16
    assert clip_grad_norm_(holding(torch.ones(4).half(), torch.ones(4).bfloat16()), 1).dtype == torch.float32
    assert clip_grad_norm_(holding(torch.full((4,), 60000.0).half()), 1).item() == 120000


def test_nothing_to_clip():
    assert clip_grad_norm_([nn.Parameter(torch.ones(2)), *holding(torch.ones(0))], 1).item() == 0
    with pytest.warns(UserWarning, match="generator"):
        assert clip_grad_norm_(nn.ReLU().parameters(), 1).item() == 0


def test_what_is_shared_is_scaled_once():
    (twice,) = holding(torch.tensor([3.0, 4.0]))
    assert clip_grad_norm_([twice, twice], 2.5).item() == 5
    assert twice.grad.tolist() == [1.5, 2]
    grad = torch.ones(2)
    assert clip_grad_norm_(holding(grad, grad), 1).item() == 2
    assert grad.tolist() == [0.5, 0.5]


def test_autograd_sees_the_write():
    (parameter,) = holding(torch.ones(4))
    product = (torch.ones(4, requires_grad=True) * parameter.grad).sum()
    clip_grad_norm_(parameter, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize(("named", "label"), [(True, "'2.weight'"), (False, "2")])
def test_the_error_names_the_parameter(named, label):
    model = model_with_gradients()
    model[2].weight.grad[1, 1] = math.nan
    before = model[0].weight.grad.clone()
    with pytest.raises(RuntimeError, match=rf"non-finite.* parameter {label}, of shape \(3, 16\), holds NaN"):
        clip_grad_norm_(model.named_parameters() if named else model.parameters(), 0.01, error_if_nonfinite=True)
    assert torch.equal(model[0].weight.grad, before)


def test_a_grad_scaler_skips_the_bad_step_and_takes_the_next():
    weight = nn.Parameter(torch.zeros(4))
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler("cpu", init_scale=4)
    for size in (1e38, 1e30):
        optimizer.zero_grad()
        scaler.scale((weight * size).sum()).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(weight, 1)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2
    assert weight.tolist() == pytest.approx([-0.5] * 4)


@pytest.mark.parametrize("p", [2, 1, 3, math.inf, -math.inf])
@pytest.mark.parametrize("layout", ["repeated", "coalesced", "csr"])
def test_sparse_gradients_count_as_their_dense_values(layout, p):
    embedding = nn.Embedding(6, 3, sparse=True)
    (embedding(torch.tensor([1, 4, 1, 1])) * torch.linspace(-1e30, 3e30, 12).view(4, 3)).sum().backward()
    repeated = embedding.weight.grad
    dense = repeated.to_dense()
    grad = {"repeated": repeated, "coalesced": repeated.coalesce(), "csr": dense.to_sparse_csr()}[layout]
    wanted = torch.linalg.vector_norm(dense.double(), p).item()
    assert clip_grad_norm_(holding(grad), 2, p).item() == pytest.approx(wanted)
    torch.testing.assert_close(grad.to_dense(), dense * 2 / max(wanted, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_sparse_entries_whose_sum_overflows(dtype):
    largest = torch.finfo(dtype).max
    grad = torch.sparse_coo_tensor([[1, 1]], [largest, largest], (3,), dtype=dtype, check_invariants=True)
    assert clip_grad_norm_(holding(grad), 1).item() == min(2 * largest, sys.float_info.max)
    assert grad._values().tolist() == pytest.approx([0.5, 0.5])


def test_a_sparse_gradient_with_no_entries_or_a_bad_one():
    assert clip_grad_norm_(holding(torch.zeros(3, 2).to_sparse()), 1).item() == 0
    grad = torch.tensor([9, 0, math.inf]).to_sparse()
    assert clip_grad_norm_(holding(grad), 1).isinf()
    assert grad.to_dense().tolist() == [9, 0, math.inf]


@pytest.mark.parametrize(("p", "norm"), [(2, 5 * 2**0.5), (1, 10), (math.inf, 5)])
@pytest.mark.parametrize(("name", "unit"), [("complex64", 8e37), ("complex128", 4e307)])
def test_complex_values_count_by_their_modulus(name, unit, p, norm):
    direction = np.array([3 + 4j, -4 + 3j])
    array = (direction * unit).astype(name)
    grad = torch.tensor(array.conj()).conj()
    wanted = pytest.approx(min(norm * unit, sys.float_info.max))
    assert clip_grad_norm_(holding(grad), 1, p).item() == wanted
    assert clip_norm_(array, 1, p) == wanted
    np.testing.assert_allclose([grad.resolve_conj().numpy(), array], [direction / norm] * 2, rtol=1e-6)


@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("p", [2, 1, math.inf])
def test_never_waits_for_a_device(p, foreach):
    # A tensor on the meta device raises when its value is asked for.
    shapes = {torch.float32: (3, 2), torch.bfloat16: (), torch.float16: (5,)}
    grads = [torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in shapes.items()]
    norm = clip_grad_norm_(holding(*grads), 1, p, foreach=foreach)
    assert (norm.device.type, norm.shape) == ("meta", ())
    assert all(grad._version > 0 for grad in grads)


SHARDED = """
import os, sys, torch, firstfault
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

child = os.fork()
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=int(child == 0), world_size=2)
mesh = init_device_mesh("cpu", (2,))
wholes = [torch.arange(1.0, 6.0) * 1e30, torch.tensor([-7e30])]  # one rank has nothing of the second
for p in (2, float("inf")):
    parameters = [distribute_tensor(torch.zeros_like(whole), mesh, [Shard(0)]) for whole in wholes]
    for parameter, whole in zip(parameters, wholes):
        parameter.grad = distribute_tensor(whole.clone(), mesh, [Shard(0)])
    wanted = torch.cat(wholes).double().norm(p).float()
    torch.testing.assert_close(firstfault.clip_grad_norm_(parameters, 1, p), wanted)
    torch.testing.assert_close([w.grad.full_tensor() for w in parameters], [whole / wanted for whole in wholes])
    parameters[0].grad = distribute_tensor(torch.tensor([1, 2, 3, 4, torch.nan]), mesh, [Shard(0)])
    assert firstfault.clip_grad_norm_(parameters, 1, p).isnan()
    assert parameters[0].grad.full_tensor()[:4].tolist() == [1, 2, 3, 4]
dist.destroy_process_group()
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
"""


def test_gradients_sharded_over_two_ranks(tmp_path):
    result = support.plain(SHARDED, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert result.status == 0, result.stderr


@pytest.mark.parametrize(("limit", "p"), [(-1, 2), (math.nan, 2), (1, math.nan)])
def test_refuses_settings_with_no_meaning(limit, p):
    with pytest.raises(ValueError, match="must"):
        clip_grad_norm_(holding(torch.ones(2)), limit, p)


def test_numpy_takes_mappings_views_and_either_byte_order():
    grid = np.full((2, 2), 3.0, np.float32)
    arrays = {"column": grid[:1, 0], "unused": None, "swapped": np.array(4.0, ">f8"), "empty": np.empty(0)}
    assert clip_norm_(arrays, 2.5) == 5
    assert (grid.tolist(), arrays["swapped"]) == ([[1.5, 3], [3, 3]], 2)


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (np.array([np.inf]), RuntimeError, r"array 'b', of shape \(1,\), holds Inf"),
        (np.ones(2, np.int64), TypeError, "array 'b' holds int64"),
        (np.broadcast_to(1.0, 2), ValueError, "array 'b' is read-only"),
        ([1.0], TypeError, "array 'b' is a list"),
    ],
)
def test_numpy_refuses_before_it_writes(second, error, message):
    first = np.full(3, 9.0)
    with pytest.raises(error, match=message):
        clip_norm_({"a": first, "b": second}, 1, error_if_nonfinite=True)
    assert first.tolist() == [9, 9, 9]
