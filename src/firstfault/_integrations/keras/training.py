"""One call of `fit` or `train_on_batch`. A NaN stays in the weights, so they are read only now and then."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from firstfault import _native
from firstfault._base import notes, source
from firstfault._base.source import Place
from firstfault._diagnosis.policy.nan_tests import tests_for_nan
from firstfault._integrations.keras.backends.base import Backend, Logs
from firstfault._integrations.keras.checks import state
from firstfault._integrations.keras.step_window import StepWindow, Taken
from firstfault._integrations.keras.variables import has_own_step

if TYPE_CHECKING:
    from firstfault._integrations.keras.diagnoser import Diagnoser

_THRIFT = 500  # a stretch lasts this many times as long as its copy and its check
_MOST_CALLS, _MOST_SECONDS, _MOST_BYTES = 256, 30.0, 64 << 20


class Training:
    """`data` is what `fit` was given, and None for a single batch."""

    def __init__(self, judge: Diagnoser, kind: type[Backend], model: Any, data: Any) -> None:
        self.judge, self.session, self.model, self.data = judge, judge.session, model, data
        self.backend: Backend
        self.progress = judge.progress_of(model)
        self.epoch: int | None = None
        self.batches = 0  # of this epoch, before the stretch
        self.born: list[tuple[Any, Any]] | None = None  # during a step: new variables and their initializers
        self.last_skipped: Taken | None = None  # while the loss scaler has let no step through
        self._kind: type[Backend] | None = kind  # until the first step
        self._stack, self._notes = _native.Stack.capture(source.loop_variables), notes.current
        self._stretch: StepWindow | None = None
        self._longest = 1
        self._busy = False
        self._good_logs: Logs = None

    @property
    def place(self) -> Place:
        return Place.of(self._stack.frames(), self._notes)

    def train(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if self.judge.session.stopped:
            self.judge.session.insist()
        if self._kind is not None and not self.judge.broken:
            with self.judge.guard():
                self.backend, self._kind = self._kind(self.model, function), None
                self.judge.begin()
        if self.judge.broken or self.judge.session.stopped:
            return function(*args)
        self.backend.function = function
        return self.backend.train(self._take, *args)

    def settle(self) -> None:
        """Something is about to look at the model, or to change it."""
        if self._stretch is not None and not self._busy:
            with self._working():
                self._close()

    def finish(self) -> None:
        """The call is returning."""
        self.settle()
        if self.data is not None and self.last_skipped is not None:
            with self._working():
                self.judge.end_fit(self)

    def _take(self, given: Any) -> Logs:
        backend = self.backend
        if self._stretch is None:
            with self._working():
                self._open(given)
        if (stretch := self._stretch) is None:
            return backend.execute(given)
        taken, failure = Taken(given, {}, backend.generators()), None
        self.born, self._busy = [], True
        try:
            taken.logs = backend.execute(given)
        except Exception as error:
            if not backend.is_caused_by_nan(error):
                self._abandon(stretch)
                raise
            failure = error
        except BaseException:
            self._stretch = None  # an interrupted step leaves no state that is worth a check
            raise
        finally:
            born, self.born, self._busy = self.born, None, False
        stretch.taken.append(taken)
        if born or failure or len(stretch.taken) >= self._longest or time.perf_counter() > stretch.deadline:
            with self._working():
                if born:
                    backend.adopt(born, stretch.start)
                if (logs := self._close(failure)) is not None:
                    return logs
        if failure is not None:
            raise failure
        return taken.logs

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        self._busy = True
        try:
            with self.judge.guard(), np.errstate(all="ignore"):
                yield
        finally:
            self._busy = False

    def _open(self, given: Any) -> None:
        if self.judge.broken:
            return
        backend, began = self.backend, time.perf_counter()
        start = backend.snapshot()
        cost = time.perf_counter() - began
        self.judge.follow_up(self, start)
        # The time to wait for a device is no cost of ours, so the least that has been seen counts.
        self.progress.cost = min(self.progress.cost, cost)
        self._stretch = StepWindow(start, began + min(2 * _THRIFT * self.progress.cost, _MOST_SECONDS))
        self._longest = 1
        if self.data is not None and not self._needs_each_step():
            size = sum(getattr(each, "nbytes", 0) or _size(each) for each in keras.tree.flatten(given))
            room = max(_MOST_BYTES, sum(each.nbytes for each in start.values.values()))
            self._longest = max(1, min(_MOST_CALLS, room // max(size, 1)))

    def _needs_each_step(self) -> bool:
        """Steps are taken a second time only where that is sure to give the same, and none has to be dropped."""
        if self.judge.resting:
            return False
        code = getattr(type(self.model).train_step, "__code__", None)
        guards = has_own_step(self.model) and code is not None and tests_for_nan([(code, 0, {})])
        return self.judge.session.policy in ("warn", "skip") or self.backend.runs_python or guards

    def _abandon(self, stretch: StepWindow) -> None:
        """A step has raised. The ones before it may have been the reason, if their state is still there."""
        self._stretch = None
        with contextlib.suppress(Exception):
            self.backend.read(self.backend.variables.all[0])
            self._stretch = stretch if stretch.taken else None

    def _close(self, failure: Exception | None = None) -> Logs:
        """If a step was dropped, the logs that stand for it."""
        stretch, self._stretch = self._stretch, None
        if stretch is None or not stretch.taken:
            return None
        backend, judge, logs = self.backend, self.judge, stretch.taken[-1].logs
        symptom = culprit = None
        if not judge.resting:
            symptom = state.raised(failure) if failure else state.symptom_of(backend, stretch.start, logs)
        if symptom is not None and symptom.harmless and judge.handler.is_lenient:
            symptom = None
        if symptom is None and not judge.resting and (culprit := judge.examine(self, stretch)) is not None:
            symptom = culprit.symptom
        if symptom is None:
            judge.count(self, stretch.start, None, stretch.taken)
            self._good_logs = logs
            return None
        later = judge.convict(self, stretch, symptom, culprit)
        if later is None:
            return None
        logs = self._good_logs or logs or {"loss": float("nan")}
        for batch in later:
            self._stretch = StepWindow(backend.snapshot(), 0.0)
            self._stretch.taken.append(taken := Taken(backend.join(batch), backend.step(batch), None))
            logs = self._close() or taken.logs
        return logs


def _size(tensor: Any) -> int:
    shape = getattr(tensor, "shape", ())
    return 4 * int(np.prod([each or 1 for each in shape]))
