"""What happens once a check has failed: the diagnosis, and then whatever the run's policy says.

The code for the diagnosis is imported at the first fault, so that a healthy run does not wait for it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import keras

from firstfault._base import linux
from firstfault._base.crash_log import pause_hang_timer
from firstfault._base.errors import Fault
from firstfault._base.findings import Finding
from firstfault._diagnosis.loop_context import LoopContextLog
from firstfault._diagnosis.policy.handler import Action, FaultHandler, Incident
from firstfault._diagnosis.search import run_context
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.keras.backends.base import Snapshot
from firstfault._integrations.keras.checks import clips, state
from firstfault._integrations.keras.checks.aggregations import AggregationWatch
from firstfault._integrations.keras.checks.history import Progress
from firstfault._integrations.keras.step_window import BadStep, StepWindow, Taken
from firstfault._runtime.damage import FINITE_DAMAGE

if TYPE_CHECKING:
    from firstfault._integrations.keras.training import Training
    from firstfault._runtime.session import Session

_MOST_PROBES = 4
_SMALL = 16 << 20  # bytes
# As for PyTorch's GradScaler: below 1, the scale is not what makes a gradient overflow.
_TINY_SCALE, _MANY = 2.0**-6, 20


class Diagnoser:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.steps = 0
        self.has_trained = False
        self.handler = FaultHandler(session)
        self.broken = False
        self.landmarks = LoopContextLog()
        self.aggregations = AggregationWatch(self)
        self._progress: weakref.WeakKeyDictionary[Any, Progress] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    @property
    def resting(self) -> bool:
        """Whether this thread is to report nothing."""
        return self.handler.is_quiet

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Fault:
            raise
        except Exception as failure:
            self.broken = self.handler.disabled = True
            self.session.failed(f"keras after step {self.steps}", failure, blind=True)

    def progress_of(self, model: Any) -> Progress:
        return self._progress.get(model) or self._progress.setdefault(model, Progress())

    def has_room(self, model: Any) -> bool:
        """A check takes one copy of the weights and of two moments, and a diagnosis takes two more."""
        progress = self.progress_of(model)
        if progress.has_room is None and (size := 4 * sum(math.prod(each.shape) for each in model.weights)):
            progress.has_room = size < _SMALL or 3 * 3 * size <= linux.available_bytes()
        return progress.has_room is not False

    def begin(self) -> None:
        """A call of `fit` or `train_on_batch` has come to its first step."""
        self.has_trained = True
        if (record := self.session.record("keras")) is not None:
            self.steps = max(self.steps, record.steps)
        self.landmarks.add(self.steps)

    def follow_up(self, training: Training, start: Snapshot) -> None:
        """Before some steps: tell the handler whether the model is sound, if it is waiting to hear."""
        if self.handler.is_following:
            from firstfault._integrations.keras.checks import follow_up

            follow_up.before_steps(self, training, start)
        if training.progress.training is None and not self.resting:
            training.progress.training = self.session.damage.begin_training()

    def count(self, training: Training, start: Snapshot, end: Snapshot | None, taken: list[Taken]) -> None:
        """Steps that stand. With no `end`, they led to the present state."""
        backend, progress = training.backend, training.progress
        batches = sum(backend.count(each.given) for each in taken)
        updates = state.updates_between(backend, start, end, batches)
        with self._lock:
            first, self.steps = self.steps, self.steps + updates
            backend.credit(updates)
            if (record := self.session.record("keras")) is not None:
                record.steps += updates
                record.calls += batches
        training.batches += batches
        progress.wasted = 0 if updates else progress.wasted + batches
        if taken and not progress.history.steps:
            self._describe(training, taken[0])
        if taken and not self.resting and (found := progress.add(backend, start, taken, first, updates)):
            self.handler.note(run_context.blow_up(found, training.place))

    def convict(
        self, training: Training, stretch: StepWindow, symptom: Symptom, culprit: BadStep | None
    ) -> list[Any] | None:
        """If the step is dropped, the batches that came after it. Raises if the run is to stop."""
        from firstfault._integrations.keras.diagnose import investigation

        backend, end = training.backend, training.backend.snapshot()
        finding = None if symptom.role == "error" else self.handler.repeated(training.place)
        if finding is None:
            try:
                with pause_hang_timer():
                    trying = self.handler.is_lenient and not self.handler.would_stop(training.place)
                    culprit = culprit or stretch.first_bad(backend, symptom, trying=trying)
                if culprit is None:
                    finding = investigation.unlocated(training, stretch, symptom, self.steps)
                else:
                    self.count(training, stretch.start, culprit.before, culprit.earlier)
                    finding = investigation.explain(training, culprit, self.steps)
                    if (
                        symptom.role == "clip"
                        and not culprit.earlier
                        and (unseen := training.progress.last_checked) > 1
                    ):
                        finding.notes.append(
                            f"the {unseen} steps before it were not run again, and may have overflowed"
                        )
            finally:
                backend.restore(end)
            if symptom.role == "error" and finding.confidence != "reproduced":
                return None
            finding = self.aggregations.blame(self._with_history(training, finding))
        else:
            culprit = None
        action = self._handle(training, finding, culprit)
        if action is Action.SKIP:
            assert culprit is not None
            training.batches += 1
            return culprit.later
        if action is Action.IGNORE and symptom.role not in ("loss", "clip"):
            self.handler.lose_track("keras", self.steps)
        rest = [culprit.batch, *culprit.later] if culprit else [each for _, each in stretch.batches(backend)]
        start = culprit.before if culprit else stretch.start
        self.count(training, start, None, [Taken(backend.join(each), {}, None) for each in rest])
        return None

    def examine(self, training: Training, stretch: StepWindow) -> BadStep | None:
        """For steps that left a valid state."""
        backend, progress, last = training.backend, training.progress, stretch.taken[-1]
        loss = state.bad_loss(backend, stretch.start, last.logs)
        if backend.variables.scalers:
            self._examine_scaling(training, stretch, loss)
        elif loss is not None and progress.probes < _MOST_PROBES:
            self._mention(training, stretch, loss, "The loss is not finite, and the model is unharmed.")
        if (culprit := clips.examine(backend, stretch, progress, self.steps)) is None:
            progress.last_checked = len(stretch.taken)
        return culprit

    def sentence_state(self, finding: Finding, *, droppable: bool, copied_to: Any = None) -> bool:
        """Hand over a load or an update that is outside `fit`. Return whether it is to be left out."""
        finding = self.aggregations.blame(finding)
        run_context.find_round_and_client(finding)
        self.session.record("keras")
        incident = Incident(finding, droppable=droppable, copied=copied_to is not None)
        if copied_to is not None:
            self._describe_model(incident, copied_to)
        if (action := self.handler.handle(incident)) is Action.IGNORE:
            self.handler.lose_track("keras", self.steps)
        return action is Action.SKIP

    def _describe(self, training: Training, taken: Taken) -> None:
        facts, backend = self.session.metadata, training.backend
        parameters = backend.variables.parameters
        facts.attach(training.progress.history, [each.path for each in parameters], parameters)
        first = backend.split(taken.given)[0]
        inputs = keras.tree.flatten(first[0] if isinstance(first, tuple | list) else first)
        facts.inputs(each for each in inputs if hasattr(each, "shape") and hasattr(each, "dtype"))
        x = keras.tree.flatten(training.data[0])[0] if training.data else None
        if shape := getattr(x, "shape", None):
            facts.dataset(type(x).__name__, int(shape[0]))

    def _handle(self, training: Training, finding: Finding, culprit: BadStep | None) -> Action:
        from firstfault._integrations.keras.capsule.keep import keep_capsule
        from firstfault._integrations.keras.diagnose.checkpoint import save_last_good

        backend, progress = training.backend, training.progress
        run_context.find_round_and_client(finding)
        if finding.code == "FF1209":  # the first client to run on a broken installation is not to blame
            finding.client = None
        is_curable = culprit is not None and finding.phase != "state" and finding.kind != "divergence"
        incident = Incident(finding, droppable=is_curable, place=training.place, sweeps=progress.history.sweeps)
        incident.trainings, incident.before_stop = [progress.training], backend.write_to_model
        self._describe_model(incident, training.model)
        if culprit is not None:
            finding.weights_intact = is_curable
            incident.undo = functools.partial(backend.restore, culprit.before)
            incident.save_capsule = functools.partial(keep_capsule, training, culprit, finding)
        if culprit is not None and is_curable:
            incident.save_weights = functools.partial(save_last_good, training, culprit.before)
        action = self.handler.handle(incident)
        if self.session.damage.is_muted:
            progress.restart()
        return action

    def _describe_model(self, incident: Incident, model: Any) -> None:
        from firstfault._integrations.keras.checks.follow_up import DamagedModel

        incident.model = DamagedModel(model, self.steps, needs_load=incident.finding.code in FINITE_DAMAGE)
        incident.is_repaired = incident.model.is_repaired

    def _with_history(self, training: Training, fault: Finding) -> Finding:
        if not run_context.may_follow_divergence(fault):
            return fault
        if (finding := training.progress.divergence(fault, training.place)) is None or finding.step is None:
            return fault
        finding.context = self.landmarks.context_at(finding.step, fault.context)
        return finding

    def _examine_scaling(self, training: Training, stretch: StepWindow, loss: Symptom | None) -> None:
        """Skipping a few steps is how a loss scaler finds its scale, and skipping all of them is a fault."""
        backend, progress = training.backend, training.progress
        if loss is not None and loss.stats.nan and progress.probes < _MOST_PROBES:
            self._mention(training, stretch, loss, "The loss scaler skipped a step whose loss was NaN.")
        scales = [state.number(backend, backend.value(each.dynamic_scale)) for each in backend.variables.scalers]
        batches = sum(backend.count(each.given) for each in stretch.taken)
        updates = state.updates_between(backend, stretch.start, None, batches)
        wasted = batches - updates if updates else progress.wasted + batches
        training.last_skipped = None if updates or progress.has_updated else stretch.taken[-1]
        progress.has_updated |= updates > 0
        if progress.has_stalled or wasted < _MANY or min(scales) > _TINY_SCALE:
            return
        progress.has_stalled = True
        from firstfault._integrations.keras.diagnose.scaling import explain_skips

        finding = explain_skips(training, stretch.taken[-1], wasted, self.steps + updates, _TINY_SCALE)
        self._handle(training, finding, None)

    def end_fit(self, training: Training) -> None:
        """Report a `fit` in which the loss scaler has skipped every step."""
        if training.last_skipped is None or training.progress.has_stalled or self.resting:
            return
        from firstfault._integrations.keras.diagnose.scaling import explain_skips

        training.backend.read_from_model()
        finding = explain_skips(training, training.last_skipped, training.progress.wasted, self.steps, _TINY_SCALE)
        if finding.confidence == "reproduced":
            training.progress.has_stalled = True
            self._handle(training, finding, None)
        else:
            self.handler.note(finding)

    def _mention(self, training: Training, stretch: StepWindow, loss: Symptom, why: str) -> None:
        from firstfault._integrations.keras.diagnose import investigation

        backend, end = training.backend, training.backend.snapshot()
        training.progress.probes += 1
        try:
            with pause_hang_timer():
                culprit = stretch.first_bad_loss(backend, loss)
            if culprit is None:
                finding = investigation.unlocated(training, stretch, loss, self.steps)
            else:
                updates = state.updates_between(backend, stretch.start, culprit.before, len(culprit.earlier))
                finding = investigation.explain(training, culprit, self.steps + updates)
        finally:
            backend.restore(end)
        if self.handler.is_lenient and (told := self._with_history(training, finding)) is not finding:
            run_context.find_round_and_client(told := self.aggregations.blame(told))
            incident = Incident(told, harmless=True, place=training.place, sweeps=training.progress.history.sweeps)
            incident.before_stop = backend.write_to_model
            self.handler.handle(incident)
        else:
            self.handler.note(finding, why)
