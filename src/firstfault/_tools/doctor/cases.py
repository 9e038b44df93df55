"""Makes the operands of each check, and decides how far from the reference a sound kernel may be."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from firstfault._tools.doctor import references
from firstfault._tools.doctor.references import Array
from firstfault._tools.doctor.results import Check

# The shape of the result, then of each operand. Multiples of 8 reach a GPU's tensor cores; odd sizes reach the code
# for what is left over after the last full vector.
SHAPES: dict[str, tuple[tuple[int, ...], dict[str, tuple[int, ...]]]] = {
    "convolution": ((2, 12, 11, 16), {"input": (2, 12, 11, 8), "weight": (3, 3, 8, 16)}),
    "max_pool": ((2, 6, 6, 19), {"input": (2, 12, 12, 19)}),
    "avg_pool": ((2, 6, 6, 19), {"input": (2, 12, 12, 19)}),
    "matmul": ((136, 88), {"left operand": (136, 104), "right operand": (104, 88)}),
    "batch_norm": ((4, 3, 3, 24), {"input": (4, 3, 3, 24), "scale": (24,), "shift": (24,)}),
    "layer_norm": ((24, 43), {"input": (24, 43), "scale": (43,), "shift": (43,)}),
    "softmax": ((24, 43), {"input": (24, 43)}),
    "lstm": ((8, 3, 16), {"input": (8, 3, 24), "weight": (24, 64), "recurrent weight": (16, 64), "bias": (64,)}),
    "adam": ((37, 29), {"weights": (37, 29), "first moment": (37, 29), "second moment": (37, 29)}),
}
SIGNIFICANT_BITS = {"float32": 24, "float64": 53, "float16": 11, "bfloat16": 8}
# They leave room for sums that are kept in the precision itself.
TOLERANCES = {"float32": 1e-4, "float64": 1e-9, "tfloat32": 1e-2, "float16": 2e-2, "bfloat16": 1e-1}
_WINOGRAD_MARGIN = 3  # on an accelerator, that algorithm may also round its transformed operands


@dataclass(frozen=True)
class Case:
    """Holds the operands and the tolerance of one operation in one precision."""

    op: str
    precision: str
    gradient: Array  # of the result; for the optimizer, of the weights
    operands: list[Array]
    tolerance: float

    def expected(self) -> list[Array]:
        """Return the reference's result and gradients."""
        values: list[Array] = getattr(references, self.op)(self.gradient, *self.operands)
        return values


def rounded(values: Array, bits: int) -> Array:
    """Round the values to this many significant bits."""
    fraction, exponent = np.frexp(values)
    result: Array = np.ldexp(np.round(fraction * 2.0**bits), exponent - bits)
    return result


def case_of(op: str, precision: str, products: str = "float32") -> Case:
    """Make a check's operands. `products` is the precision to which the device may round float32 factors."""
    random = np.random.RandomState(0)  # whose stream is the same in every version of NumPy
    result, shapes = SHAPES[op]
    gradient, *operands = (random.uniform(-1, 1, shape) for shape in (result, *shapes.values()))
    if op == "max_pool":  # which of two equal values gets the gradient is not defined
        count, height, width, channels = operands[0].shape
        ranks = operands[0].reshape(count, height * width, channels).argsort(axis=1)
        operands[0] = (ranks.reshape(operands[0].shape) - 100) / 64
    elif op == "softmax":
        operands[0] *= 3
    elif op == "lstm":
        operands[1:] = [operand / 2 for operand in operands[1:]]
    elif op == "adam":
        operands[2] = operands[2] / 4 + 0.5

    bits, tolerance = SIGNIFICANT_BITS[precision], TOLERANCES[precision]
    if precision == "float32" and products != "float32":
        if op == "matmul":  # factors that are short already lose nothing, so the check stays strict
            bits = SIGNIFICANT_BITS["bfloat16"]
        elif op in ("convolution", "lstm"):
            tolerance = TOLERANCES[products]
    if op == "convolution" and products != "float32" and precision != "float64":
        tolerance *= _WINOGRAD_MARGIN
    return Case(op, precision, rounded(gradient, bits), [rounded(operand, bits) for operand in operands], tolerance)


def compare(case: Case, found: Sequence[Array]) -> Check:
    """Compare with the reference, and name the first wrong part: a wrong result often makes its gradients wrong too."""
    names = list(SHAPES[case.op][1])
    parts = ["the result", *(f"the gradient of the {name}" for name in names)]
    if case.op == "adam":
        parts = [f"the update of the {name}" for name in names]
    outcome, largest = functools.partial(Check, case.op, case.precision, tolerance=case.tolerance), 0.0
    for part, values, right in zip(parts, found, case.expected(), strict=True):
        if values.shape != right.shape:
            return outcome("wrong", f"{part} has the shape {list(values.shape)}, not {list(right.shape)}")
        errors = np.nan_to_num(np.abs(values - right), nan=np.inf, posinf=np.inf) / np.abs(right).max()
        worst = np.unravel_index(errors.argmax(), errors.shape)
        error = float(errors[worst])
        if error > case.tolerance:
            digits = 11 if case.precision == "float64" else 6
            detail = (
                f"{part} is wrong in {np.count_nonzero(errors > case.tolerance):,} of {errors.size:,} values, "
                f"at worst {values[worst]:.{digits}g} in place of {right[worst]:.{digits}g}"
            )
            return outcome("wrong", detail, error if math.isfinite(error) else None)
        largest = max(largest, error)
    return outcome("ok", error=largest)
