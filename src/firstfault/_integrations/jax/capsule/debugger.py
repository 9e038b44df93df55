"""Runs the step without `jit` as far as the faulty operation, where the user's variables hold real values."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import core

from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule import debugger
from firstfault._diagnosis.capsule.debugger import Scope
from firstfault._diagnosis.search.origin import Origin
from firstfault._diagnosis.search.recording import Cell, Op


def at_operation(step: Callable[[], object], origins: Sequence[Origin], finding: Finding) -> None:
    values: dict[str, Any] = {}
    scopes: list[Scope] = []
    for origin in origins:
        if origin.bad_input is not None:
            values = {"operands": {"value": origin.bad_input.array}}
        elif (op := origin.forward or origin.op) is not None:
            values, scopes = _values_of(op), _scopes_at(step, op, finding)
            if origin.backward and origin.op is not None:
                values["backward_operands"] = _values_of(origin.op).get("operands", {})
    debugger.interact(finding, values, scopes=scopes)


def _values_of(op: Op) -> dict[str, Any]:
    return {} if op.inputs is None else debugger.values_of(_arrays(op.inputs), _arrays(op.outputs))


def _arrays(cells: Sequence[Cell] | None) -> list[Any]:
    return [each.array for each in cells or ()]


def _scopes_at(step: Callable[[], object], op: Op, finding: Finding) -> list[Scope]:
    found: list[Scope] = []
    evaluate: Any = core.EvalTrace.process_primitive

    def heard(trace: Any, primitive: Any, args: Any, params: Any, /) -> Any:
        if primitive.name == op.site.kind and debugger.are_alike(args, _arrays(op.inputs)):
            found.extend(debugger.scopes_at(finding, sys._getframe(), _scopes_at.__code__))
            for scope in found:
                scope.locals = {name: _concrete(each) for name, each in scope.locals.items()}
            if found:
                raise debugger.Stopped
        return evaluate(trace, primitive, args, params)

    core.EvalTrace.process_primitive = heard  # type: ignore[method-assign]
    try:
        with contextlib.suppress(debugger.Stopped, Exception), jax.disable_jit():
            step()
    finally:
        core.EvalTrace.process_primitive = evaluate  # type: ignore[method-assign]
    return found


def _concrete(value: Any) -> Any:
    """Under `grad` a tracer holds its value, and under `vmap` those of the whole batch."""

    def inside(leaf: Any) -> Any:
        while isinstance(leaf, core.Tracer):
            if (inner := getattr(leaf, "primal", getattr(leaf, "val", None))) is None:
                break
            leaf = inner
        return leaf

    with contextlib.suppress(Exception):
        if any(isinstance(each, core.Tracer) for each in jax.tree_util.tree_leaves(value)):
            return jax.tree_util.tree_map(inside, value)
    return value
