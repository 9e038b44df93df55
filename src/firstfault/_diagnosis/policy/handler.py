"""Applies the run's policy to a diagnosed fault."""

from __future__ import annotations

import contextlib
import enum
import functools
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from firstfault._base.crash_log import pause_hang_timer
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.policy import ending
from firstfault._runtime.damage import Damage, Signs

if TYPE_CHECKING:
    from firstfault._runtime.session import CaughtError, Session

# These say only that a stored value was already bad.
_ALREADY_BAD = ("FF0502", "FF0503", "FF0504", "FF0603", "FF0604")
_FREE_DIAGNOSES, _SHARE_OF_TIME = 3, 0.02
_SOUND_MODEL = "The model is unharmed."


class Action(enum.Enum):
    """Says what the integration is to do next. To stop the run, the handler raises."""

    IGNORE = enum.auto()  # a rule of the user's accepts the fault
    GO_ON = enum.auto()  # take the step as the program would
    SKIP = enum.auto()  # drop the step


@dataclass
class Incident:
    """Holds a diagnosed fault, with what its integration knows of the step and can do about it."""

    finding: Finding
    harmless: bool = False  # only a loss or an output is bad
    droppable: bool = False
    fatal: bool = False  # an exception or an exit is already ending the program
    ending: bool = False  # the program has finished, so there is nothing to stop
    copied: bool = False  # the weights come from a load or an average, not from a step
    final: bool = False  # no program can deal with it, as with a federation's own faults

    place: Place | None = None  # where the model is trained, if not here
    built_at: Place | None = None  # where its optimizer was made
    sweeps: bool = False  # its learning rate is rising as in a range test
    model: Any = None  # for `Damage`, as is the next
    is_repaired: Callable[[], bool] = bool
    trainings: Iterable[int | None] = ()  # the model's numbers from `DamageLog.begin_training`

    undo: Callable[[], None] | None = None  # puts back what the step has already changed
    before_stop: Callable[[], None] | None = None
    save_capsule: Callable[[], None] | None = None
    save_weights: Callable[[], None] | None = None
    weights_first: bool = False  # the capsule can then link to their file
    saving: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


class FaultHandler:
    """Stops the run, skips the step or lets the program go on, for one integration."""

    def __init__(self, session: Session, on_fault: Callable[[Finding], None] | None = None) -> None:
        """Make a handler. It calls `on_fault` just before a stop, when nothing more is to be reported."""
        self.session, self._on_fault = session, on_fault
        self.disabled = False
        self._spent = 0.0  # seconds, on damage that the program was left to deal with
        self._diagnosing_since: float | None = None

    @property
    def is_quiet(self) -> bool:
        """Return whether this thread is to report nothing for now."""
        return self.disabled or self.session.damage.is_muted

    @property
    def is_following(self) -> bool:
        """Return whether the integration is to tell of each step, through `follow_up`."""
        return bool(self.session.damage.open) and not self.disabled

    @property
    def is_lenient(self) -> bool:
        """Return whether a bad value that harms nothing is only a finding."""
        return self.session.policy == "auto"

    def handle(self, incident: Incident) -> Action:
        """Apply the policy. Raises if the run is to stop."""
        session, finding = self.session, incident.finding
        if session.ignores(finding):
            return Action.IGNORE
        self.keep_sample(finding)
        caught = session.caught_errors.get(threading.get_ident())
        if caught is not None and finding.kind == "exception" and incident.fatal:
            self._leave_to_server(incident, caught)
            return Action.GO_ON
        if self.is_lenient and not (incident.fatal or incident.final) and self._lets_go_on(incident):
            return Action.GO_ON
        skips, goes_on = session.may_skip and incident.droppable, session.policy == "warn"
        if incident.undo is not None and goes_on:
            finding.weights_intact = False
        elif incident.undo is not None:
            incident.undo()
        with pause_hang_timer(), incident.saving():
            if not (skips or goes_on):
                self._save(incident, capsule=not session.has_fault, before_weights=incident.before_stop)
                self._wait_for_writers(fatal=incident.fatal)
            elif not session.has_fault:
                self._save_capsule(incident)
        if skips:
            session.skipped(finding)
            return Action.SKIP
        self._fault(finding, fatal=incident.fatal, has_ended=incident.ending)
        return Action.GO_ON

    def note(self, finding: Finding, why: str = "") -> None:
        """Report something that stops nothing, unless `--fail-on` names it."""
        session = self.session
        if session.rule_for(finding) is not None or (finding.code in _ALREADY_BAD and session.damage.open):
            return
        if session.fails_on(finding):
            self.handle(Incident(finding, final=True))
        else:
            self.keep_sample(finding)
            session.finding(finding, why)

    def keep_sample(self, finding: Finding, *, is_final: bool = False) -> None:
        """Write the files of the sample that the finding blames, if it blames one."""
        if finding.blamed is not None:
            from firstfault._diagnosis.samples.keeping import keep

            with pause_hang_timer():
                keep(self.session, finding, is_final=is_final)

    def would_stop(self, place: Place, built_at: Place | None = None, *, sweeps: bool = False) -> bool:
        """Return whether a step that damages the model that is trained here is sure to end the run."""
        if not self.is_lenient:
            return self.session.policy == "stop"
        from firstfault._diagnosis.policy.signs import signs_at

        return not signs_at(place, built_at, sweeps=sweeps)

    def lose_track(self, framework: str, step: int) -> None:
        """Report nothing more, as a fault that the user accepted has reached the weights."""
        self.disabled = True
        self.session.unwatched(
            f"{framework} after step {step} (an ignored fault reached the weights)",
            "ignored-fault",
            framework=framework,
        )

    def repeated(self, place: Place) -> Finding | None:
        """Return an earlier finding to use in place of a diagnosis, if this loop has damaged many models.

        A search may have hundreds of trials that diverge.
        """
        alike = [
            damage for damage in self.session.damage.past if damage.place.stack == place.stack and not damage.gave_up
        ]
        if len(alike) >= _FREE_DIAGNOSES and self._spent > _SHARE_OF_TIME * (time.time() - self.session.started):
            return alike[-1].finding
        self._diagnosing_since = time.monotonic()
        return None

    def gave_up(self, incident: Incident) -> None:
        """Note that the program is leaving its training loop at a bad value. It is a fault unless it trains on."""
        from firstfault._diagnosis.policy.signs import signs_at

        finding, place = incident.finding, incident.place or Place.here()
        if self.session.ignores(finding):
            return
        finding.notes.insert(0, "the program saw the value, and left its training loop")
        finding.ended_by_program = True
        self.note(finding, "The program leaves its training loop at a value that is not finite.")
        if not self.session.has_fault and not self.session.damage.past:
            with pause_hang_timer():
                self._save_capsule(incident)
        signs = signs_at(place, incident.built_at, sweeps=incident.sweeps)
        self._follow(Damage(finding, place, signs, gave_up=True), incident)

    def damages(self, kind: type) -> list[Damage]:
        """Return the open damage whose `model` is of this type, newest first."""
        return [damage for damage in reversed(self.session.damage.open) if isinstance(damage.model, kind)]

    def sound_step(self, repaired: Damage | None = None) -> None:
        """Note a step of a model that is sound, or is sound again."""
        self.session.damage.sound_step(repaired)

    def damaged_step(self, damage: Damage, steps: int = 1, *, carried: bool = False) -> None:
        """Note steps of a damaged model, and stop the run once it has been trained for a long time.

        `carried` says that the program has begun a new round of training with it.
        """
        self.session.damage.muted.add(threading.get_ident())
        damage.is_carried |= carried and not damage.signs.is_search
        if damage.count(steps):
            self._stop_at_damage(damage, f"the program then trained the damaged model for {damage.steps:,} steps")

    def follow_up(self, known: Damage | None, is_sound: bool, steps: int = 1, *, carried: bool = False) -> None:
        """Note that a model is about to be trained, while `is_following`. This may stop the run.

        `known` is the damage that it has had, if any. The other arguments are those of `damaged_step`.
        """
        if known is not None and not is_sound:
            self.damaged_step(known, steps, carried=carried)
        elif is_sound or not (self.session.damage.is_muted and self.copied()):
            self.sound_step(known)

    def copied(self) -> bool:
        """Stop the run, as damaged weights have reached another model. Return False if no damage is known.

        A trial of a search may keep copies of its own model.
        """
        from firstfault._diagnosis.policy.signs import is_under_search

        if (damage := self.session.damage.source_of_copy(place := Place.here())) is None:
            return False
        if not is_under_search(place):
            where = f", at {place}" if place.location else ""
            self._stop_at_damage(damage, f"the damaged weights then reached another model{where}")
        return True

    def _leave_to_server(self, incident: Incident, caught: CaughtError) -> None:
        """Record a client's exception as a finding. The report makes it the fault if the server misses that client."""
        session, earlier = self.session, self.session.damage.saved_for
        caught.finding, incident.finding.ended_by_program = incident.finding, True
        if caught.is_training and (earlier is None or earlier.kind != "exception"):
            with pause_hang_timer(), incident.saving():
                self._save(incident)
        session.finding(incident.finding, "A client answers the server with this error.")

    def _lets_go_on(self, incident: Incident) -> bool:
        from firstfault._diagnosis.policy.program import share_a_loop
        from firstfault._diagnosis.policy.signs import signs_at

        session, finding, log = self.session, incident.finding, self.session.damage
        if session.fails_on(finding):
            return False
        place = incident.place or Place.here()
        if incident.harmless:
            # A model whose loss has diverged is ruined. While its weights are finite, the checks go on.
            has_diverged = finding.kind == "divergence"
            if has_diverged and not signs_at(place, incident.built_at, sweeps=incident.sweeps):
                return False
            self.note(finding, "" if has_diverged else _SOUND_MODEL)
            return True
        was_already_bad = finding.code in _ALREADY_BAD or (incident.copied and finding.code == "FF0002")
        is_known = any(past.finding.location == finding.location for past in log.past)
        if incident.copied and (was_already_bad or is_known or log.of_round(place)) and self.copied():
            return True
        earlier = next((past for past in reversed(log.past) if past.finding is finding), None)
        if (
            was_already_bad
            and log.past
            and not log.past[-1].gave_up
            and share_a_loop(log.past[-1].place.stack, place.stack)
        ):
            earlier = log.past[-1]
        # Weights that the program's own averaging has made invalid are a federation's fault, whatever it tests.
        is_visible = finding.kind != "silent" and (was_already_bad or not incident.copied)
        how = {"sweeps": incident.sweeps, "visible": is_visible, "copied": incident.copied}
        if not (signs := earlier.signs if earlier else signs_at(place, incident.built_at, **how)):
            return False
        if earlier is None:
            self._report_damage(incident, place, signs)
        damage = Damage(earlier.finding if earlier else finding, place, signs, incident.model, incident.is_repaired)
        damage.step = finding.step or 0
        self._follow(damage, incident)
        return True

    def _follow(self, damage: Damage, incident: Incident) -> None:
        log = self.session.damage
        log.on_exception = functools.partial(ending.at_exception, self.session)
        log.on_end = functools.partial(ending.at_end, self.session)
        log.add(damage, incident.trainings)

    def _report_damage(self, incident: Incident, place: Place, signs: Signs) -> None:
        finding = incident.finding
        finding.weights_intact = False
        with pause_hang_timer(), incident.saving():
            earlier = self.session.damage.of_round(place)  # of a round of clients, the first counts
            if not any(damage.is_trial or damage.finding.kind == "divergence" for damage in earlier):
                self._save(incident)
        self.session.finding(finding, f"The program {signs.reason}, so the run goes on.", is_damage=True)
        if self._diagnosing_since is not None:
            self._spent += time.monotonic() - self._diagnosing_since
            self._diagnosing_since = None

    def _stop_at_damage(self, damage: Damage, note: str) -> None:
        if not self.session.stopped:
            with pause_hang_timer():
                self._wait_for_writers()
            self._fault(ending.as_fault(self.session, damage, note))

    def _fault(self, finding: Finding, *, fatal: bool = False, has_ended: bool = False) -> None:
        self.disabled = True
        finding.ended_by_program |= fatal
        self.keep_sample(finding, is_final=True)
        if self._on_fault is not None:
            self._on_fault(finding)
        self.session.fault(finding, fatal=fatal, ending=has_ended)

    def _save(self, incident: Incident, capsule: bool = True, before_weights: Callable[[], None] | None = None) -> None:
        if capsule and not incident.weights_first:
            self._save_capsule(incident)
        if before_weights is not None:
            before_weights()
        self._save_weights(incident)
        if capsule and incident.weights_first:
            self._save_capsule(incident)

    def _save_capsule(self, incident: Incident) -> None:
        ending.discard_capsule(self.session)
        self.session.damage.saved_for = incident.finding
        if incident.save_capsule is not None:
            incident.save_capsule()

    def _save_weights(self, incident: Incident) -> None:
        """Save the last good weights, unless the run diverged, after which none are good."""
        if incident.save_weights is not None and self.session.capsule_limit and incident.finding.kind != "divergence":
            incident.save_weights()

    def _wait_for_writers(self, *, fatal: bool = False) -> None:
        from firstfault._runtime import background_writers

        if not fatal:  # else the program ends by its own doing, as it would have
            background_writers.wait(str(self.session.folder))
