"""Runs a jaxpr equation by equation, going into its calls, branches and loops."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from firstfault._base import isolation
from firstfault._integrations.jax.arrays import is_opaque
from firstfault._integrations.jax.compat import core
from firstfault._integrations.jax.diagnose.precision import bound, in_float64
from firstfault._integrations.jax.diagnose.recorder import Cell, Recorder
from firstfault._integrations.jax.diagnose.sites import Site
from firstfault._integrations.jax.flow import opened

_CALLS = ("jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
# Later rounds of a loop run compiled, and are taken apart only if they give a bad value.
_ROUNDS_TAKEN_APART = 8


class CannotReplay(Exception):
    pass


class Interpreter:
    """`compiled` keeps the bodies of loops from one replay to the next. `wide` runs every equation in float64."""

    def __init__(self, recorder: Recorder, deadline: float, compiled: dict[Any, Any], *, wide: bool = False) -> None:
        self._recorder, self._deadline, self._compiled, self._wide = recorder, deadline, compiled, wide

    def run(self, closed: Any, given: Sequence[Cell], site: Site, rounds: tuple[int, ...] = ()) -> list[Cell]:
        jaxpr, recorder = opened(closed), self._recorder
        cells = dict(zip(jaxpr.invars, given, strict=True))
        for variable, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            if not isinstance(variable.aval, core.ShapedArray):
                raise CannotReplay("it uses a mutable array")
            cells[variable] = recorder.constant(variable, constant)

        def read(atoms: Any) -> list[Cell]:
            return [_literal(each) if isinstance(each, core.Literal) else cells[each] for each in atoms]

        last_used = core.last_used(jaxpr)
        for position, equation in enumerate(jaxpr.eqns):
            if time.monotonic() > self._deadline:
                raise CannotReplay("it takes too long, one operation at a time")
            results = self._equation(site.inner(equation, position), read(equation.invars), rounds)
            cells.update(zip(equation.outvars, results, strict=True))
            recorder.notice_losses(equation.outvars, results)
            core.clean_up_dead_vars(equation, cells, last_used)
        return read(jaxpr.outvars)

    def _equation(self, site: Site, inputs: list[Cell], rounds: tuple[int, ...]) -> list[Cell]:
        equation, params = site.equation, site.equation.params
        if site.primitive in _CALLS:
            with self._recorder.inside(inputs):
                return self.run(params.get("jaxpr", params.get("call_jaxpr")), inputs, site, rounds)
        if site.primitive == "cond":
            chosen = min(max(int(inputs[0].array), 0), len(params["branches"]) - 1)
            return self.run(params["branches"][chosen], inputs[1:], site, rounds)
        if site.primitive == "scan":
            return self._scan(site, inputs, rounds)
        if site.primitive == "while":
            return self._while(site, inputs, rounds)
        if _has_effects(equation):  # a print or a callback has already happened once
            if equation.outvars:
                raise CannotReplay(f"its {site.primitive} has side effects")
            return []

        def apply(*operands: Any) -> Any:
            with equation.ctx.manager:
                return in_float64(equation, operands) if self._wide else bound(equation, operands, params)

        if site.primitive == "pure_callback":  # nothing checks that it is pure
            try:
                made = isolation.guarded(lambda: jax.block_until_ready(apply(*(each.array for each in inputs))))
            except isolation.NotRepeatable as error:
                raise CannotReplay(str(error)) from None
            return self._recorder.record(site, rounds, inputs, made)
        # Outside jit, shard_map compiles its parts anew each time.
        run = self._compiled.setdefault(site, jax.jit(apply)) if site.primitive == "shard_map" else apply
        return self._recorder.record(site, rounds, inputs, run(*(each.array for each in inputs)))

    def _scan(self, site: Site, inputs: list[Cell], rounds: tuple[int, ...]) -> list[Cell]:
        params, recorder = site.equation.params, self._recorder
        first, count = params["num_consts"], params["num_carry"]
        fixed, carry, tables = inputs[:first], inputs[first : first + count], inputs[first + count :]
        sources = [each.array if is_opaque(each.array.dtype) else np.asarray(each.array) for each in tables]
        order = range(params["length"])[:: -1 if params["reverse"] else 1]
        rows: dict[int, list[Cell]] = {}
        loop = _Loop(params["jaxpr"])
        for index in order:
            here = (*rounds, index)
            slices = [
                recorder.moved(site, here, [cell], each[index]) for cell, each in zip(tables, sources, strict=True)
            ]
            results = self._round(loop, [*fixed, *carry, *slices], site, here)
            carry, rows[index] = results[:count], results[count:]
        for position, variable in enumerate(site.equation.outvars[count:]):
            column = [rows[index][position] for index in sorted(rows)]
            carry.append(recorder.moved(site, rounds, column, _stacked(column, variable.aval)))
        return carry

    def _while(self, site: Site, inputs: list[Cell], rounds: tuple[int, ...]) -> list[Cell]:
        params = site.equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry, loop = inputs[second:], _Loop(params["body_jaxpr"])
        while True:
            goes_on = np.asarray(self.run(params["cond_jaxpr"], [*inputs[:first], *carry], site, rounds)[0].array)
            if not goes_on.any():
                return carry
            here = (*rounds, loop.rounds)
            results = self._round(loop, [*inputs[first:second], *carry], site, here)
            if not goes_on.all():  # under vmap, the members that have finished keep their values
                results = [
                    self._recorder.moved(site, here, [new, old], _chosen(goes_on, new.array, old.array))
                    for new, old in zip(results, carry, strict=True)
                ]
            carry = results

    def _round(self, loop: _Loop, given: list[Cell], site: Site, rounds: tuple[int, ...]) -> list[Cell]:
        loop.rounds += 1
        if loop.rounds > _ROUNDS_TAKEN_APART and not loop.calls_out and not self._wide:
            if time.monotonic() > self._deadline:
                raise CannotReplay("its loop takes too long, one round at a time")
            if (body := self._compiled.get(loop.body)) is None:
                body = self._compiled[loop.body] = jax.jit(core.jaxpr_as_fun(loop.body))
            made = body(*(each.array for each in given))
            # Rounds that only pass a bad value on need not be seen from inside.
            passes_on = loop.spoiled >= _ROUNDS_TAKEN_APART and any(map(self._recorder.is_suspect, given))
            if (results := self._recorder.whole(site, rounds, given, made, bad_too=passes_on)) is not None:
                return results
        results = self.run(loop.body, given, site, rounds)
        loop.spoiled += any(map(self._recorder.is_suspect, results))
        return results


class _Loop:
    def __init__(self, body: Any) -> None:
        self.body, self.rounds, self.spoiled = body, 0, 0
        self.calls_out = bool(body.effects) or _has_callback(opened(body))


def _has_callback(jaxpr: Any) -> bool:
    inner = core.subjaxprs(jaxpr)
    return any(equation.primitive.name == "pure_callback" for equation in jaxpr.eqns) or any(map(_has_callback, inner))


def _literal(atom: Any) -> Cell:
    with np.errstate(all="ignore"):
        return Cell(np.asarray(atom.val, atom.aval.dtype), literal=True)


def _has_effects(equation: Any) -> bool:
    """Naming the axis of a mesh counts as an effect too."""
    return any(not isinstance(each, core.NamedAxisEffect) for each in equation.effects)


def _stacked(column: list[Cell], aval: Any) -> Any:
    if not column:
        return jnp.zeros(aval.shape, aval.dtype)
    return (jnp if is_opaque(aval.dtype) else np).stack([each.array for each in column])


def _chosen(flags: Any, new: Any, old: Any) -> Any:
    return jnp.where(flags.reshape(flags.shape + (1,) * (new.ndim - flags.ndim)), new, old)
