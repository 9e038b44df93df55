"""The steps since the last check: the state before them and their batches, from which they can be taken again."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from firstfault._base.findings import Finding
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.keras.backends.base import Backend, Logs, Snapshot
from firstfault._integrations.keras.checks import state


@dataclass
class Taken:
    """One call, which on JAX may have several batches."""

    given: Any
    logs: Logs
    generators: Any  # before it


@dataclass
class BadStep:
    """One step."""

    before: Snapshot
    batch: Any
    symptom: Symptom
    earlier: list[Taken] = field(default_factory=list)  # the healthy steps before it, one by one
    later: list[Any] = field(default_factory=list)  # the batches after it
    finding: Finding | None = None  # as this step alone gives it


@dataclass
class StepWindow:
    start: Snapshot
    deadline: float
    taken: list[Taken] = field(default_factory=list)

    def batches(self, backend: Backend) -> Iterator[tuple[Taken, Any]]:
        return ((each, batch) for each in self.taken for batch in backend.split(each.given))

    def first_bad(self, backend: Backend, symptom: Symptom, *, trying: bool = False) -> BadStep | None:
        """Given what is wrong at the end. It may leave the backend in any state."""
        batches = list(self.batches(backend))
        if len(batches) == 1:
            return BadStep(self.start, batches[0][1], symptom)
        return backend.retake(lambda: self._first_bad(backend, batches, trying))

    def _first_bad(self, backend: Backend, batches: list[tuple[Taken, Any]], trying: bool) -> BadStep | None:
        backend.restore(self.start)
        earlier: list[Taken] = []
        for position, (taken, batch) in enumerate(batches):
            backend.set_generators(taken.generators)
            before = backend.snapshot()
            logs, found = take_checked_step(backend, before, batch, trying=trying)
            if found is not None:
                later = [each for _, each in batches[position + 1 :]]
                fits = self._fits(backend, taken, logs, found)
                return BadStep(before, batch, found, earlier, later) if fits else None
            earlier.append(Taken(backend.join(batch), logs, taken.generators))
        return None

    def first_bad_loss(self, backend: Backend, symptom: Symptom) -> BadStep | None:
        """In a run that goes on, and so only by experiments. It may leave the backend in any state."""
        return backend.retake(lambda: self._first_bad_loss(backend, symptom))

    def _first_bad_loss(self, backend: Backend, symptom: Symptom) -> BadStep | None:
        backend.restore(self.start)
        earlier: list[Taken] = []
        for taken, batch in self.batches(backend):
            backend.set_generators(taken.generators)
            before = backend.snapshot()
            if state.bad_loss(backend, before, logs := backend.try_step(batch)):
                return BadStep(before, batch, symptom, earlier) if self._fits(backend, taken, logs, symptom) else None
            earlier.append(Taken(backend.join(batch), logs, taken.generators))
        return None

    def spoiled(self, backend: Backend) -> int | None:
        """The first call whose loss was seen to be bad."""
        bad = (at for at, each in enumerate(self.taken) if state.bad_loss(backend, self.start, each.logs))
        return next(bad, None)

    def _fits(self, backend: Backend, taken: Taken, logs: Logs, found: Symptom) -> bool:
        """Steps with random numbers of their own may go another way the second time, and that would blame another."""
        position = next(at for at, each in enumerate(self.taken) if each is taken)
        spoiled = self.spoiled(backend)
        if (backend.variables.scalers and found.role != "loss") or found.role == "error":
            return True
        if state.bad_loss(backend, self.start, logs):
            return spoiled == position
        return (math.inf if spoiled is None else spoiled) >= position


def take_checked_step(
    backend: Backend, before: Snapshot, batch: Any, *, trying: bool = False
) -> tuple[Logs, Symptom | None]:
    try:
        logs = backend.try_step(batch) if trying else backend.step(batch)
    except Exception as error:
        if not backend.is_caused_by_nan(error):
            raise
        return {}, state.raised(error)
    return logs, state.symptom_of(backend, before, logs)
