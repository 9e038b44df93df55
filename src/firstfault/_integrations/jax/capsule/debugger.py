"""Runs the step without `jit` as far as the faulty operation, where the user's variables hold real values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from firstfault._base import debug
from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule import debugger
from firstfault._diagnosis.search.origin import Origin
from firstfault._integrations.jax.compat import core
from firstfault._runtime.patch import Function, patch


def at_operation(step: Callable[[], object], origin: Origin | None, finding: Finding) -> None:
    """Stop in pdb at the origin."""

    def run_watching(on_operation: debugger.OnOperation) -> None:
        def wrap(evaluate: Function) -> Function:
            def wrapper(trace: Any, primitive: Any, args: Any, params: Any, /) -> Any:
                if not (scopes := on_operation(primitive.name, args)):
                    return evaluate(trace, primitive, args, params)
                for scope in scopes:
                    scope.locals = {name: _concrete(value) for name, value in scope.locals.items()}
                raise debugger.Stopped

            return wrapper

        undo = patch(core.EvalTrace, "process_primitive", wrap)
        try:
            with jax.disable_jit():
                step()
        finally:
            undo()

    debugger.at_origin(finding, origin, run_watching)


def _concrete(value: Any) -> Any:
    """Replace tracers with what they hold: their value under `grad`, and the whole batch's under `vmap`."""

    def inside(leaf: Any) -> Any:
        while isinstance(leaf, core.Tracer):
            if (inner := getattr(leaf, "primal", getattr(leaf, "val", None))) is None:
                break
            leaf = inner
        return leaf

    with debug.tolerate():
        if any(isinstance(leaf, core.Tracer) for leaf in jax.tree_util.tree_leaves(value)):
            return jax.tree_util.tree_map(inside, value)
    return value
