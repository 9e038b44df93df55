"""Feeds the engine's graph with the operations of a traced step that is being replayed."""

from __future__ import annotations

import functools
import itertools
import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from firstfault._base.source import Place
from firstfault._native import Graph, Source, Stats

Key = object  # names an origin in the same way in every replay: a `Site`, or the key of an `Input`
Rounds = tuple[int, ...]  # the round of each loop around an operation
# What the rules and the report call the functions that NumPy's interface spells in another way.
FINITE = 0.5  # replaces a bad value, as it lies inside the domain of nearly every operation


class CannotReplay(Exception):
    """Says why a step cannot be run again."""


@dataclass(frozen=True)
class Framework:
    """Holds what the search needs to know of a framework's arrays, and of its kinds of operation."""

    name: str
    is_array: Callable[[Any], bool]
    stats_of: Callable[[Any], Stats]  # empty unless the array holds floats
    to_numpy: Callable[[Any], Any]  # empty if NumPy cannot hold the array
    sanitize: Callable[[Any], Any]  # replaces bad values with FINITE
    moves: Collection[str]  # these only rearrange values
    selects: Collection[str]  # these may leave values out
    products: Collection[str]
    keeps_masks: Collection[str]  # besides moves and products, these pass on an -inf mask as a mask
    has_scratch: tuple[str, ...] = ()  # prefixes of those whose later results may be uninitialized


class Site:
    """Stands for one operation, as it is reached through those that enclose it. It is the same in every loop round."""

    kind: str  # as the framework names it
    kernel: str  # as the engine's rules name it
    differentiated = False  # it is known to be inside a differentiated function

    @functools.cached_property
    def backward(self) -> bool:
        """Return whether it is part of a backward pass."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        """Return the name of the function that the program, or a layer, called."""
        raise NotImplementedError

    @property
    def custom_name(self) -> str | None:
        """Return the function's name if this is part of a gradient that the program wrote itself."""
        raise NotImplementedError

    @property
    def callers(self) -> list[tuple[str, str]]:
        """Return the function and the file of each frame, outermost first."""
        raise NotImplementedError

    def place(self, *, of_custom: bool = False) -> Place:
        """Return the program's stack at this operation, or the place to show for its custom gradient."""
        raise NotImplementedError

    def forward_name(self) -> str | None:
        """Return the name to give a part of a gradient whose forward operation was not found."""
        return self.name

    def mentions(self, *words: str) -> bool:
        """Return whether one of these words is in the name of a function or a file on the stack."""
        return any(word in name.lower() + os.path.basename(file) for name, file in self.callers for word in words)


@dataclass(eq=False)
class Cell:
    """Holds one value of a replay, and what it was made from."""

    array: Any  # None for what a replay cannot have, such as an iterator
    value: int = -1  # its id in the graph, if it is bad
    literal: bool = False
    from_state: bool = False
    from_gradient: bool = False
    batches: int = 0  # the batch tensors that it was made from, as bits
    norm: float = 0.0
    maker: Op | None = None
    held: tuple[int, ...] = ()  # in a list of tensors, the ids of the bad ones
    inside: Any = None  # the interpreter's own: a handle's variable, a container's contents, or why there is no array
    squares: dict[int, tuple[tuple[int, ...], float]] | None = None  # shape and norm of each gradient squared into it
    divisor: Cell | None = None  # the infinite norm that it was divided by
    serial: int = field(default_factory=itertools.count().__next__)


@dataclass(eq=False)
class Op:
    """Describes one run of an operation."""

    site: Any  # the framework's `Site`
    rounds: Rounds
    updates: int = 0  # that the replay had made before it
    synthetic: bool = False  # a loop's own slicing and stacking, or a whole round of it
    id: int = -1
    forward: Op | None = None
    in_model: bool = False  # it comes after a read of the model's state
    from_gradient: bool = False
    made_bad: bool = False
    serials: frozenset[int] = frozenset()  # of its operands and results
    inputs: list[Cell] | None = None  # only if it is kept
    outputs: list[Cell] = field(default_factory=list)
    enclosing: list[Cell] = field(default_factory=list)  # the arguments of the innermost traced function


@dataclass
class Input:
    """Describes a value that no operation made."""

    key: Key
    source: Source
    array: Any
    name: str = ""
    site: Any = None  # that first read it
    updates: int = 0  # as in `Op`
    is_late: bool = False  # a backward pass had run since the last update


class Recorder:
    """Records one replay. `sanitized` origins give finite values, and `kept` operations keep their operands."""

    framework: Framework

    def __init__(self, sanitized: Collection[Key], kept: Collection[object], deadline: float) -> None:
        self.graph = Graph()
        self.ops: list[Op] = []
        self.bad_inputs: dict[int, Input] = {}  # by id in the graph
        self.readers: dict[int, list[Op]] = {}  # of each bad value
        self.updates = 0
        self.bad_loss: Cell | None = None  # the first since the last update
        self.bad_gradient: Cell | None = None  # one that left a backward pass
        self._sanitized, self._kept, self._deadline = sanitized, kept, deadline

    def check_time(self) -> None:
        """Raise `CannotReplay` once the deadline has passed."""
        if time.monotonic() > self._deadline:
            raise CannotReplay("it takes too long, one operation at a time")

    def is_suspect(self, cell: Cell) -> bool:
        """Return whether the value is bad, and is not a deliberate mask."""
        return cell.value >= 0 and not self.graph.value(cell.value).mask

    def key_of(self, value: int) -> Key:
        """Return the key of the input or the operation that gave this bad value."""
        given = self.bad_inputs.get(value)
        return self.ops[self.graph.value(value).producer].site if given is None else given.key

    def notice_loss(self, cell: Cell) -> None:
        """Remember this loss if it is the first bad one."""
        if self.bad_loss is None and self.is_suspect(cell):
            self.bad_loss = cell

    def add_input(self, given: Input, *, from_state: bool = False) -> Cell:
        """Record a value from outside the step, and return its cell."""
        array = self._finite(given.array) if given.key in self._sanitized else given.array
        stats = self.framework.stats_of(array)
        cell = Cell(array, from_state=from_state, norm=stats.norm)
        if stats.bad:
            cell.value = self.graph.add_source(stats, given.source)
            self.bad_inputs[cell.value] = given
        return cell

    def record(self, site: Site, rounds: Rounds, inputs: list[Cell], made: Sequence[Any]) -> list[Cell]:
        """Record an operation that has just run, and return the cells of its results."""
        framework, kind = self.framework, site.kind
        made = list(map(self._finite, made)) if site in self._sanitized else made
        op, found = Op(site, rounds, self.updates), list(map(framework.stats_of, made))
        if site.backward and any(stats.bad for stats in found):
            op.forward = self._forward_of(op, inputs)
        # `ones * -inf` makes a mask; a learnt value times an infinity is a weight that has gone wrong.
        scales = kind in framework.products and any(cell.from_state for cell in inputs)
        traits = {
            "keeps_masks": kind in framework.moves or kind in framework.products or kind in framework.keeps_masks,
            "selects": kind in framework.selects,
            "writes_infinity": not scales and any(framework.stats_of(c.array).inf for c in inputs if c.literal),
            "scratch_outputs": kind.startswith(framework.has_scratch),
        }
        outputs = self._add(op, inputs, made, found, **traits)
        if (site, rounds) in self._kept:
            op.inputs, op.outputs = inputs, outputs
        self._index(op, inputs, outputs)
        if op.from_gradient and not (site.backward or site.differentiated):
            self._follow_gradient(op, inputs, outputs)
        return outputs

    def _forward_of(self, op: Op, inputs: list[Cell]) -> Op | None:
        """Return the forward operation whose gradient this is part of."""
        raise NotImplementedError

    def _index(self, op: Op, inputs: list[Cell], outputs: list[Cell]) -> None:
        """Note what `_forward_of`, or the interpreter, will need to know of this operation."""
        raise NotImplementedError

    def _follow_gradient(self, op: Op, inputs: list[Cell], outputs: list[Cell]) -> None:
        """Look for a bad gradient and for an overflowing norm in an operation of the update."""
        raise NotImplementedError

    def _add(self, op: Op, inputs: list[Cell], made: Sequence[Any], found: list[Stats], **traits: bool) -> list[Cell]:
        site, read, batches = op.site, bad_values(inputs), 0
        forward = -1 if op.forward is None else op.forward.id
        op.id = self.graph.add_op(read, found, backward=site.backward, forward=forward, **traits)
        op.in_model, op.made_bad = any(cell.from_state for cell in inputs), any(stats.bad for stats in found)
        op.from_gradient = site.backward or (not site.differentiated and any(cell.from_gradient for cell in inputs))
        self.ops.append(op)
        for value in read:
            self.readers.setdefault(value, []).append(op)
        for cell in inputs:
            batches |= cell.batches
        return [
            Cell(array, value if stats.bad else -1, False, op.in_model, op.from_gradient, batches, stats.norm, op)
            for value, (array, stats) in enumerate(zip(made, found, strict=True), self.graph.first_output(op.id))
        ]

    def _finite(self, array: Any) -> Any:
        return self.framework.sanitize(array) if self.framework.stats_of(array).bad else array

    def _is_infinite_norm(self, cell: Cell) -> bool:
        stats = self.graph.value(cell.value).stats if cell.squares and self.is_suspect(cell) else Stats()
        return stats.count == stats.inf == 1

    def _follow_squares(self, inputs: list[Cell], output: Cell, *, squares: bool, merges: bool) -> None:
        """Track which gradients go into a norm. An operation either `squares` one, or `merges` what its inputs hold."""
        if squares and not (first := inputs[0]).squares:
            output.squares = {first.serial: (tuple(first.array.shape), first.norm)}
        elif merges:
            parts = [cell.squares for cell in inputs if cell.squares]
            output.squares = parts[0] if len(parts) == 1 else dict(item for part in parts for item in part.items())


def bad_values(cells: list[Cell]) -> list[int]:
    """Return the graph's ids of the bad values in these cells, and in the lists of tensors among them."""
    return [cell.value for cell in cells if cell.value >= 0] + [value for cell in cells for value in cell.held]
