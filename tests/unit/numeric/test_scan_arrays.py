"""`firstfault.scan` on the arrays of each framework, against a long-double reference."""

import array
import math
import pickle
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import support
import torch

import firstfault
from firstfault import _native

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated|invariant):UserWarning")

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
RARE_FLOATS = ["float8_e4m3fnuz", "float8_e5m2fnuz"]


@pytest.fixture(params=_native.supported_isas())
def isa(request):
    usual = _native.active_isa()
    _native.force_isa(request.param)
    yield
    _native.force_isa(usual)


class Exporter:
    """An array of a framework that firstfault does not know, which offers DLPack and nothing else."""

    def __init__(self, tensor, device=(1, 0)):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = lambda: device


def any_bits(name, shape=(6, 37, 45)):
    """Values from the whole range of a type, NaN and Inf among them."""
    dtype = np.dtype(name)
    data = bytearray(np.random.default_rng(0).bytes(math.prod(shape) * dtype.itemsize))
    return np.frombuffer(data, dtype).reshape(shape)


def as_tensor(values):
    return torch.from_numpy(values.view(np.uint8)).view(getattr(torch, values.dtype.name))


def check(stats, values):
    with np.errstate(invalid="ignore"):
        values = np.asarray(values).astype(np.float64).ravel()
    finite = values[np.isfinite(values)].astype(np.longdouble)
    bad = np.flatnonzero(~np.isfinite(values))
    assert (stats.count, stats.nan, stats.inf) == (values.size, np.isnan(values).sum(), np.isinf(values).sum())
    assert (stats.negative_inf, stats.bad) == (np.isneginf(values).sum(), bad.size > 0)
    assert stats.first_bad == (bad[0] if bad.size else None)
    assert (stats.min, stats.max) == (finite.min(), finite.max())
    norm = min(np.sqrt((finite * finite).sum()), sys.float_info.max)
    assert stats.norm == pytest.approx(float(norm), rel=3e-7, abs=0)


@pytest.mark.parametrize("name", FLOATS + RARE_FLOATS)
def test_numpy_with_any_strides(name, isa):
    values = any_bits(name)
    for view in (values, values.T, values[::-1, 1::3, ::-2], np.broadcast_to(values[0, :, :, None], (2, 37, 45, 3))):
        check(firstfault.scan(view), view)


@pytest.mark.parametrize("name", FLOATS + RARE_FLOATS)
def test_torch_with_any_strides(name, isa):
    values = any_bits(name)
    tensor = as_tensor(values)
    check(firstfault.scan(tensor), values)
    check(firstfault.scan(tensor.permute(2, 0, 1)[3::2]), values.transpose(2, 0, 1)[3::2])
    check(firstfault.scan(tensor[:, :1].expand(6, 5, 45)), values[:, :1].repeat(5, axis=1))


@pytest.mark.parametrize("name", FLOATS)
def test_dlpack(name):
    values = any_bits(name)
    check(firstfault.scan(Exporter(as_tensor(values).mT[1:])), values.swapaxes(1, 2)[1:])


def test_jax(tmp_path):
    source = f"""
        import firstfault, jax, jax.numpy as jnp
        jax.config.update("jax_enable_x64", True)
        for name in {FLOATS}:
            stats = firstfault.scan(jnp.array([[3, jnp.nan], [-4, 0]], name))
            print(stats.count, stats.nan, stats.first_bad, stats.min, stats.max, stats.norm)
    """
    result = support.plain(source, cwd=tmp_path, env={"JAX_PLATFORMS": "cpu"})
    assert result.stdout == "4 1 1 -4.0 3.0 5.0\n" * len(FLOATS), result.stderr


@pytest.mark.parametrize("name", FLOATS)
def test_the_norm_of_the_largest_values_is_finite(name):
    largest = float(ml_dtypes.finfo(name).max)
    norm = firstfault.scan(np.full(10_000, largest, name)).norm
    assert norm == pytest.approx(min(100 * largest, sys.float_info.max), rel=3e-7)


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_makes_no_copy(name):
    values = np.ones((1000, 1000), name).T[::2]
    firstfault.scan(values[:1])
    tracemalloc.start()
    try:
        assert firstfault.scan(values).count == 500_000
        assert tracemalloc.get_traced_memory()[1] < 20_000
    finally:
        tracemalloc.stop()


def test_threads_change_nothing():
    values = np.random.default_rng(1).standard_normal(5_000_000, np.float32)
    values[4_000_001] = np.inf
    check(firstfault.scan(values, threads=2), values)
    assert repr(firstfault.scan(values, threads=2)) == repr(firstfault.scan(values, threads=1))


def grid():
    return np.array([[0, 3, 0], [0, 0, 0], [-np.inf, -4, np.nan]], np.float32)


@pytest.mark.parametrize(
    "convert",
    [
        lambda values: values.astype(">f4"),
        lambda values: values.astype(np.longdouble),
        lambda values: array.array("d", values.ravel()),
        lambda values: torch.nn.Parameter(torch.tensor(values)),
        lambda values: torch.tensor(values).to_sparse(),
        lambda values: torch.tensor(values).to_sparse(1),
        lambda values: torch.tensor(values).to_sparse_csr(),
        lambda values: torch.tensor(values).to_mkldnn(),
        lambda values: torch.tensor(-values)._neg_view(),
        lambda values: torch.nested.nested_tensor(list(torch.tensor(values))),
    ],
)
def test_other_forms_count_as_their_dense_values(convert):
    check(firstfault.scan(convert(grid())), grid())


def test_a_complex_number_counts_as_two():
    values = np.array([3 + 4j, complex(1, np.inf)], np.complex64)
    check(firstfault.scan(values), [3, 4, 1, np.inf])
    check(firstfault.scan(torch.tensor(values).conj()), [3, -4, 1, -np.inf])


def test_a_converted_array_larger_than_one_chunk():
    values = np.ones((3, 500_000), ">f2")
    values[2, 7] = np.nan
    check(firstfault.scan(values), values)


@pytest.mark.parametrize("name", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers(name):
    values = np.array([0, 1, 100, 7]).astype(name)
    check(firstfault.scan(values), values)
    check(firstfault.scan(torch.from_numpy(values)), values)


def test_scalars_and_arrays_with_nothing_finite():
    check(firstfault.scan(np.float32(-2.5)), [-2.5])
    for values, count in ((np.empty((0, 3)), 0), (np.array([np.nan, np.inf]), 2)):
        stats = firstfault.scan(values)
        assert (stats.count, stats.norm, math.isnan(stats.min), math.isnan(stats.max)) == (count, 0, True, True)


def test_stats_can_be_pickled():
    check(pickle.loads(pickle.dumps(firstfault.scan(grid()))), grid())


@pytest.mark.parametrize(
    "value",
    [
        None,
        "1.0",
        [1.0],
        np.array(["1"]),
        np.array([None]),
        torch.ones(2, device="meta"),
        Exporter(torch.ones(2), (2, 0)),
    ],
)
def test_refuses_what_it_cannot_read(value):
    with pytest.raises(TypeError, match="cannot read this"):
        firstfault.scan(value)


def test_the_environment_chooses_the_instruction_set(tmp_path):
    source = """
        import array, firstfault
        print(firstfault.scan(array.array("f", [3, 4])).norm, firstfault._native.active_isa())
    """
    assert support.plain(source, cwd=tmp_path, env={"FIRSTFAULT_ISA": "portable"}).stdout == "5.0 portable\n"
    assert support.plain(source, cwd=tmp_path).stdout == f"5.0 {_native.supported_isas()[-1]}\n"
    refused = support.plain(source, cwd=tmp_path, env={"FIRSTFAULT_ISA": "mmx"})
    assert "ValueError: FIRSTFAULT_ISA must be one that this processor runs: portable" in refused.stderr
