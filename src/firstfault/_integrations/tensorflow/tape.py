"""Keeps what is needed to run a step again: its calls, the tensors from outside, and the variables before it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from firstfault import _native
from firstfault._base import notes, source
from firstfault._base.source import Place
from firstfault._diagnosis.search import borrowed
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.tensorflow import tensors
from firstfault._integrations.tensorflow.functions import Function
from firstfault._integrations.tensorflow.taps import Tap
from firstfault._integrations.tensorflow.variables import Variable


class Entry(NamedTuple):
    """Describes an eager operation, or a call of a traced function. Tensors are known by their ids."""

    kind: Any  # the name of the operation, or the function's graph
    inputs: list[int]
    attrs: Any
    outputs: list[int]
    stack: _native.Stack
    scope: str = ""


@dataclass
class Loss:
    """Describes a tensor that a gradient was taken of, and the variables that it was taken for."""

    tensor: int | None
    value: float  # NaN if it is bad, or not one number
    is_bad: bool
    sources: list[Variable]


class Refusal(NamedTuple):
    """Describes an eager operation that raised."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    stack: _native.Stack
    position: int  # the number of entries before it


class Tape:
    """Lists the entries of one step. It holds no tensor that one of them made."""

    def __init__(self, number: int) -> None:
        self.number = number  # of the updates before it
        self.entries: list[Entry] = []
        self.made: set[int] = set()
        self.outside: dict[int, Any] = {}
        self.held = 0  # the values in those
        self.before: dict[Variable, Any] = {}
        self.after: dict[Variable, _native.Stats] = {}  # of the floats that were written
        self.written: set[Variable] = set()
        self.batches: dict[Tap, list[list[Any]]] = {}
        self.sources: dict[Variable, None] = {}  # in the order in which their gradients were asked for
        self.losses: list[Loss] = []
        self.functions: list[Function] = []
        self.counts: dict[Variable, float] = {}
        self.updates = 0  # as the optimizers count them
        self.has_update = False
        self.quiet_since = (0, 0)  # the number of entries, and of held values, when a parameter was last written
        self.suspects: list[Symptom] = []  # symptoms that wait for the next write to a parameter
        self.overflowed = False  # a norm has come out infinite since a backward pass
        self.dropped_at: object = None  # under skip, the user's line whose writes are being undone
        self.refusal: Refusal | None = None
        self.notes = notes.current

    def add(self, kind: Any, inputs: Sequence[Any], attrs: Any, outputs: Sequence[Any], scope: str = "") -> Entry:
        """Append an entry, and keep those of its inputs that no entry made."""
        made, outside, given = self.made, self.outside, [tensor._id for tensor in inputs]
        for key, tensor in zip(given, inputs, strict=True):
            if key not in made and key not in outside:
                outside[key] = tensors.tensor_of(tensor.numpy()) if borrowed.borrows(tensor) else tensor
                self.held += tensor._num_elements()
        results = [tensor._id for tensor in outputs]
        made.update(results)
        entry = Entry(kind, given, attrs, results, _native.Stack.capture(source.loop_variables), scope)
        self.entries.append(entry)
        return entry

    @property
    def place(self) -> Place:
        """Return where the program made the last entry."""
        return self.place_of(self.entries[-1])

    def place_of(self, entry: Entry) -> Place:
        """Return where the program made this entry."""
        return Place.of(entry.stack.frames(), self.notes)

    def fetch_batches(self) -> None:
        """Keep the batches that the last call took from iterators, before its taps are cleared."""
        for tap in self.functions[-1].taps if self.functions else ():
            self.batches[tap] = self.batches.get(tap) or tap.batches()
