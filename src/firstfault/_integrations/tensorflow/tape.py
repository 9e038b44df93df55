"""Keeps what is needed to run a step again: its calls, the tensors from outside, and the variables before it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from firstfault import _native
from firstfault._base.source import Place
from firstfault._integrations.tensorflow.taps import Tap
from firstfault._integrations.tensorflow.variables import Variable


class Entry(NamedTuple):
    """Describes an eager operation, or a call of a traced function. Tensors are known by their ids."""

    kind: Any  # the name of the operation, or the function's graph
    inputs: list[int]
    attrs: Any
    outputs: list[int]
    stack: _native.Stack
    scope: str


class Refusal(NamedTuple):
    """Describes an eager operation that raised."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    stack: _native.Stack
    position: int  # the number of entries before it


class _Before(Mapping[Variable, Any]):
    """Maps variables to their values before a step. A table's is put together only when it is asked for."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __getitem__(self, variable: Variable) -> Any:
        return self._tape.value_before(variable)

    def __contains__(self, variable: object) -> bool:
        return isinstance(variable, Variable) and self._tape.has_kept(variable)

    def __iter__(self) -> Iterator[Variable]:
        return iter(self._tape.list_kept())

    def __len__(self) -> int:
        return len(self._tape.list_kept())


class Tape(_native.TfTape):
    """Lists the entries of one step. The native watcher fills it, and these views are made only for a diagnosis."""

    refusal: Refusal | None = None

    @functools.cached_property
    def batches(self) -> dict[Tap, list[list[Any]]]:
        """Return the batches that `fetch_batches` has kept."""
        return {}

    @property
    def entries(self) -> list[Entry]:
        """Return the entries so far."""
        entries: list[Entry] = vars(self).setdefault("_entries", [])
        entries.extend(Entry(*self.entry_at(position)) for position in range(len(entries), self.length))
        return entries

    @property
    def last(self) -> Entry:
        """Return the last entry."""
        return Entry(*self.entry_at(self.length - 1))

    @property
    def outside(self) -> dict[int, Any]:
        """Return, by id, the tensors that entries were given and that no entry made."""
        return dict(self.list_outside())

    @property
    def before(self) -> Mapping[Variable, Any]:
        """Return the variables' values from before the step."""
        return _Before(self)

    @property
    def written(self) -> set[Variable]:
        """Return the variables that the step has written."""
        return set(self.list_written())

    @property
    def place(self) -> Place:
        """Return where the program made the last entry."""
        return self.place_of(self.last)

    def place_of(self, entry: Entry) -> Place:
        """Return where the program made this entry."""
        return Place.of(entry.stack.frames(), self.notes)

    def fetch_batches(self) -> None:
        """Keep the batches that the last call took from iterators, before its taps are cleared."""
        for tap in self.function.taps if self.function is not None else ():
            self.batches[tap] = self.batches.get(tap) or tap.batches()
