"""What every adapter reads off the engine's graph of a replayed step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, Protocol, TypeVar

from firstfault import _native
from firstfault._base.findings import Finding

_LONGEST_PATH = 7

# Names a birth in a way that holds from one replay to the next: a site, or what a value arrived as.
Key = object


class _Op(Protocol):
    id: int

    @property
    def site(self) -> Any: ...


class _Arrival(Protocol):
    key: Key


class _Cell(Protocol):
    value: int


Op = TypeVar("Op", bound=_Op)
BadInput = TypeVar("BadInput", bound=_Arrival)


class Recording(Generic[Op, BadInput]):
    """One replay of a traced function.

    `healed` values are made finite as they appear. `kept` operations, by site and round, keep their operands.
    """

    def __init__(self, sanitized: Collection[Key] = (), kept: Collection[object] = ()) -> None:
        self.graph = _native.Graph()
        self.ops: list[Op] = []
        self.arrivals: dict[int, BadInput] = {}  # the bad ones, by value
        self._healed, self._kept = sanitized, kept

    def is_suspect(self, cell: _Cell) -> bool:
        return cell.value >= 0 and not self.graph.value(cell.value).mask

    def is_infinite_number(self, cell: _Cell) -> bool:
        return self.is_suspect(cell) and (stats := self.graph.value(cell.value).stats).count == stats.inf == 1

    def key_of(self, value: int) -> Key:
        return self.arrivals[value].key if value in self.arrivals else self.ops[self.graph.value(value).producer].site

    def hider_of(self, origin: int, backward: Sequence[Op]) -> Op | None:
        """The `where` that hid this value. The graph looks for one only on the way to a gradient."""
        trace = self.graph.trace(self.graph.first_output(backward[-1].id)) if backward else None
        return None if trace is None or trace.origin != origin or trace.hidden_by < 0 else self.ops[trace.hidden_by]


def masked_at(graph: _native.Graph, value: int, place_of: Callable[[int], object]) -> str | None:
    """None unless the value is a mask, and empty if no operation made it one. `place_of` takes an operation's id."""
    known = graph.value(value) if value >= 0 else None
    if known is None or not known.mask:
        return None
    return str(place_of(known.masked_by)) if known.masked_by >= 0 else ""


def set_path(finding: Finding, steps: list[str], ending: str) -> None:
    if len(steps) >= _LONGEST_PATH:
        steps = [*steps[: _LONGEST_PATH - 3], "...", *steps[-2:]]
    finding.path = [*steps, ending]


class ArrivalNote(str):
    """Says where a bad value arrived. It is dropped once the value is traced back to an environment."""


def note_inner_frame(finding: Finding) -> None:
    if finding.stack and (inner := finding.stack[0]) != finding.location:
        finding.notes.append(ArrivalNote(f"the operation is in {inner.function}, at {inner.file}:{inner.line}"))
