"""Runs the step without `jit` as far as the faulty operation, where the user's variables hold real values."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import core

from firstfault import source
from firstfault.adapters.jax import arrays
from firstfault.adapters.jax.diagnose.account import Account
from firstfault.adapters.jax.diagnose.recorder import Op
from firstfault.capsule import debugger
from firstfault.capsule.debugger import Scope
from firstfault.findings import Finding


def at_operation(step: Callable[[], object], accounts: Sequence[Account], finding: Finding) -> None:
    values: dict[str, Any] = {}
    scopes: list[Scope] = []
    for account in accounts:
        if account.arrival is not None:
            values = {"operands": {"value": account.arrival.array}}
        elif (op := account.forward or account.op) is not None:
            values, scopes = _values_of(op), _scopes_at(step, op, finding)
            if account.backward and account.op is not None:
                values["backward_operands"] = _values_of(account.op).get("operands", {})
    debugger.interact(finding, values, scopes=scopes)


def _values_of(op: Op) -> dict[str, Any]:
    if op.inputs is None:
        return {}
    made = [each.array for each in op.outputs]
    operands = {name: each.array for name, each in zip("xyzw", op.inputs, strict=False)}
    return {"operands": operands, "produced": made[0] if len(made) == 1 else made}


def _scopes_at(step: Callable[[], object], op: Op, finding: Finding) -> list[Scope]:
    """A line may run many times. The right run is the one with this operation's operands."""
    found: list[Scope] = []
    evaluate, location = core.EvalTrace.process_primitive, finding.location

    def heard(trace: Any, primitive: Any, args: Any, params: Any, /) -> Any:
        if location is not None and primitive.name == op.site.primitive and _are_operands(args, op):
            frames = debugger.frames_within(sys._getframe(), _scopes_at.__code__)
            if any((each.f_code.co_filename, each.f_lineno) == (location.file, location.line) for each in frames):
                for frame in frames:
                    variables = {name: _concrete(each) for name, each in frame.f_locals.items()}
                    found.append(Scope(source.frame_at(frame.f_code, frame.f_lasti), frame.f_globals, variables))
                raise debugger.Stopped
        return evaluate(trace, primitive, args, params)

    hooked = mock.patch.object(core.EvalTrace, "process_primitive", heard)
    with contextlib.suppress(debugger.Stopped, Exception), hooked, jax.disable_jit():
        step()
    return found


def _are_operands(args: Sequence[Any], op: Op) -> bool:
    def is_close(one: Any, other: Any) -> bool:
        if not arrays.is_float(other.dtype):
            return True
        one, other = np.asarray(one, np.complex128), np.asarray(other, np.complex128)
        return one.shape == other.shape and np.allclose(one, other, rtol=1e-3, atol=1e-6, equal_nan=True)

    recorded = [each.array for each in op.inputs or ()]
    return len(args) == len(recorded) and all(map(is_close, args, recorded))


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
