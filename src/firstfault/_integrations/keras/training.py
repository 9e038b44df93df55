"""Runs the steps of one call of `fit` or `train_on_batch`. A NaN stays in the weights, so they are read only rarely."""

from __future__ import annotations

import contextlib
import inspect
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from firstfault import _native
from firstfault._base import debug, notes, source
from firstfault._base.source import Place
from firstfault._diagnosis.policy.handler import Incident
from firstfault._diagnosis.policy.nan_tests import tests_for_nan
from firstfault._integrations.keras.backends.base import Backend, Logs, Snapshot
from firstfault._integrations.keras.checks import loading, state
from firstfault._integrations.keras.diagnoser import Diagnoser
from firstfault._integrations.keras.step_window import StepCall, StepWindow
from firstfault._integrations.keras.variables import has_own_step

_COST_RATIO = 500  # a window lasts this many times as long as its copy and its check
_MOST_CALLS, _MOST_SECONDS, _MOST_BYTES = 256, 30.0, 64 << 20


@dataclass
class Raised:
    """Holds what it takes to run a call that has raised again, in case nothing catches its exception."""

    error: int  # its id
    calls: list[Any]  # what was given to that call, last, and to those that `before` comes before
    before: Snapshot | None = None  # None for the present state


class Training:
    """Groups one call's steps into windows, and checks them. `data` is what `fit` was given, or None for one batch."""

    def __init__(self, diagnoser: Diagnoser, kind: type[Backend], model: Any, data: Any) -> None:
        self.diagnoser, self.session, self.model, self.data = diagnoser, diagnoser.session, model, data
        self.backend: Backend
        self.progress = diagnoser.progress_of(model)
        self.epoch: int | None = None
        self.batches = 0  # of this epoch, before the window
        self.is_in_step = self._is_checking = False
        self.new_variables: list[tuple[Any, Any]] = []  # that this step has made, with their initializers
        self.last_skipped: StepCall | None = None  # while the loss scaler has let no step through
        self.raised: Raised | None = None
        self.arguments: dict[str, Any] = {}  # of `fit`
        self.is_data_for_training = True
        self.is_validating = False  # or an exception has ended the validation
        self.inferences = 0  # the calls of `predict` and `evaluate` that it is in
        self.early: list[Incident | None] = []  # what its exception came to, if that was examined before a deletion
        self.last_given: Any = None  # to the last call that raised nothing
        self.generator: tuple[dict[str, Any], dict[str, Any]] | None = None  # its arguments, and its globals
        if data and inspect.isgenerator(data[0]) and inspect.getgeneratorstate(data[0]) == inspect.GEN_CREATED:
            frame: Any = data[0].gi_frame
            self.generator = (dict(frame.f_locals), frame.f_globals)
        self._kind: type[Backend] | None = kind  # until the first step
        self._stack, self._notes = _native.Stack.capture(source.loop_variables), notes.current
        self._window: StepWindow | None = None
        self._longest = 1
        self._good_logs: Logs = None

    @property
    def place(self) -> Place:
        """Return where the program made this call."""
        return Place.of(self._stack.frames(), self._notes)

    def make_backend(self) -> None:
        """Make the backend of a call that has ended before its first step."""
        if self._kind is not None:
            self.backend, self._kind = self._kind(self.model, self.model.train_function), None
            self.backend.read_from_model()

    def train(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Make one call of the model's `train_function`."""
        if self.session.stopped:
            self.session.stop_again()
        if self._kind is not None and not self.diagnoser.has_failed:
            with self.diagnoser.guard:
                self.backend, self._kind = self._kind(self.model, function), None
                self.diagnoser.begin()
        if self.diagnoser.has_failed or self.session.stopped:
            return function(*args)
        self.backend.function = function
        return self.backend.train(self._take, *args)

    def check_pending(self) -> None:
        """Check the steps of the open window, as something is about to read or change the model."""
        if self._window is not None and not (self.is_in_step or self._is_checking):
            with self._checking():
                self._close()

    def finish(self) -> None:
        """Make the last checks, as the call is returning."""
        self.check_pending()
        if self.data is not None and self.last_skipped is not None:
            with self._checking():
                self.diagnoser.end_fit(self)

    def _take(self, given: Any) -> Logs:
        backend = self.backend
        if self._window is None and not self.diagnoser.has_failed:
            with self._checking():
                self._open(given)
        if (window := self._window) is None:
            return backend.execute(given)
        call, failure = StepCall(given, {}, backend.generators()), None
        self.new_variables, self.is_in_step = [], True
        try:
            call.logs = backend.execute(given)
        except Exception as error:
            self.raised = Raised(id(error), [given])
            if not backend.may_come_from_nan(error):
                self._window = None
                with debug.tolerate():  # the steps before it may be the reason, if their state can still be read
                    backend.read(backend.variables.all[0])
                    self._window = window
                if self._window is None:
                    self.raised = Raised(id(error), [*(earlier.given for earlier in window.calls), given], window.start)
                raise
            failure = error
        except BaseException:
            self._window = None  # an interrupted step leaves no state that is worth a check
            raise
        finally:
            self.is_in_step = False
        window.calls.append(call)
        if failure is None:
            self.last_given = given
        if self.new_variables or failure or len(window.calls) >= self._longest or time.perf_counter() > window.deadline:
            with self._checking():
                if self.new_variables:
                    backend.add_variables(self.new_variables, window.start)
                if (logs := self._close(failure)) is not None:
                    return logs
        if failure is not None:
            raise failure
        return call.logs

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        self._is_checking = True
        try:
            with self.diagnoser.guard, np.errstate(all="ignore"):
                yield
        finally:
            self._is_checking = False

    def _open(self, given: Any) -> None:
        handler, progress, began = self.diagnoser.handler, self.progress, time.perf_counter()
        start = self.backend.snapshot()
        # The time to wait for a device is no cost of ours, so the least that has been seen counts.
        progress.cost = min(progress.cost, time.perf_counter() - began)
        if handler.is_following:
            loading.before_steps(self.diagnoser, self.backend, start)
        if progress.training is None and not handler.is_quiet:
            progress.training = self.session.damage.begin_training()
        cost = progress.cost + (progress.cost if progress.check_cost == math.inf else progress.check_cost)
        self._window = StepWindow(start, began + min(_COST_RATIO * cost, _MOST_SECONDS))
        self._longest = 1
        if self.data is not None and (handler.is_quiet or not self._needs_check_per_step()):
            room = max(_MOST_BYTES, sum(array.nbytes for array in start.values.values()))
            self._longest = max(1, min(_MOST_CALLS, room // max(sum(map(_bytes_of, keras.tree.flatten(given))), 1)))

    def _needs_check_per_step(self) -> bool:
        """Return whether a step may have to be dropped, or might not give the same if it were taken again."""
        code = getattr(type(self.model).train_step, "__code__", None)
        guards = has_own_step(self.model) and code is not None and tests_for_nan([(code, 0, {})])
        return self.session.policy in ("warn", "skip") or self.backend.runs_python or guards

    def _close(self, failure: Exception | None = None) -> Logs:
        """Check the window. If a step was dropped, return the logs that stand for it."""
        window, self._window = self._window, None
        if window is None or not window.calls:
            return None
        backend, diagnoser, logs = self.backend, self.diagnoser, window.calls[-1].logs
        symptom, bad, began = None, None, time.perf_counter()
        if not diagnoser.handler.is_quiet:
            symptom = state.symptom_of_error(failure) if failure else state.symptom_of(backend, window.start, logs)
            if symptom is None or (symptom.harmless and diagnoser.handler.is_lenient):
                symptom = None if (bad := diagnoser.examine(self, window)) is None else bad.symptom
        if symptom is None:
            diagnoser.count(self, window.start, None, window.calls)
            self._good_logs = logs
            self.progress.check_cost = min(self.progress.check_cost, time.perf_counter() - began)
            return None
        if (later := diagnoser.handle(self, window, symptom, bad)) is None:
            return None
        logs = self._good_logs or logs or {"loss": math.nan}
        for batch in later:
            self._window = StepWindow(backend.snapshot(), 0.0)
            self._window.calls.append(call := StepCall(backend.join(batch), backend.step(batch), None))
            logs = self._close() or call.logs
        return logs


def _bytes_of(tensor: Any) -> int:
    return getattr(tensor, "nbytes", 0) or 4 * math.prod(size or 1 for size in getattr(tensor, "shape", ()))
