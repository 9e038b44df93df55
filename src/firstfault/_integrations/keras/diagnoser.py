"""Counts Keras's steps and, once a check has failed, has the step diagnosed and applies the run's policy."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from firstfault._base import linux
from firstfault._base.crash_log import pause_hang_timer
from firstfault._base.findings import Finding
from firstfault._diagnosis.handwritten.trainings import TrainingLog
from firstfault._diagnosis.loop_context import LoopContextLog
from firstfault._diagnosis.policy.handler import Action, FaultHandler, Incident
from firstfault._diagnosis.randomness import HostState
from firstfault._diagnosis.search import run_context
from firstfault._diagnosis.search.symptom import Symptom, is_scale_hopeless
from firstfault._integrations.keras.backends.base import Snapshot
from firstfault._integrations.keras.checks import clips, state
from firstfault._integrations.keras.checks.history import ModelProgress
from firstfault._integrations.keras.checks.loading import DamagedModel
from firstfault._integrations.keras.step_window import BadStep, StepCall, StepWindow
from firstfault._runtime.damage import FINITE_DAMAGE
from firstfault._runtime.deletions import MOST_EXAMINED
from firstfault._runtime.guard import guard

if TYPE_CHECKING:
    from firstfault._integrations.keras.training import Training
    from firstfault._runtime.session import Session

_MOST_PROBES = 4
_SMALL = 16 << 20  # bytes


class _BatchNorms(threading.local):
    """Holds the batch norms that a PyTorch loop of the program's own has trained since its last update."""

    def __init__(self) -> None:
        self.trained: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()  # earlier statistics
        self.skips = 0  # of the session, before the first of them


class Diagnoser:
    """Holds what one session knows of its Keras models, and hands their faults to the `FaultHandler`."""

    def __init__(self, session: Session) -> None:
        self.session, self.handler = session, FaultHandler(session)
        self.steps = 0
        self.has_trained = self.has_failed = False
        self.guard = guard(
            lambda: f"keras after step {self.steps}",
            disable=self._disable,
            blind=True,
            framework="keras",
            session=session,
        )
        self.loop_contexts, self.trainings, self.batch_norms = LoopContextLog(), TrainingLog(session), _BatchNorms()
        self._progress: weakref.WeakKeyDictionary[Any, ModelProgress] = weakref.WeakKeyDictionary()
        self._lock, self.dropping = threading.Lock(), threading.Lock()
        self.dropped: set[bytes] = set()  # the samples of PyDatasets, so that each counts once however often it comes
        self._early = 0  # exceptions that were examined before a deletion

    def progress_of(self, model: Any) -> ModelProgress:
        """Return the model's progress, which lasts from one call of `fit` to the next."""
        return self._progress.get(model) or self._progress.setdefault(model, ModelProgress())

    def has_room(self, model: Any) -> bool:
        """Return whether the host can hold three copies of the weights and two moments, as a diagnosis needs."""
        progress = self.progress_of(model)
        if progress.has_room is None and (size := 4 * sum(math.prod(weight.shape) for weight in model.weights)):
            progress.has_room = size < _SMALL or 3 * 3 * size <= linux.available_bytes()
        return progress.has_room is not False

    def begin(self) -> None:
        """Note that a call of `fit` or `train_on_batch` has come to its first step."""
        self.has_trained = True
        if (log := self.session.record("keras")) is not None:
            self.steps = max(self.steps, log.steps)
        self.loop_contexts.add(self.steps)

    def count(self, training: Training, start: Snapshot, end: Snapshot | None, calls: list[StepCall]) -> None:
        """Count steps that stand, and add them to the history. With no `end`, they led to the present state."""
        backend, progress = training.backend, training.progress
        batches = sum(backend.count(call.given) for call in calls)
        updates = state.updates_between(backend, start, end, batches)
        with self._lock:
            first, self.steps = self.steps, self.steps + updates
            backend.credit(updates)
            if (log := self.session.record("keras")) is not None:
                log.steps += updates
                log.calls += batches
        training.batches += batches
        progress.wasted = 0 if updates else progress.wasted + batches
        if calls and not progress.history.steps:
            self._add_metadata(training, calls[0])
        if calls and not self.handler.is_quiet and (found := progress.add(backend, start, calls, first, updates)):
            self.handler.note(run_context.blow_up(found, training.place))

    def examine(self, training: Training, window: StepWindow) -> BadStep | None:
        """Look for trouble in steps that left a valid state, and return the one in which a clip overflowed."""
        backend, progress = training.backend, training.progress
        loss = state.bad_loss(backend, window.start, window.calls[-1].logs)
        if backend.variables.scalers:
            self._examine_scaling(training, window, loss)
        elif loss is not None and progress.probes < _MOST_PROBES:
            self._report_loss(training, window, loss, "The loss is not finite, and the model is unharmed.")
        if (bad := clips.examine(backend, window, progress, self.steps)) is None:
            progress.last_checked = len(window.calls)
        return bad

    def handle(self, training: Training, window: StepWindow, symptom: Symptom, bad: BadStep | None) -> list[Any] | None:
        """Diagnose a fault and apply the policy, which may raise. If the step is dropped, return the later batches."""
        from firstfault._integrations.keras.diagnose import investigation

        backend, end = training.backend, training.backend.snapshot()
        finding = None if symptom.role == "error" else self.handler.repeated(training.place)
        if finding is None:
            try:
                with pause_hang_timer():
                    trying = self.handler.is_lenient and not self.handler.would_stop(training.place)
                    bad = bad or window.first_bad(backend, symptom, trying=trying)
                if bad is None:
                    finding = investigation.explain_window(training, window, symptom, self.steps)
                else:
                    self.count(training, window.start, bad.before, bad.earlier)
                    finding, unseen = investigation.explain(training, bad, self.steps), training.progress.last_checked
                    if symptom.role == "clip" and not bad.earlier and unseen > 1:
                        finding.notes.append(f"the {unseen} earlier steps were not run again, and may have overflowed")
            finally:
                backend.restore(end)
            if symptom.role == "error" and finding.confidence != "reproduced":
                if bad is None:
                    self.count(training, window.start, None, window.calls[:-1])
                elif training.raised is not None:
                    training.raised.calls, training.raised.before = [backend.join(bad.batch)], bad.before
                return None
            finding = self.trainings.blame(self._with_history(training, finding))
        else:
            bad = None
        action = self._apply_policy(training, finding, bad)
        if action is Action.SKIP:
            assert bad is not None
            training.batches += 1
            return bad.later
        if action is Action.IGNORE and symptom.role not in ("loss", "clip"):
            self.handler.lose_track("keras", self.steps)
        rest = [bad.batch, *bad.later] if bad else [batch for _, batch in window.batches(backend)]
        calls = [StepCall(backend.join(batch), {}, None) for batch in rest]
        self.count(training, bad.before if bad else window.start, None, calls)
        return None

    def handle_outside_fit(self, finding: Finding, *, droppable: bool, copied_to: Any = None) -> bool:
        """Apply the policy to a load, or to an update in the program's own loop. Return whether to leave it out."""
        run_context.find_round_and_client(finding := self.trainings.blame(finding))
        self.session.record("keras")
        incident = Incident(finding, droppable=droppable, copied=copied_to is not None)
        if copied_to is not None:
            self._add_model(incident, copied_to)
        if (action := self.handler.handle(incident)) is Action.IGNORE:
            self.handler.lose_track("keras", self.steps)
        return action is Action.SKIP

    def explain_exception(self, training: Training, error: BaseException) -> None:
        """Report the uncaught exception that has ended this call, if the batch causes it."""
        incident = training.early.pop() if training.early else self._incident_of(training, error)
        if incident is not None and not (self.handler.is_quiet or self.session.has_fatal_fault):
            self.session.record("keras")
            run_context.find_round_and_client(incident.finding)
            with training.backend.unwatched(), np.errstate(all="ignore"):
                self.handler.handle(incident)

    def examine_early(self, training: Training, error: Exception) -> None:
        """Find the sample while its files exist, and keep the answer in case nothing catches the exception."""
        given = [training.data[0], training.arguments.get("validation_data")] if training.data else []
        is_in_memory = all(leaf is None or hasattr(leaf, "shape") for leaf in keras.tree.flatten(given))
        if not (is_in_memory or training.early) and self._early < MOST_EXAMINED:
            self._early, host = self._early + 1, HostState.now()
            training.early.append(None)  # first, as the experiments delete folders too
            try:
                training.early[0] = self._incident_of(training, error)
            finally:
                host.restore()

    def _incident_of(self, training: Training, error: BaseException) -> Incident | None:
        if self.handler.is_quiet or self.session.has_fatal_fault or not training.model.compiled:
            return None
        from firstfault._integrations.keras.diagnose import uncaught

        training.make_backend()
        with training.backend.unwatched(), np.errstate(all="ignore"), pause_hang_timer():
            return uncaught.incident_of(training, error)

    def end_fit(self, training: Training) -> None:
        """Report a `fit` in which the loss scaler has skipped every step."""
        if training.last_skipped is None or training.progress.has_stalled or self.handler.is_quiet:
            return
        from firstfault._integrations.keras.diagnose import investigation

        training.backend.read_from_model()
        finding = investigation.explain_skips(training, training.last_skipped, training.progress.wasted, self.steps)
        if finding.confidence == "reproduced":
            training.progress.has_stalled = True
            self._apply_policy(training, finding, None)
        else:
            self.handler.note(finding)

    def _disable(self) -> None:
        self.has_failed = self.handler.disabled = True

    def _add_metadata(self, training: Training, call: StepCall) -> None:
        metadata, parameters = self.session.metadata, training.backend.variables.parameters
        metadata.attach(training.progress.history, [parameter.path for parameter in parameters], parameters)
        first = training.backend.split(call.given)[0]
        inputs = keras.tree.flatten(first[0] if isinstance(first, tuple | list) else first)
        metadata.inputs(tensor for tensor in inputs if hasattr(tensor, "shape") and hasattr(tensor, "dtype"))
        x = keras.tree.flatten(training.data[0])[0] if training.data else None
        if shape := getattr(x, "shape", None):
            metadata.dataset(type(x).__name__, int(shape[0]))

    def _apply_policy(self, training: Training, finding: Finding, bad: BadStep | None) -> Action:
        from firstfault._integrations.keras.capsule.keep import keep_capsule
        from firstfault._integrations.keras.diagnose.checkpoint import save_last_good

        backend, progress = training.backend, training.progress
        run_context.find_round_and_client(finding)
        if finding.code == "FF1209":  # the first client to run on a broken installation is not to blame
            finding.client = None
        is_curable = bad is not None and finding.phase != "state" and finding.kind != "divergence"
        incident = Incident(finding, droppable=is_curable, place=training.place, sweeps=progress.history.sweeps)
        incident.trainings, incident.before_stop = [progress.training], backend.write_to_model
        self._add_model(incident, training.model)
        if bad is not None:
            finding.weights_intact = is_curable
            incident.undo = functools.partial(backend.restore, bad.before)
            incident.save_capsule = functools.partial(keep_capsule, training, bad, finding)
        if bad is not None and is_curable:
            incident.save_weights = functools.partial(save_last_good, self.session, backend, bad.before)
        action = self.handler.handle(incident)
        if self.session.damage.is_muted:
            progress.restart()
        return action

    def _add_model(self, incident: Incident, model: Any) -> None:
        incident.model = damaged = DamagedModel(model, self.steps, needs_load=incident.finding.code in FINITE_DAMAGE)
        incident.is_repaired = lambda: damaged.was_sound

    def _with_history(self, training: Training, fault: Finding) -> Finding:
        finding = run_context.with_divergence(fault, training.progress.histories, training.place)
        if finding is not fault and finding.step is not None:
            finding.context = self.loop_contexts.context_at(finding.step, fault.context)
        return finding

    def _examine_scaling(self, training: Training, window: StepWindow, loss: Symptom | None) -> None:
        """Report a loss scaler that skips every step. Skipping a few is how it finds its scale."""
        backend, progress = training.backend, training.progress
        if loss is not None and loss.stats.nan and progress.probes < _MOST_PROBES:
            self._report_loss(training, window, loss, "The loss scaler skipped a step whose loss was NaN.")
        scale = min(backend.number(backend.value(scaler.dynamic_scale)) for scaler in backend.variables.scalers)
        batches = sum(backend.count(call.given) for call in window.calls)
        updates = state.updates_between(backend, window.start, None, batches)
        wasted = batches - updates if updates else progress.wasted + batches
        training.last_skipped = None if updates or progress.has_updated else window.calls[-1]
        progress.has_updated |= updates > 0
        if not progress.has_stalled and is_scale_hopeless(wasted, scale):
            from firstfault._integrations.keras.diagnose import investigation

            progress.has_stalled = True
            finding = investigation.explain_skips(training, window.calls[-1], wasted, self.steps + updates)
            self._apply_policy(training, finding, None)

    def _report_loss(self, training: Training, window: StepWindow, loss: Symptom, why: str) -> None:
        """Diagnose a bad loss that has harmed nothing, and report it as a finding unless the run has diverged."""
        from firstfault._integrations.keras.diagnose import investigation

        backend, end = training.backend, training.backend.snapshot()
        training.progress.probes += 1
        try:
            with pause_hang_timer():
                bad = window.first_bad_loss(backend, loss)
            if bad is None:
                finding = investigation.explain_window(training, window, loss, self.steps)
            else:
                updates = state.updates_between(backend, window.start, bad.before, len(bad.earlier))
                finding = investigation.explain(training, bad, self.steps + updates)
        finally:
            backend.restore(end)
        if self.handler.is_lenient and (diverged := self._with_history(training, finding)) is not finding:
            run_context.find_round_and_client(diverged := self.trainings.blame(diverged))
            incident = Incident(diverged, harmless=True, place=training.place, sweeps=training.progress.history.sweeps)
            incident.before_stop = backend.write_to_model
            self.handler.handle(incident)
        else:
            self.handler.note(finding, why)
