"""What every adapter's diagnosis does with the engine's answers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from firstfault._base.findings import Confidence, Finding
from firstfault._base.source import Place
from firstfault._native import Explanation, isolate_origin

Key = TypeVar("Key")


def finding_of(explanation: Explanation, kind: Any, confidence: Confidence, place: Place, **fields: Any) -> Finding:
    fields |= {"location": place.location, "stack": place.stack, "context": place.context}
    return Finding(explanation.code, kind, explanation.cause, explanation.fix, confidence, **fields)


def with_functions(prefix: str) -> tuple[tuple[str, str], ...]:
    """The first replacements of a `Dialect` that has functions, such as `jnp.sqrt`, where PyTorch has methods."""
    return (
        (r"(\w+)\.clamp\(min=([^)]+)\)\.sqrt\(\)", rf"{prefix}sqrt({prefix}maximum(\1, \2))"),
        (r"(\w+)\.clamp\(min=([^)]+)\)", rf"{prefix}maximum(\1, \2)"),
        (r"clamp\(min=([^)]+)\)", rf"{prefix}maximum(x, \1)"),
        (r"x\.sign\(\) \* x\.abs\(\)", f"{prefix}sign(x) * {prefix}abs(x)"),
        (r"masked_fill or where|masked_fill", f"{prefix}where"),
        (r"torch\.empty leaves memory as it finds it, and a", "A"),
    )


class Dialect:
    """The rules give their advice in PyTorch's words. This puts it in another framework's."""

    def __init__(self, replacements: Iterable[tuple[str, str]]) -> None:
        self._replacements = tuple(replacements)

    def __call__(self, text: str) -> str:
        for pattern, replacement in self._replacements:
            text = re.sub(pattern, replacement, text)
        return text

    def finding_of(
        self, explanation: Explanation, kind: Any, confidence: Confidence, place: Place, **fields: Any
    ) -> Finding:
        finding = finding_of(explanation, kind, confidence, place, **fields)
        finding.cause, finding.fix = self(finding.cause), self(finding.fix)
        return finding

    def make_silent(self, finding: Finding, damage: Explanation, tensor: str) -> None:
        """The loss and the weights are finite, so the damage to the state comes first, and its origin second."""
        finding.notes.append(f"it began here: {finding.cause}")
        finding.code, finding.cause, finding.fix = damage.code, self(damage.cause), self(damage.fix)
        finding.kind, finding.tensor = "silent", tensor


def benign(first: Key, origin_without: Callable[[list[Key]], Key | None]) -> list[Key]:
    """The bad values that are not to blame. `origin_without` runs the step again with those that it is given finite."""
    births = [first]

    def trial(sanitized: list[int]) -> int | None:
        origin = origin_without([births[each] for each in sanitized])
        if origin is not None and origin not in births:
            births.append(origin)
        return None if origin is None else births.index(origin)

    return [births[each] for each in isolate_origin(0, trial).benign]
