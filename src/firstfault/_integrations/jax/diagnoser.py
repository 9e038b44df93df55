"""Has a failed check diagnosed, and gives the finding to the fault handler.

The code for the diagnosis is imported at the first fault, so that a healthy run does not wait for it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from firstfault import _native
from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule.keep import keep
from firstfault._diagnosis.policy.handler import Action, FaultHandler, Incident
from firstfault._diagnosis.policy.last_good import save_arrays
from firstfault._diagnosis.search import run_context
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._diagnosis.search.zero_gradients import ClipReplays
from firstfault._integrations.jax import checks
from firstfault._integrations.jax.calls import Call
from firstfault._integrations.jax.steps import Step
from firstfault._runtime.session import Session

_MOST_HARMLESS = 4
_ENDLESS = 50


@dataclass
class JaxProgress(run_context.Progress):
    """Adds what decides when a jitted step is replayed."""

    replays: ClipReplays = field(default_factory=ClipReplays)
    is_still: bool = False  # some of its state did not move in the latest step
    has_warned: bool = False  # that all of its steps are wasted


class DamagedRun:
    """Stands for damaged weights. In JAX they belong to no object, and are known only by the steps that take them."""

    newest: Callable[[], Any] | None = None  # a weak reference to one of them, as the latest update made it


class Diagnoser:
    """Keeps each step's history, and reports the symptoms that the watcher has confirmed."""

    def __init__(self, session: Session) -> None:
        self.session, self.handler = session, FaultHandler(session)
        self._harmless = 0  # bad results that harmed nothing
        self._progress: weakref.WeakKeyDictionary[Step, JaxProgress] = weakref.WeakKeyDictionary()

    def add_loss(self, call: Call, loss: _native.Stats | None) -> None:
        """Add a healthy step's loss to its history, and warn if the run is blowing up."""
        if loss is not None and not loss.bad and (found := self._progress_of(call).add_loss(call.number, loss.max)):
            self.handler.note(run_context.blow_up(found, call.place))

    def blow_up(self, call: Call) -> None:
        """Warn that the run is blowing up, as this step's loss has revealed."""
        if found := self._progress_of(call).history.diverged([]):
            self.handler.note(run_context.blow_up(found, call.place))

    def leave_to_native(self, call: Call) -> None:
        """Have the next calls of an ordinary step checked in C++, unless some of its weights are not moving."""
        if not (progress := self._progress_of(call)).wasted and not progress.is_still:
            call.step.leave_to_native(progress.history)

    def count_wasted(self, call: Call, symptom: Symptom | None) -> None:
        """Count the steps in a row that gave no usable weights, and warn if there are many. A few are healthy."""
        progress = self._progress_of(call)
        if symptom is None and not checks.changed_nothing(call):
            progress.wasted = 0
            call.record.note_update()
        else:
            progress.wasted = 1 + (progress.wasted or call.record.dropped_before)
        if progress.wasted < _ENDLESS or progress.has_warned:
            return
        from firstfault._integrations.jax.diagnose.investigation import dropped_gradient

        progress.has_warned = True
        finding = dropped_gradient(call) if symptom is None else _investigate(call, symptom, thorough=False)
        if finding is not None:
            why = f"{_ENDLESS} steps in a row have given no usable weights, so the model is not learning."
            self.handler.note(finding, why)

    def examine_clip(self, call: Call, **how: Any) -> bool:
        """Replay a step whose gradients seem to be 0 to see if a clip overflowed. Return whether to drop it."""
        if not call.step.clipped_state:
            return False
        progress, still = self._progress_of(call), checks.standing_still(call)
        progress.is_still, replays = bool(still), progress.replays
        if not replays.is_due(still, call.number):
            return False
        from firstfault._integrations.jax.diagnose.investigation import overflowing_clip

        if (finding := overflowing_clip(call)) is None or self.session.rule_for(finding) is not None:
            replays.found_nothing(call.number)
        if finding is None:
            return False
        replays.note_onset(finding)
        return self._handle(call, Incident(finding, **how), finding) is Action.SKIP

    def report(self, call: Call, symptom: Symptom, *, inferred: bool = False, **how: Any) -> bool:
        """Hand a fault to the handler. Return whether the step is to be dropped. Raises if the run is to stop."""
        seen = None
        if (finding := self.handler.repeated(call.place)) is None:
            finding = self._with_history(call, seen := _investigate(call, symptom))
            seen = seen if seen.confidence == "reproduced" else None
            if inferred:
                finding.confidence = "inferred"
                finding.notes.append("other steps were healthy between this one and the one that was given bad weights")
        action = self._handle(call, Incident(finding, copied=symptom.inherited, **how), seen)
        if action is Action.IGNORE and symptom.role != "loss":
            self.handler.lose_track("jax", call.number)
        return action is Action.SKIP

    def gave_up(self, call: Call, symptom: Symptom) -> None:
        """Tell the handler that the program has left its training loop at this step's results."""
        self.session.record("jax")
        finding = self._with_history(call, _investigate(call, symptom))
        self.handler.gave_up(Incident(finding, place=call.place, trainings=[call.training]))

    def report_harmless(self, call: Call, symptom: Symptom) -> None:
        """Report a bad result that harms nothing."""
        self._harmless += 1
        if self._harmless > _MOST_HARMLESS:
            return
        if symptom.harmless and self.handler.is_lenient:
            self.handler.handle(Incident(self._with_history(call, _investigate(call, symptom)), harmless=True))
        else:
            finding = _investigate(call, symptom, thorough=False)
            self.handler.note(finding, "A step's result was not finite, and no later step used it.")

    def _handle(self, call: Call, incident: Incident, reproduced: Finding | None) -> Action:
        def write(folder: Path) -> None:
            from firstfault._integrations.jax.capsule import save

            assert reproduced is not None
            save.write(folder, self.session, call, reproduced, incident.finding is not reproduced)

        self.session.record("jax")
        incident.place, incident.model, incident.trainings = call.place, DamagedRun(), [call.training]
        incident.save_capsule = None if reproduced is None else functools.partial(keep, self.session, write)
        if not incident.copied and call.is_whole:
            kept = [(state.name, call.arguments[state.argument]) for state in call.step.checked]
            incident.save_weights = functools.partial(save_arrays, self.session, kept)
        action = self.handler.handle(incident)
        if self.session.damage.is_muted:
            self._progress.pop(call.step, None)  # a later fault is not the doing of the steps so far
            call.step.alert()
        return action

    def _progress_of(self, call: Call) -> JaxProgress:
        """Return the progress of this call's step, after adding the step to the session's metadata if it is new."""
        if (progress := self._progress.get(step := call.step)) is None:
            progress, metadata = self._progress.setdefault(step, JaxProgress()), self.session.metadata
            if step.flows.has_backward:
                avals = [step.avals[weight.argument] for weight in step.weights]
                metadata.attach(progress.history, [weight.name for weight in step.weights], avals)
                state = {*step.carried.values(), *step.gradients.values()}
                metadata.inputs(aval for at, aval in enumerate(step.avals) if at not in state and aval.shape)
        return progress

    def _with_history(self, call: Call, fault: Finding) -> Finding:
        return run_context.with_divergence(fault, [self._progress_of(call).history], call.place)


def _investigate(call: Call, symptom: Symptom, *, thorough: bool = True) -> Finding:
    from firstfault._integrations.jax.diagnose.investigation import investigate

    return investigate(call, symptom, thorough=thorough)
