"""Decides whether a bad value that no rule explains is the fault of the installation, and not of the model.

An integration describes the kernel and offers to run it again on the CPU in float64. A finite answer alone proves
nothing, since float64 has more range and more precision. So only kernels whose intermediate values have known bounds
are considered, and only on operands that keep those bounds inside the type.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from firstfault._base import debug
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._native import Stats

_UNEXPLAINED = "FF0001"
_NORMALIZATION = re.compile(r"(batch|layer|group|rms)_norm")
_ORDINARY = re.compile(
    r"convolution|conv(\dd|_)|pool|softmax|(lstm|gru)_cell"
    r"|^(mm|bmm|addmm|baddbmm|addbmm|mv|addmv|dot|dot_general|matmul|linear|add|sub|mul|sum|mean)$"
    r"|^(relu|leaky_relu|threshold|tanh|sigmoid|gelu|silu)(_backward)?$"
)
# The smallest normal value and the largest.
_RANGES = {
    "float16": (6.1e-5, 65504.0),
    "bfloat16": (1.2e-38, 3.3e38),
    "float32": (1.2e-38, 3.4e38),
    "float64": (2.3e-308, 1.7e308),
}
_LARGEST_ORDINARY = 1e6  # its cube, which GELU takes, fits float32
_WORST_CONDITION = 1e3  # of a value over its group's spread; beyond it, a variance can cancel to below 0 in float32


@dataclass(frozen=True)
class Suspect:
    """Describes the kernel that first produced a bad value."""

    kernel: str  # as the engine's rules name it
    device: str
    dtypes: Sequence[str]  # of its floating-point operands and results
    operands: Sequence[Stats]  # of the floating-point tensors
    numbers: Sequence[float] = ()  # its real-valued settings, such as eps


def reconsider(finding: Finding, suspect: Suspect, recompute: Callable[[], Sequence[Stats]]) -> Finding | None:
    """Return a finding that blames the installation, or None. `recompute` gives every result in float64, and may raise.

    For a normalization, the results or the operands must include the reciprocal of the spread.
    """
    normalizes = _NORMALIZATION.search(suspect.kernel) is not None
    if finding.code != _UNEXPLAINED or not (normalizes or _ORDINARY.search(suspect.kernel)):
        return None
    if not suspect.dtypes or not set(suspect.dtypes) <= set(_RANGES):
        return None
    dtype = min(suspect.dtypes, key=lambda name: _RANGES[name][1])
    smallest, largest = _RANGES[dtype]
    if not suspect.operands or not all(_is_ordinary(stats, largest) for stats in suspect.operands):
        return None
    if not all(number == 0 or smallest <= abs(number) <= min(largest, _LARGEST_ORDINARY) for number in suspect.numbers):
        return None
    results = []
    with debug.tolerate():  # the kernel may exist only on its device, or only in its type
        results = [stats for stats in recompute() if stats.count]
    if not results or any(stats.bad or _peak(stats) > largest / 2 for stats in results):
        return None
    given, made = max(map(_peak, suspect.operands)), max(map(_peak, results))
    if normalizes and given * made > _WORST_CONDITION:
        return None
    message = Message("doctor.broken_kernel", inner=finding.message, size=made, dtype=dtype, device=suspect.device)
    return dataclasses.replace(finding).reword(message)


def about_range(remains: bool) -> str:
    """Say what a run of the whole step in float64 has shown."""
    if remains:
        return "the fault remains in float64, so more range would not have helped"
    return "the same step is finite in float64, so more range or precision would have helped"


def _peak(stats: Stats) -> float:
    return max(abs(stats.min), abs(stats.max)) if stats.count else 0.0


def _is_ordinary(stats: Stats, largest: float) -> bool:
    """Return whether no sum of these values, nor of their products with another such operand's, can overflow."""
    reach = stats.norm * max(stats.norm, math.sqrt(stats.count))
    return not stats.bad and _peak(stats) <= _LARGEST_ORDINARY and reach <= largest / 4
