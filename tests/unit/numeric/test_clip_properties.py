"""Seeded random gradients of every type and size, clipped in every way, against a long-double reference."""

import math
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import firstfault
from firstfault._numeric import gradients

pytestmark = pytest.mark.skipif(np.finfo(np.longdouble).maxexp <= 1024, reason="long double is no wider than double")

NARROW = ["float32", "float16", "bfloat16"]
FLOATS = ["float64", *NARROW, "float8_e4m3fn", "float8_e5m2"]
ORDERS = [2, 2, 1, math.inf, 3, 0.5, 1.5, 0.05, 300, -1, -math.inf]


class Way:
    """One of the paths that a clip can take. Those for devices run here on tensors that the engine is kept from."""

    def __init__(self, name, monkeypatch):
        self.name = name
        self.types = {"queued": NARROW, "no_float64": FLOATS[1:]}.get(name, FLOATS)
        self.orders = [2, 1, math.inf] if name == "queued" else ORDERS
        self.least_limit = 2.0**-64 if name == "queued" else 0
        self.rounding = 2e-5 if name == "no_float64" else 1e-12
        if name not in ("numpy", "engine"):
            monkeypatch.setattr(gradients, "is_viewable", lambda tensor: False)
        if name == "queued":
            monkeypatch.setattr(gradients, "can_queue", lambda *arguments: True)
        if name == "no_float64":
            monkeypatch.setattr(gradients, "_widest", lambda device: torch.float32)

    def clip(self, arrays, limit, p, foreach):
        """Clips the arrays in place. Gives the norm, and the rounding of the type that it came in."""
        if self.name == "numpy":
            return firstfault.clip_norm_([array.T for array in arrays], limit, p), 0
        parameters = []
        for array in arrays:
            grad = torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name)).t()
            parameters.append(torch.empty_like(grad))
            parameters[-1].grad = grad
        norm = firstfault.clip_grad_norm_(parameters, limit, p, foreach=foreach)
        return norm.item(), torch.finfo(norm.dtype).eps


@pytest.fixture(params=["numpy", "engine", "operations", "queued", "no_float64"])
def way(request, monkeypatch):
    return Way(request.param, monkeypatch)


def finite_array(random, name):
    """Sizes all alike, close together or from the whole range; at the bottom of that range, the top or anywhere."""
    dtype = np.dtype(name)
    bits = np.dtype(f"u{dtype.itemsize}")
    top = int(np.array(ml_dtypes.finfo(dtype).max, dtype).view(bits))
    spread = [0, top // 300 + 5, top][random.integers(3)]
    low = [0, top - spread, (top - spread) // 2, int(random.integers(top - spread + 1))][random.integers(4)]
    shape = random.integers(1, 14, 2)
    sizes = random.integers(low, low + spread + 1, shape, np.uint64)
    signs = random.integers(0, 2, shape, np.uint64) << np.uint64(8 * dtype.itemsize - 1)
    return (sizes | signs).astype(bits).view(dtype)


def finite_arrays(random, types):
    return [finite_array(random, name) for name in random.choice(types, random.integers(1, 4))]


def widened(array):
    return array.astype(np.float64).astype(np.longdouble)


def reference_norm(arrays, p):
    sizes = np.abs(np.concatenate([widened(array).ravel() for array in arrays]))
    pivot = sizes.min() if p < 0 else sizes.max()
    if pivot == 0 or math.isinf(p):
        return pivot
    return pivot * ((sizes / pivot) ** np.longdouble(p)).sum() ** (1 / np.longdouble(p))


def test_the_norm_and_every_value_are_within_rounding(way):
    clipped = 0
    for seed in range(400):
        random = np.random.default_rng(seed)
        arrays = finite_arrays(random, way.types)
        before = [array.copy() for array in arrays]
        p = way.orders[seed % len(way.orders)]
        true_norm = reference_norm(arrays, p)
        nearest = float(min(true_norm, sys.float_info.max))
        limit = max(random.choice([1.1, nearest / 3, 1e-15, 1e-40, 1e-300, nearest * 2]), way.least_limit)

        norm, norm_rounding = way.clip(arrays, limit, p, foreach=[None, False][seed % 2])

        assert norm == pytest.approx(nearest, rel=way.rounding + norm_rounding, abs=5e-324), seed
        if true_norm <= limit:
            assert [array.tobytes() for array in arrays] == [array.tobytes() for array in before], seed
            continue
        clipped += 1
        for array, old in zip(arrays, before, strict=True):
            limits = ml_dtypes.finfo(array.dtype)
            wanted = widened(old) * (np.longdouble(limit) / true_norm)
            allowed = (float(limits.eps) + way.rounding) * np.abs(wanted) + float(limits.smallest_subnormal)
            assert (np.abs(widened(array) - wanted) <= allowed).all(), seed
            assert (np.signbit(widened(array)) == np.signbit(widened(old))).all(), seed
    assert clipped > 150


def test_one_bad_value_changes_nothing_and_shows_in_the_norm(way):
    for seed in range(120):
        random = np.random.default_rng(seed)
        arrays = finite_arrays(random, way.types)
        victim = arrays[random.integers(len(arrays))]
        victim.flat[random.integers(victim.size)] = random.choice([np.nan, np.inf, -np.inf])
        before = [widened(array) for array in arrays]

        norm, _ = way.clip(arrays, 1e-3, way.orders[seed % len(way.orders)], foreach=[None, False][seed % 2])

        assert math.isnan(norm) if np.isnan(widened(victim)).any() else norm == math.inf, seed
        for array, old in zip(arrays, before, strict=True):
            np.testing.assert_array_equal(widened(array), old, err_msg=str(seed))
