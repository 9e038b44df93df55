"""Runs a jaxpr equation by equation, going into its calls, branches and loops."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from firstfault._base import isolation
from firstfault._diagnosis.search.recording import CannotReplay, Cell, Input, Rounds
from firstfault._integrations.jax import arrays
from firstfault._integrations.jax.compat import CALLS, bind, core, opened, scan_counts
from firstfault._integrations.jax.diagnose.recorder import JAX, JaxRecorder
from firstfault._integrations.jax.diagnose.sites import JaxSite
from firstfault._native import Source

# Later rounds of a loop run compiled, and are taken apart only if they give a bad value.
_ROUNDS_TAKEN_APART = 8
_EXACT = ("bitcast_convert_type", "nextafter")  # they read or make the bits of a float, as a random draw does


class Interpreter:
    """Runs one replay. `compiled` keeps loop bodies between replays, and `wide` runs every equation in float64."""

    def __init__(self, recorder: JaxRecorder, compiled: dict[Any, Any], losses: Collection[Any], wide: bool) -> None:
        self._recorder, self._compiled, self._losses, self._wide = recorder, compiled, losses, wide
        self._constants: dict[Any, Cell] = {}

    def run(self, closed: Any, given: Sequence[Cell], site: JaxSite, rounds: Rounds = ()) -> list[Cell]:
        """Run a jaxpr on these cells, and return those of its results."""
        jaxpr, recorder = opened(closed), self._recorder
        cells = dict(zip(jaxpr.invars, given, strict=True))
        for variable, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            if not isinstance(variable.aval, core.ShapedArray):
                raise CannotReplay("it uses a mutable array")
            if variable not in self._constants:
                self._constants[variable] = recorder.add_input(Input(variable, Source.tensor, constant))
            cells[variable] = self._constants[variable]

        def read(atoms: Any) -> list[Cell]:
            return [_literal(atom) if isinstance(atom, core.Literal) else cells[atom] for atom in atoms]

        for equation, finished in zip(jaxpr.eqns, _last_uses(jaxpr), strict=True):
            recorder.check_time()
            results = self._equation(site.inner(equation), read(equation.invars), rounds)
            for variable, cell in zip(equation.outvars, results, strict=True):
                cells[variable] = cell
                if variable in self._losses:
                    recorder.notice_loss(cell)
            for variable in finished:
                del cells[variable]
        return read(jaxpr.outvars)

    def _equation(self, site: JaxSite, inputs: list[Cell], rounds: Rounds) -> list[Cell]:
        equation, params = site.equation, site.equation.params
        if site.kind in CALLS:
            outer, self._recorder.enclosing = self._recorder.enclosing, inputs
            results = self.run(params.get("jaxpr", params.get("call_jaxpr")), inputs, site, rounds)
            self._recorder.enclosing = outer
            return results
        if site.kind == "cond":
            chosen = min(max(int(inputs[0].array), 0), len(params["branches"]) - 1)
            return self.run(params["branches"][chosen], inputs[1:], site, rounds)
        if site.kind == "scan":
            return self._scan(site, inputs, rounds)
        if site.kind == "while":
            return self._while(site, inputs, rounds)
        # A print or a callback has already happened once. Naming the axis of a mesh counts as an effect too.
        if any(not isinstance(effect, core.NamedAxisEffect) for effect in equation.effects):
            if equation.outvars:
                raise CannotReplay(f"its {site.kind} has side effects")
            return []

        def apply(*operands: Any) -> Any:
            with equation.ctx.manager:
                return in_float64(equation, operands) if self._wide else bind(equation.primitive, operands, params)

        if site.kind == "pure_callback":  # nothing checks that it is pure
            try:
                made = isolation.guarded(lambda: jax.block_until_ready(apply(*(cell.array for cell in inputs))))
            except isolation.NotRepeatable as error:
                raise CannotReplay(str(error)) from None
            return self._recorder.record(site, rounds, inputs, made)
        # Outside jit, shard_map compiles its parts anew each time.
        run = self._compiled.setdefault(site, jax.jit(apply)) if site.kind == "shard_map" else apply
        return self._recorder.record(site, rounds, inputs, run(*(cell.array for cell in inputs)))

    def _scan(self, site: JaxSite, inputs: list[Cell], rounds: Rounds) -> list[Cell]:
        params, recorder = site.equation.params, self._recorder
        first, count = scan_counts(params)
        fixed, carry, scanned = inputs[:first], inputs[first : first + count], inputs[first + count :]
        tables = [(xs, xs.array if arrays.is_opaque(xs.array.dtype) else np.asarray(xs.array)) for xs in scanned]
        order = range(params["length"])[:: -1 if params["reverse"] else 1]
        rows: dict[int, list[Cell]] = {}
        loop = _Loop(params["jaxpr"])
        for index in order:
            here = (*rounds, index)
            slices = [recorder.synthetic(site, here, [cell], [table[index]])[0] for cell, table in tables]
            results = self._round(loop, [*fixed, *carry, *slices], site, here)
            carry, rows[index] = results[:count], results[count:]
        for position, variable in enumerate(site.equation.outvars[count:]):
            column = [rows[index][position] for index in sorted(rows)]
            carry += recorder.synthetic(site, rounds, column, [_stacked(column, variable.aval)])
        return carry

    def _while(self, site: JaxSite, inputs: list[Cell], rounds: Rounds) -> list[Cell]:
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
                    self._recorder.synthetic(site, here, [new, old], [_chosen(goes_on, new.array, old.array)])[0]
                    for new, old in zip(results, carry, strict=True)
                ]
            carry = results

    def _round(self, loop: _Loop, given: list[Cell], site: JaxSite, rounds: Rounds) -> list[Cell]:
        loop.rounds += 1
        if loop.rounds > _ROUNDS_TAKEN_APART and not loop.calls_out and not self._wide:
            self._recorder.check_time()
            if (body := self._compiled.get(loop.body)) is None:
                body = self._compiled[loop.body] = jax.jit(core.jaxpr_as_fun(loop.body))
            made = body(*(cell.array for cell in given))
            # Rounds that only pass a bad value on need not be seen from inside.
            passes_on = loop.spoiled >= _ROUNDS_TAKEN_APART and any(map(self._recorder.is_suspect, given))
            if passes_on or not any(JAX.stats_of(array).bad for array in made):
                return self._recorder.synthetic(site, rounds, given, made)
        results = self.run(loop.body, given, site, rounds)
        loop.spoiled += any(map(self._recorder.is_suspect, results))
        return results


class _Loop:
    """Counts the rounds of one loop, and those that gave a bad value."""

    def __init__(self, body: Any) -> None:
        self.body, self.rounds, self.spoiled = body, 0, 0
        self.calls_out = bool(body.effects) or _has_callback(opened(body))


def _last_uses(jaxpr: Any) -> list[set[Any]]:
    """Return for each equation the variables that nothing reads after it, so that their arrays can be freed."""
    needed, finished = {atom for atom in jaxpr.outvars if isinstance(atom, core.Var)}, list[set[Any]]()
    for equation in reversed(jaxpr.eqns):
        finished.append({atom for atom in equation.invars if isinstance(atom, core.Var)} - needed)
        needed |= finished[-1]
    return finished[::-1]


def _has_callback(jaxpr: Any) -> bool:
    inner = core.subjaxprs(jaxpr)
    return any(equation.primitive.name == "pure_callback" for equation in jaxpr.eqns) or any(map(_has_callback, inner))


def _literal(atom: Any) -> Cell:
    with np.errstate(all="ignore"):
        return Cell(np.asarray(atom.val, atom.aval.dtype), literal=True)


def _stacked(column: list[Cell], aval: Any) -> Any:
    if not column:
        return jnp.zeros(aval.shape, aval.dtype)
    return (jnp if arrays.is_opaque(aval.dtype) else np).stack([cell.array for cell in column])


def _chosen(flags: Any, new: Any, old: Any) -> Any:
    return jnp.where(flags.reshape(flags.shape + (1,) * (new.ndim - flags.ndim)), new, old)


@contextlib.contextmanager
def float64_on_cpu() -> Iterator[None]:
    """Let JAX compute in float64, on the CPU."""
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


def in_float64(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """Run an equation inside `float64_on_cpu`. Raises OverflowError if it needs a type that is too narrow."""
    if equation.primitive.name in _EXACT or next(core.jaxprs_in_params(equation.params), None) is not None:
        narrow = [_cast(array, atom.aval.dtype) for array, atom in zip(operands, equation.invars, strict=True)]
        if any(JAX.stats_of(new).bad > JAX.stats_of(old).bad for new, old in zip(narrow, operands, strict=True)):
            raise OverflowError
        return [_cast(array, np.float64) for array in bind(equation.primitive, narrow, equation.params)]
    params = {name: np.dtype(np.float64) if _is_real_type(value) else value for name, value in equation.params.items()}
    return bind(equation.primitive, [_cast(array, np.float64) for array in operands], params)


def _is_real_type(value: Any) -> bool:
    return isinstance(value, np.dtype) and bool(jnp.issubdtype(value, jnp.floating))


def _cast(array: Any, dtype: Any) -> Any:
    return np.asarray(array).astype(dtype, copy=False) if _is_real_type(array.dtype) else array
