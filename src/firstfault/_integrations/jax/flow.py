"""Reads what a jaxpr's results are made from off its equations, once, before anything has gone wrong."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from firstfault._base import source
from firstfault._integrations.jax.compat import core, opened, scan_counts

_UNCHANGED = {"convert_element_type", "copy", "sharding_constraint", "reshard", "device_put", "stop_gradient"}
_SUMS = {"add", "sub", "neg", "reduce_sum", "reshape", "squeeze", *_UNCHANGED}
# A table is a weight if its rows are differentiated, and it outlasts a sparse update.
_KEEP_FIRST = {"sub", "gather", "scatter-add", "scatter-sub"}
_COMPARISONS = {"lt", "le", "gt", "ge"}


class Mark(enum.IntFlag):
    """Says what kinds of value a variable depends on."""

    FORWARD = 1  # it depends on a function that is differentiated
    GRADIENT = 2
    NORM = 4  # it depends on the root of one number that was made from gradients
    LOSS = 8
    SUMMED = 16  # it depends on a sum over a gradient


class Flow(NamedTuple):
    """Says what a variable is made from. The first three fields are sets of the step's arguments, as bits."""

    reached: int = 0
    direct: int = 0  # by a way that passes through no differentiated function
    kept: int = 0  # as in `p - lr * g`, which keeps `p`
    marks: int = 0

    def __or__(self, other: Flow) -> Flow:
        return Flow(self[0] | other[0], self[1] | other[1], self[2] | other[2], self[3] | other[3])


def differentiation(equation: Any) -> tuple[bool, bool]:
    """Return whether JAX made this equation while differentiating, and whether for the backward pass."""
    inside = backward = False
    for part in equation.source_info.name_stack.stack:
        if type(part).__name__ == "Transform":
            inside, backward = inside or part.name in ("jvp", "transpose"), backward or part.name == "transpose"
    return inside, backward


def inner_jaxpr(equation: Any) -> Any:
    """Return the jaxpr that this equation calls on its operands, if there is one."""
    inner = opened(equation.params.get("jaxpr", equation.params.get("call_jaxpr")))
    fits = isinstance(inner, core.Jaxpr) and len(inner.invars) == len(equation.invars)
    return inner if fits and len(inner.outvars) == len(equation.outvars) else None


def is_pure(jaxpr: Any) -> bool:
    """Return whether running it again would have no effect, and call no code of the program's."""
    return not jaxpr.effects and all(
        "callback" not in equation.primitive.name
        and equation.primitive.name != "ffi_call"
        and all(map(is_pure, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


class Flows:
    """Holds each result's `Flow`. The arguments `gradients` come from another function, and are for `weights`."""

    def __init__(self, jaxpr: Any, gradients: Collection[int] = (), weights: Collection[int] = ()) -> None:
        self.has_backward = False
        self.guarded = False  # the step looks at its own loss or gradients, and may drop the update
        self.norms = 0  # how often it takes the root of one number that was made from gradients
        self.differentiated = sum(1 << at for at in weights)  # what a differentiated function takes as it is
        self.losses: set[Any] = set()  # the variables that hold a loss, or a term of one
        bits = (1 << position for position in range(len(jaxpr.invars)))
        made = Mark.FORWARD | Mark.GRADIENT
        given = [Flow(bit, marks=made) if at in gradients else Flow(bit, bit, bit) for at, bit in enumerate(bits)]
        self.results = self._through(jaxpr, given)

    def _through(self, jaxpr: Any, given: Sequence[Flow]) -> list[Flow]:
        known, nothing = dict(zip(jaxpr.invars, given, strict=True)), Flow()

        def read(atoms: Any) -> list[Flow]:
            return [nothing if isinstance(atom, core.Literal) else known.get(atom, nothing) for atom in atoms]

        losses = _losses(jaxpr)
        for equation in jaxpr.eqns:
            known.update(zip(equation.outvars, self._equation(equation, read(equation.invars)), strict=True))
            for variable in losses.intersection(equation.outvars):
                known[variable] |= Flow(marks=Mark.LOSS)
            if differentiation(equation)[0]:
                self.losses.update(var for var in equation.outvars if known[var].marks & Mark.LOSS)
        return read(jaxpr.outvars)

    def _equation(self, equation: Any, inputs: list[Flow]) -> list[Flow]:
        name, (inside, backward) = equation.primitive.name, differentiation(equation)
        merged = functools.reduce(Flow.__or__, inputs or [Flow()])
        constant = any(isinstance(atom, core.Literal) for atom in equation.invars)
        loss = merged.marks & Mark.LOSS if name in _SUMS or (name in ("mul", "div") and constant) else 0
        if inside:
            self.has_backward |= backward
            self.differentiated |= merged.kept
            flow = Flow(merged.reached, marks=Mark.FORWARD | (Mark.GRADIENT if backward else loss))
            return [flow] * len(equation.outvars)
        if (results := self._nested(equation, inputs)) is not None:
            return results
        marks = merged.marks & ~Mark.LOSS.value | loss
        if name in ("reduce_sum", "dot_general") and marks & Mark.GRADIENT:
            marks |= Mark.SUMMED
        # Adam also takes the root of one number for a weight that is one number, but of one that it has carried over.
        may_be_norm = marks & Mark.GRADIENT and (marks & Mark.SUMMED or not merged.direct)
        if name in ("sqrt", "rsqrt") and may_be_norm and math.prod(equation.outvars[0].aval.shape) == 1:
            marks |= Mark.NORM
            self.norms += 1
        tests_nan = name == "is_finite" or (name == "ne" and equation.invars[0] is equation.invars[1])
        if (tests_nan and marks & Mark.FORWARD) or (name in _COMPARISONS and merged.marks & Mark.LOSS):
            self.guarded = True
        kept = merged.kept if name in _UNCHANGED or name in ("add", "select_n") else 0
        kept = inputs[0].kept if name in _KEEP_FIRST else kept
        return [Flow(merged.reached, merged.direct, kept, marks)] * len(equation.outvars)

    def _nested(self, equation: Any, inputs: list[Flow]) -> list[Flow] | None:
        name, params = equation.primitive.name, equation.params
        if name == "scan":
            return self._loop(params["jaxpr"], inputs, *scan_counts(params))
        if name == "while":
            given = inputs[params["cond_nconsts"] :]
            return self._loop(params["body_jaxpr"], given, params["body_nconsts"], len(equation.outvars))
        if name == "cond":
            branches = [self._through(opened(branch), inputs[1:]) for branch in params["branches"]]
            return [functools.reduce(Flow.__or__, flows) for flows in zip(*branches, strict=True)]
        return None if (inner := inner_jaxpr(equation)) is None else self._through(inner, inputs)

    def _loop(self, body: Any, inputs: list[Flow], first: int, count: int) -> list[Flow]:
        inputs = list(inputs)
        while True:
            results, carry = self._through(opened(body), inputs), inputs[first : first + count]
            # What the loop does to a value says whether it is kept, and not what it was before the first round.
            widened = [old | new._replace(kept=0) for old, new in zip(carry, results, strict=False)]
            if widened == carry:
                return results
            inputs[first : first + count] = widened


def _losses(jaxpr: Any) -> set[Any]:
    """Return the variables that hold a loss. A backward pass starts at the line that computed its loss."""
    found, scalars = set(), list[Any]()
    for equation in jaxpr.eqns:
        inside, backward = differentiation(equation)
        if inside and not backward and any(_is_number(var) for var in equation.outvars):
            scalars.append(equation)
        elif backward and scalars:
            line = _lines(equation)
            last = next((scalar for scalar in reversed(scalars) if _lines(scalar) == line), None)
            found |= set() if last is None else {next(filter(_is_number, last.outvars))}
            scalars = []
    return found


def _is_number(variable: Any) -> bool:
    return getattr(variable.aval, "shape", None) == () and "float" in str(variable.aval.dtype)


def _lines(equation: Any) -> list[tuple[object, int]]:
    traceback = equation.source_info.traceback
    frames = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return [(code, offset) for code, offset in frames if not source.is_hidden(code.co_filename)]
