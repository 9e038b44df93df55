"""Keeps the batches since the last check and the state before them, and finds the first bad step among them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from firstfault._base.findings import Finding
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.keras.backends.base import Backend, Logs, Snapshot
from firstfault._integrations.keras.checks import state


@dataclass(eq=False, slots=True)
class StepCall:
    """Holds one call of the compiled step, which on JAX may have several batches."""

    given: Any
    logs: Logs
    generators: Any  # before it


@dataclass
class BadStep:
    """Holds the one step that a fault began in."""

    before: Snapshot
    batch: Any
    symptom: Symptom
    earlier: list[StepCall] = field(default_factory=list)  # the healthy steps before it, one by one
    later: list[Any] = field(default_factory=list)  # the batches after it
    finding: Finding | None = None  # as this step alone gives it
    cause: Any = None  # for an exception, what in the batch makes the step raise


@dataclass
class StepWindow:
    """Holds the calls since the last check. Its searches may leave the backend in any state."""

    start: Snapshot
    deadline: float
    calls: list[StepCall] = field(default_factory=list)

    def batches(self, backend: Backend) -> Iterator[tuple[StepCall, Any]]:
        """Yield every batch, with its call."""
        return ((call, batch) for call in self.calls for batch in backend.split(call.given))

    def first_bad(self, backend: Backend, symptom: Symptom, *, trying: bool = False) -> BadStep | None:
        """Find the first step that fails a check, given the symptom at the end of the window."""
        if len(batches := list(self.batches(backend))) == 1:
            return BadStep(self.start, batches[0][1], symptom)
        return backend.retake(lambda: self._search(backend, lambda *at: take_checked_step(backend, *at, trying=trying)))

    def first_bad_loss(self, backend: Backend, symptom: Symptom) -> BadStep | None:
        """Find the first step whose loss is bad. The run goes on, so every step is only a trial."""

        def take(before: Snapshot, batch: Any) -> tuple[Logs, Symptom | None]:
            logs = backend.try_step(batch)
            return logs, symptom if state.bad_loss(backend, before, logs) else None

        return backend.retake(lambda: self._search(backend, take))

    def first_bad_logs(self, backend: Backend) -> int | None:
        """Return the position of the first call whose loss was seen to be bad."""
        return next((at for at, call in enumerate(self.calls) if state.bad_loss(backend, self.start, call.logs)), None)

    def _search(self, backend: Backend, take: Callable[[Snapshot, Any], tuple[Logs, Symptom | None]]) -> BadStep | None:
        backend.restore(self.start)
        batches, earlier = list(self.batches(backend)), list[StepCall]()
        for position, (call, batch) in enumerate(batches):
            backend.set_generators(call.generators)
            logs, found = take(before := backend.snapshot(), batch)
            if found is not None:
                later = [batch for _, batch in batches[position + 1 :]]
                return BadStep(before, batch, found, earlier, later) if self._fits(backend, call, logs, found) else None
            earlier.append(StepCall(backend.join(batch), logs, call.generators))
        return None

    def _fits(self, backend: Backend, call: StepCall, logs: Logs, found: Symptom) -> bool:
        """Return whether a step that failed again agrees with the first time. Its own random numbers may differ."""
        position, first = self.calls.index(call), self.first_bad_logs(backend)
        if (backend.variables.scalers and found.role != "loss") or found.role == "error":
            return True
        return first == position if state.bad_loss(backend, self.start, logs) else first is None or first >= position


def take_checked_step(
    backend: Backend, before: Snapshot, batch: Any, *, trying: bool = False
) -> tuple[Logs, Symptom | None]:
    """Take one step from the state `before`, and return its logs and what is wrong after it."""
    try:
        logs = backend.try_step(batch) if trying else backend.step(batch)
    except Exception as error:
        if not backend.may_come_from_nan(error):
            raise
        return {}, state.symptom_of_error(error)
    return logs, state.symptom_of(backend, before, logs)
