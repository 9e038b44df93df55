"""The references are right, the shortcuts of sound GPUs pass, and small errors do not."""

import numpy as np
import pytest

from firstfault._tools.doctor import cases, references
from firstfault._tools.doctor.cases import SHAPES, SIGNIFICANT_BITS, case_of, compare, rounded

TF32_BITS = 11


@pytest.mark.parametrize("op", sorted(set(SHAPES) - {"adam"}))
def test_the_gradients_of_the_references_match_finite_differences(op):
    case, step = case_of(op, "float64"), 1e-6
    for position, gradient in enumerate(case.expected()[1:]):
        direction = np.random.RandomState(position).normal(size=gradient.shape)
        moved = [[*case.operands], [*case.operands]]
        moved[0][position] = case.operands[position] + step * direction
        moved[1][position] = case.operands[position] - step * direction
        above, below = (getattr(references, op)(case.gradient, *values)[0] for values in moved)
        slope = ((above - below) * case.gradient).sum() / (2 * step)
        assert slope == pytest.approx((gradient * direction).sum(), rel=1e-6)


def truncated(values, bits):
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.trunc(fraction * 2.0**bits), exponent - bits)


def with_product(case, product, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(references, "product", product)
        return [rounded(values, SIGNIFICANT_BITS[case.precision]) for values in case.expected()]


@pytest.mark.parametrize("op", ["matmul", "convolution", "lstm"])
@pytest.mark.parametrize(("products", "bits"), [("tfloat32", TF32_BITS), ("bfloat16", 8)])
@pytest.mark.parametrize("shorten", [rounded, truncated])
def test_short_factors_pass_only_where_the_device_may_use_them(op, products, bits, shorten, monkeypatch):
    for allowed, outcome in ((products, "ok"), ("float32", "wrong")):
        case = case_of(op, "float32", allowed)
        found = with_product(case, lambda a, b: shorten(a, bits) @ shorten(b, bits), monkeypatch)
        assert compare(case, found).outcome == outcome


@pytest.mark.parametrize("op", ["matmul", "convolution", "lstm"])
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_sums_that_are_kept_in_the_narrow_type_pass(op, precision, monkeypatch):
    def product(a, b):
        total = np.zeros((len(a), b.shape[1]))
        for column, row in zip(a.T, b, strict=True):
            total = rounded(total + rounded(np.outer(column, row), bits), bits)
        return total

    bits, case = SIGNIFICANT_BITS[precision], case_of(op, precision)
    check = compare(case, with_product(case, product, monkeypatch))
    assert check.outcome == "ok" and 2.0**-bits < check.error < check.tolerance / 2


def winograd(x, w, bits):
    """F(4x4, 3x3), the least accurate of the usual algorithms, with its transformed values rounded."""
    points = np.array([0.0, 1, -1, 2, -2])

    def evaluation(terms):
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    to_output, of_filter, of_tile = evaluation(4).T, evaluation(3), np.linalg.inv(evaluation(6)).T
    padded = np.pad(x, [(0, 0), (1, 1), (1, 2), (0, 0)])
    filters = rounded(np.einsum("ia,jb,abcd->ijcd", of_filter, of_filter, w), bits)
    y = np.zeros((len(x), 12, 12, w.shape[-1]))
    for row, column in 4 * np.array(list(np.ndindex(3, 3))):
        tile = rounded(np.einsum("ia,jb,nabc->nijc", of_tile, of_tile, padded[:, row:, column:][:, :6, :6]), bits)
        products = rounded(np.einsum("nijc,ijcd->nijd", tile, filters), bits)
        y[:, row : row + 4, column : column + 4] = np.einsum("ai,bj,nijd->nabd", to_output, to_output, products)
    return y[:, :, :11]


@pytest.mark.parametrize(
    ("precision", "products", "bits"),
    [
        ("float32", "float32", 24),
        ("float32", "tfloat32", TF32_BITS),
        ("float16", "tfloat32", 11),
        ("bfloat16", "tfloat32", 8),
    ],
)
def test_a_winograd_convolution_passes(precision, products, bits):
    case = case_of("convolution", precision, products)
    check = compare(case, [winograd(*case.operands, bits), *case.expected()[1:]])
    assert check.outcome == "ok" and check.error < check.tolerance / 2, check


@pytest.mark.parametrize("op", SHAPES)
@pytest.mark.parametrize(
    ("precision", "share"), [("float64", 1e-8), ("float32", 2e-4), ("float16", 0.03), ("bfloat16", 0.15)]
)
def test_one_value_that_is_slightly_off_is_caught_in_every_part(op, precision, share):
    case = case_of(op, precision)
    for position in range(len(case.expected())):
        found = case.expected()
        found[position].flat[-1] += share * np.abs(found[position]).max()
        check = compare(case, found)
        assert check.outcome == "wrong" and "wrong in 1 of" in check.detail


def test_the_matrix_product_stays_strict_on_a_device_with_tf32():
    case = case_of("matmul", "float32", "tfloat32")
    assert compare(case, [values * 1.0005 for values in case.expected()]).outcome == "wrong"


def test_a_wrong_shape_is_not_broadcast():
    case = case_of("softmax", "float32")
    assert "has the shape [43]" in cases.compare(case, [values[0] for values in case.expected()]).detail
