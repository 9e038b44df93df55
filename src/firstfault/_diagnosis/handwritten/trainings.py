"""Finds the rounds of a hand-written federation from the weights with which each training starts.

Several trainings that start from the same weights are the clients of one round, and the next weights that are trained
are its result.
"""

from __future__ import annotations

import collections
import itertools
import math
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from firstfault import _native
from firstfault._base import notes, source
from firstfault._base.findings import Context, Finding
from firstfault._base.source import Place
from firstfault._diagnosis.federation import growth
from firstfault._diagnosis.federation.growth import RoundNorms, Weights
from firstfault._store.rounds import may_follow_from_growth
from firstfault._store.serialize import own_rank

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

_MOST_OPEN = _MOST_LOADS = 8
_MOST_MODELS = 4
_RELATED = 0.5  # a cosine


@dataclass
class LocalTraining:
    """Stands for a `History` in a framework whose weights are measured only when the program reads or sets them."""

    weights_norm: float
    steps: int = 0  # the times that the norm was found to have changed


Training = _native.History | LocalTraining


class _CallSite:
    """Holds where the program loaded some weights, or began to train them."""

    def __init__(self, step: int, had_large_update: bool = False) -> None:
        self.step, self.stack, self.noted = step, _native.Stack.capture(source.loop_variables), notes.current
        self.had_large_update = had_large_update  # the program held an update that explains their size

    def place(self) -> Place:
        return Place.of(self.stack.frames(), self.noted)


@dataclass
class _Round:
    """Holds the trainings that began from the same weights."""

    start: Weights
    first_load: _CallSite
    running: dict[int, tuple[Training, int, _CallSite]] = field(default_factory=dict)  # with its steps at the start
    norms: list[float] = field(default_factory=list)  # of the trainings that have ended
    sites: list[_CallSite] = field(default_factory=list)  # the starts of the first and the last of them

    def end(self, key: int) -> None:
        if (found := self.running.pop(key, None)) is not None and found[0].steps > found[1]:
            self.norms.append(found[0].weights_norm)
            self.sites[1:] = [found[2]]

    def trained(self) -> list[int]:
        return [key for key, (training, steps, _) in self.running.items() if training.steps > steps]

    def trained_norms(self) -> list[float]:
        return [*self.norms, *(self.running[key][0].weights_norm for key in self.trained())]

    def shared_context(self) -> Context:
        """Return the loop variables that all its clients have in common."""
        sites = [*self.sites, *(self.running[key][2] for key in self.trained())]
        first, last = (site.place().context for site in (sites[0], sites[-1]))
        shared = dict(itertools.takewhile(lambda item: item in last.items(), first.items()))
        return {name: value for name, value in shared.items() if name != "client"}


class _Model:
    """Holds the rounds of the models that have one size."""

    def __init__(self, start: Weights, first_load: _CallSite) -> None:
        self.rounds: collections.deque[RoundNorms] = collections.deque(maxlen=growth.MOST_ROUNDS)
        self.loads: dict[Weights, _CallSite] = {}
        self.previous: _Round | None = None
        self.current = _Round(start, first_load)

    def first_load_of(self, weights: Weights, step: int) -> _CallSite:
        if (first_load := self.loads.get(weights)) is None:
            norms = self.current.trained_norms()
            has_grown = len(norms) > 1 and weights.norm > growth.LEAST_GAIN * max(self.current.start.norm, *norms)
            had_large_update = has_grown and growth.any_larger(weights, _arrays_in_variables())
            first_load = self.loads[weights] = _CallSite(step, had_large_update)
            if len(self.loads) > _MOST_LOADS:
                del self.loads[next(iter(self.loads))]
        return first_load

    def turn_to(self, weights: Weights, step: int) -> None:
        """Weights that were loaded and never trained, as for an evaluation, make no round."""
        if weights == self.current.start:
            return
        first_load = self.first_load_of(weights, step)
        if self.current.trained_norms():
            self.confirm()
            self.previous, self.current = self.current, _Round(weights, first_load)
        elif self.previous is not None and weights == self.previous.start:
            self.current, self.previous = self.previous, None
        else:
            self.current = _Round(weights, first_load)

    def confirm(self) -> bool:
        """Take the start of the current round for the result of the previous one. True if that adds a round."""
        previous, result = self.previous, self.current
        self.previous = None
        if previous is None:
            return False
        norms, cosine = previous.trained_norms(), previous.start.cosine(result.start)
        # An exact multiple owes nothing to the training: it is a new model, from the same seed at another scale.
        is_new = cosine > 1 - 1e-12 and not (self.rounds and self.rounds[-1].gain > growth.LEAST_GAIN)
        if len(norms) < 2 or not all(map(math.isfinite, norms)) or is_new:
            self.rounds.clear()
            return False
        largest = max(*norms, result.start.norm if result.first_load.had_large_update else 0.0)
        place = Place(result.first_load.place().stack, previous.shared_context())
        step = result.first_load.step
        self.rounds.append(RoundNorms(previous.start.norm, min(norms), largest, result.start.norm, cosine, place, step))
        return True


class TrainingLog:
    """Logs the weights that a program loads and trains, to see an aggregation rescale them. `size` names a model."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._models: dict[int, _Model] = {}
        self._lock = threading.RLock()
        self._has_warned = False
        self.has_clients = False  # two trainings have started from the same weights

    def loaded(self, size: int, weights: Weights, step: int) -> None:
        """Note where these weights first reached a model."""
        with self._lock:
            if size in self._models and math.isfinite(weights.norm):
                self._models[size].first_load_of(weights, step)

    def started(self, size: int, weights: Weights, step: int, training: Training) -> None:
        """Note that any further steps of `training` start from these weights."""
        with self._lock:
            is_extra = size not in self._models and len(self._models) >= _MOST_MODELS
            if is_extra or not math.isfinite(weights.norm) or not self._sees_every_client():
                return
            if (model := self._models.get(size)) is None:
                model = self._models[size] = _Model(weights, _CallSite(step))
            for round in filter(None, (model.previous, model.current)):
                round.end(id(training))
            if model.current.trained_norms() and model.confirm():
                self._warn(model)
            model.turn_to(weights, step)
            for key in model.current.trained()[:-_MOST_OPEN]:
                model.current.end(key)
            self.has_clients |= bool(model.current.trained_norms())
            model.current.running[id(training)] = training, training.steps, _CallSite(step)

    def blame(self, fault: Finding, size: int | None = None, weights: Weights | None = None) -> Finding:
        """Return the aggregation's fault in place of one that it caused, or else the same fault.

        `weights` are those of a model that has failed before its first step.
        """
        if not self.has_clients or not may_follow_from_growth(fault.kind, fault.phase, fault.code, fault.client):
            return fault
        from firstfault._diagnosis.handwritten import rounds

        with self._lock:
            if size in self._models and weights is not None and math.isfinite(weights.norm):
                self._models[size].turn_to(weights, fault.step or 0)
            for model in self._models.values():
                model.confirm()
                if (inflating := growth.inflating_rounds(model.rounds)) and _is_derived(inflating[0]):
                    finding = growth.finding_of(inflating)
                    where = f"at {Place(fault.stack)}" if fault.stack else "later"
                    finding.notes.append(growth.ending_note(fault.cause, where))
                    rounds.move_to_aggregation(finding)
                    return finding
        return fault

    def _sees_every_client(self) -> bool:
        """Return False in a worker or a rank, which trains only some of a round's clients."""
        workers = sys.modules.get("multiprocessing")
        is_worker = workers is not None and workers.parent_process() is not None
        return not is_worker and own_rank() is None and "flwr" not in self._session.frameworks

    def _warn(self, model: _Model) -> None:
        if self._has_warned or model.rounds[-1].cosine < _RELATED:
            return
        if (finding := growth.warning_about(model.rounds)) is not None:
            from firstfault._diagnosis.handwritten import rounds

            self._has_warned = True
            rounds.move_to_aggregation(finding)
            self._session.warn(finding.code, finding.cause, step=finding.step, location=finding.location)


def _is_derived(round: RoundNorms) -> bool:
    """Return whether a round's result came from its start. After a huge step, only the source can tell."""
    from firstfault._diagnosis.handwritten import rounds

    return round.cosine >= _RELATED or rounds.position_of(round.place.stack, round.place.context).part is not None


def _arrays_in_variables() -> Iterator[Any]:
    from firstfault._diagnosis.handwritten.statements import variables_in

    for frame in source.users_frames(sys._getframe()):
        for value in list(variables_in(frame).values()):
            yield from _native.values_in(value)
