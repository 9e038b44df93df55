"""Reads off a jaxpr where a NaN or an Inf is sure to spread, so that most results need no scan after each step."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from firstfault._integrations.jax.compat import PLAIN_CALLS, core, opened, scan_counts
from firstfault._integrations.jax.flow import inner_jaxpr

_FROM_ANY = {"add", "add_any", "sub", "mul"}
_FROM_FIRST = {"div", "neg", "abs", "sqrt", "square", "copy", "sharding_constraint", "scatter-add", "scatter-sub"}
_NEVER_SATURATE = {"float16", "bfloat16", "float32", "float64"}


class Spread:
    """Says which arguments and results make each result not finite wherever they are not finite themselves."""

    def __init__(self, jaxpr: Any) -> None:
        # A set of sources is a number: a bit for each argument, one for each result, and the same again for their rows.
        self._arguments, self._width = len(jaxpr.invars), len(jaxpr.invars) + len(jaxpr.outvars)
        results = enumerate(jaxpr.outvars, self._arguments)
        self._own = {variable: 1 << at for at, variable in results if not isinstance(variable, core.Literal)}
        self._sources = self._through(jaxpr, [1 << at for at in range(self._arguments)])

    def lasts(self, argument: int, result: int) -> bool:
        """Return whether a bad value in the argument is sure to be in the result."""
        return bool(self._sources[result] >> argument & 1)

    def shows_in(self, result: int, other: int) -> bool:
        """Return whether a bad value in one result is sure to be in another, as a momentum's is in its weight."""
        return result != other and bool(self._sources[other] >> self._arguments + result & 1)

    def _through(self, jaxpr: Any, given: Sequence[int]) -> list[int]:
        known = dict(zip(jaxpr.invars, given, strict=True))

        def read(atoms: Any) -> list[int]:
            return [0 if isinstance(atom, core.Literal) else known.get(atom, 0) for atom in atoms]

        for equation in jaxpr.eqns:
            inputs = read(equation.invars)
            outputs = self._equation(equation, inputs) if any(inputs) else None
            for variable, sources in zip(equation.outvars, outputs or [0] * len(equation.outvars), strict=True):
                known[variable] = sources | self._own.get(variable, 0)
        return read(jaxpr.outvars)

    def _equation(self, equation: Any, inputs: list[int]) -> list[int] | None:
        name, params = equation.primitive.name, equation.params
        if name in _FROM_ANY:
            return [functools.reduce(operator.or_, inputs)]
        if name in _FROM_FIRST or (name == "convert_element_type" and str(params["new_dtype"]) in _NEVER_SATURATE):
            return inputs[:1]
        if name == "select_n":
            return [functools.reduce(operator.and_, inputs[1:])]
        if name == "gather":
            return [inputs[0] % (1 << self._width) << self._width]
        if name == "scatter":  # rows that are read, moved and written back
            return [inputs[0] & inputs[2] >> self._width]
        if name == "cond":
            branches = [self._through(opened(branch), inputs[1:]) for branch in params["branches"]]
            return [functools.reduce(operator.and_, sources) for sources in zip(*branches, strict=True)]
        if name == "scan":
            first, count = scan_counts(params)
            carry = inputs[first : first + count]
            given = [0] * first + carry + [0] * (len(inputs) - first - count)
            kept = map(operator.and_, carry, self._through(opened(params["jaxpr"]), given))
            return [*kept, *[0] * (len(equation.outvars) - count)]
        inner = inner_jaxpr(equation) if name in PLAIN_CALLS else None
        return None if inner is None else self._through(inner, inputs)
