"""Feeds the engine's graph with the operations of one replay, and with the values that are not finite."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from firstfault._diagnosis.search.tracing import Key, Recording
from firstfault._integrations.jax import arrays
from firstfault._integrations.jax.diagnose.sites import Frames, Site
from firstfault._native import Source, Stats

MOVES = frozenset(
    """broadcast_in_dim concatenate convert_element_type copy device_put dynamic_slice dynamic_update_slice expand_dims
    gather name optimization_barrier pad reshape reshard rev scatter sharding_constraint slice sort split squeeze stack
    stop_gradient tile top_k transpose unstack""".split()  # noqa: SIM905
)
_SELECTS = ("select_n", "gather", "scatter", "slice", "dynamic_slice")
_KEEPS_MASKS = MOVES | {"select_n", "add", "add_any", "sub", "neg", "mul", "div", "max", "min", "clamp", "abs"}
_KEEPS_MASKS |= {"reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min", "cummax", "cummin"}
_serials = itertools.count()


@dataclass
class Cell:
    array: Any
    value: int = -1  # its id in the graph, if it is bad
    literal: bool = False
    from_state: bool = False
    from_gradient: bool = False
    norm: float = 0.0
    squares: dict[int, tuple[tuple[int, ...], float]] | None = None  # the gradients whose squares went into it
    serial: int = field(default_factory=lambda: next(_serials))


@dataclass
class Op:
    site: Site
    rounds: tuple[int, ...]
    id: int = -1
    forward: Op | None = None
    synthetic: bool = False  # a loop's own slicing and stacking, or a whole round of it
    from_state: bool = False
    from_gradient: bool = False
    serials: frozenset[int] = frozenset()
    made_bad: bool = False
    inputs: list[Cell] | None = None  # only if it is kept
    outputs: list[Cell] = field(default_factory=list)
    enclosing: list[Cell] = field(default_factory=list)  # the arguments of the innermost jitted function


@dataclass
class BadInput:
    """A bad value that no operation made."""

    key: Key
    source: Source
    array: Any


class Recorder(Recording[Op, BadInput]):
    def __init__(
        self, sanitized: Collection[Key] = (), kept: Collection[object] = (), losses: Collection[Any] = ()
    ) -> None:
        super().__init__(sanitized, kept)
        self.readers: dict[int, list[Op]] = {}
        self.by_line: dict[Frames, list[Op]] = {}  # the operations of the forward pass
        self.divisor: Cell | None = None  # the first infinite norm that a gradient or a limit was divided by
        self.bad_loss: Cell | None = None  # the first
        self.bad_gradient: Cell | None = None  # the first that left a backward pass
        self._losses = losses
        self._enclosing: list[Cell] = []
        self._constants: dict[Any, Cell] = {}

    def arrive(self, key: Key, array: Any, source: Source) -> Cell:
        cell = Cell(_healed(array) if key in self._healed else array)
        cell.from_state = source in (Source.parameter, Source.buffer)
        if (stats := _stats(cell.array)).bad:
            cell.value = self.graph.add_source(stats, source)
            self.arrivals[cell.value] = BadInput(key, source, array)
        cell.norm = stats.norm
        return cell

    def constant(self, variable: Any, array: Any) -> Cell:
        if variable not in self._constants:
            self._constants[variable] = self.arrive(variable, array, Source.tensor)
        return self._constants[variable]

    @contextlib.contextmanager
    def inside(self, arguments: list[Cell]) -> Iterator[None]:
        outer, self._enclosing = self._enclosing, arguments
        yield
        self._enclosing = outer

    def notice_losses(self, variables: Sequence[Any], cells: list[Cell]) -> None:
        for variable, cell in zip(variables, cells, strict=True):
            if self.bad_loss is None and variable in self._losses and self.is_suspect(cell):
                self.bad_loss = cell

    def record(self, site: Site, rounds: tuple[int, ...], inputs: list[Cell], made: Sequence[Any]) -> list[Cell]:
        made = [_healed(each) for each in made] if site in self._healed else made
        op, found = Op(site, rounds), [_stats(each) for each in made]
        op.serials = frozenset(each.serial for each in inputs)
        if site.backward and any(each.bad for each in found):
            op.forward = self._forward_of(op)
        # `ones * -inf` makes a mask; a learnt value times an infinity is a weight that has gone wrong.
        scales = site.primitive in ("mul", "div") and any(each.from_state for each in inputs)
        writes_infinity = not scales and any(each.literal and _stats(each.array).inf for each in inputs)
        traits = {"keeps_masks": site.primitive in _KEEPS_MASKS, "selects": site.primitive in _SELECTS}
        outputs = self._add(op, inputs, made, found, writes_infinity=writes_infinity, **traits)
        op.serials |= {each.serial for each in outputs}
        if site.differentiated and not site.backward:
            self.by_line.setdefault(site.line, []).append(op)
        if (site, rounds) in self._kept:
            op.inputs, op.outputs, op.enclosing = inputs, outputs, self._enclosing
        if op.from_gradient and not site.differentiated:
            self._follow_norm(site, inputs, outputs)
            suspects = (each for each in inputs if each.from_gradient and self.is_suspect(each))
            self.bad_gradient = self.bad_gradient or next(suspects, None)
        return outputs

    def moved(self, site: Site, rounds: tuple[int, ...], parts: list[Cell], array: Any) -> Cell:
        op = Op(site, rounds, synthetic=True)
        return self._add(op, parts, [array], [_stats(array)], keeps_masks=True)[0]

    def whole(
        self, site: Site, rounds: tuple[int, ...], inputs: list[Cell], made: Sequence[Any], *, bad_too: bool
    ) -> list[Cell] | None:
        """One round of a loop as a single operation. None if it is to be taken apart."""
        found = [_stats(each) for each in made]
        if not bad_too and any(each.bad for each in found):
            return None
        return self._add(Op(site, rounds, synthetic=True), inputs, made, found, keeps_masks=True)

    def _add(self, op: Op, inputs: list[Cell], made: Sequence[Any], found: list[Stats], **traits: bool) -> list[Cell]:
        site, read = op.site, [each.value for each in inputs if each.value >= 0]
        forward = -1 if op.forward is None else op.forward.id
        op.id = self.graph.add_op(read, found, backward=site.backward, forward=forward, **traits)
        op.from_state = any(each.from_state for each in inputs)
        op.from_gradient = site.backward or (not site.differentiated and any(each.from_gradient for each in inputs))
        op.made_bad = any(each.bad for each in found)
        self.ops.append(op)
        for value in read:
            self.readers.setdefault(value, []).append(op)
        first = self.graph.first_output(op.id)
        return [
            Cell(array, first + at if stats.bad else -1, False, op.from_state, op.from_gradient, stats.norm)
            for at, (array, stats) in enumerate(zip(made, found, strict=True))
        ]

    def _forward_of(self, op: Op) -> Op | None:
        """A line may have run many times. The right run shares a value with its derivative, or a round of a loop."""
        runs = [each for each in self.by_line.get(op.site.line, ()) if each.rounds == op.rounds]
        shared = [each for each in runs if not each.serials.isdisjoint(op.serials)]
        chosen = shared or [each for each in runs if each.made_bad] or runs
        return self.primal_of(chosen[-1]) if chosen else None

    def primal_of(self, op: Op) -> Op:
        """JAX computes the parts of a derivative straight after the operation itself."""
        primal, at = op, op.id - 1
        while at >= 0 and not self.ops[at].synthetic and self.ops[at].site.line == op.site.line:
            earlier = self.ops[at]
            if earlier.rounds != op.rounds or earlier.site.backward:
                break
            primal, at = primal if earlier.site.primitive in MOVES else earlier, at - 1
        return primal

    def _follow_norm(self, site: Site, inputs: list[Cell], outputs: list[Cell]) -> None:
        if not inputs or not outputs:
            return
        first, last = inputs[0], inputs[-1]
        if site.primitive == "div" and self.divisor is None and last.squares and self.is_infinite_number(last):
            self.divisor = last
        squared = site.primitive == "square" or site.equation.params.get("y") == 2
        if (squared or (site.primitive in ("mul", "dot_general") and first.norm == last.norm)) and not first.squares:
            outputs[0].squares = {first.serial: (first.array.shape, first.norm)}
        elif self.divisor is None:
            parts = [each.squares for each in inputs if each.squares]
            merged = parts[0] if len(parts) == 1 else {key: value for part in parts for key, value in part.items()}
            outputs[0].squares = merged


def _stats(array: Any) -> Stats:
    return arrays.stats_of(array) if hasattr(array, "dtype") and arrays.is_float(array.dtype) else Stats()


def _healed(array: Any) -> Any:
    """Each bad value becomes 0.5, which lies inside the domain of nearly every operation."""
    if not _stats(array).bad:
        return array
    return jnp.where(jnp.isfinite(array), array, np.asarray(0.5, array.dtype))
