"""What happens once a check has failed: the diagnosis, and then whatever the run's policy says.

The code for either is imported at the first fault, so that a healthy run does not wait for it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import shlex
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from firstfault import _native
from firstfault._base import isolation
from firstfault._base.findings import Finding, Phase
from firstfault._base.source import Place
from firstfault._diagnosis.loop_context import LoopContextLog
from firstfault._diagnosis.policy.handler import Action, FaultHandler, Incident
from firstfault._diagnosis.search import run_context
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch.checks.aggregations import AggregationWatch
from firstfault._integrations.torch.checks.progress import Progress
from firstfault._integrations.torch.checks.registries import Models, Optimizers
from firstfault._integrations.torch.diagnose.plan import Plan
from firstfault._integrations.torch.forking import survives_fork
from firstfault._native import Explanation
from firstfault._runtime.damage import FINITE_DAMAGE

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.buffers import BufferWatch
    from firstfault._integrations.torch.checks.checker import Sentinel
    from firstfault._integrations.torch.device.watch import DeviceWatch
    from firstfault._integrations.torch.diagnose.live import Inspection
    from firstfault._integrations.torch.distributed.peers import Peers
    from firstfault._runtime.session import Session

Result = TypeVar("Result")
_MOST_DIAGNOSED_WARNINGS = 5


@dataclass
class Case:
    """A symptom, with the plans that may reproduce it and what to say if none does."""

    seen: Finding
    ending: str
    plans: list[Plan] = field(default_factory=list)
    symptoms: list[Tensor] = field(default_factory=list)
    harmless: bool = False  # only a loss or an output is bad


@dataclass
class Verdict:
    finding: Finding
    plan: Plan | None = None
    explained: bool = True
    in_model: bool = True
    # For the capsule: the true norm of an overflowing clip, or the update that a fault was born in.
    norm: float | None = None
    update: tuple[Optimizer, Tensor, Place] | None = None
    stored: list[Tensor] = field(default_factory=list)  # the bad tensors, if they are the model's or about to be
    refined: bool = False  # their origin has been looked for outside the step
    harmless: bool = False
    repeated: bool = False  # the same has been told before, and this time there was no diagnosis


def observed(what: str, kind: str, phase: Phase, place: Place, step: int) -> Finding:
    return finding_of(Explanation("FF0002", what, ""), kind, "observed", place, phase=phase, step=step)


class Diagnoser:
    def __init__(self, session: Session, context: _native.TapeContext) -> None:
        self.session, self.context = session, context
        self.handler = FaultHandler(session, self._at_fault)
        self.has_ignored = False
        self.has_loaded = False  # weights have been loaded since an optimizer last began
        self.has_compiled = False  # the program has compiled a function, which may hold a whole step
        self.inspection: Inspection | None = None
        self.peers: Peers | None = None
        self.optimizers = Optimizers()
        self.by_hand = Progress()
        self.landmarks = LoopContextLog()
        self.aggregations = AggregationWatch(self)
        self.recent: collections.deque[Progress] = collections.deque(maxlen=4)  # also of optimizers that are gone
        self.models = Models()
        self.buffers: weakref.WeakSet[BufferWatch] = weakref.WeakSet()
        self.sentinels: weakref.WeakSet[Sentinel] = weakref.WeakSet()
        self.behind: set[DeviceWatch] = set()  # those that have put off checks, which must outlast their threads
        self.weights_moved = False  # since the check that is being read late, and no copy was kept
        self._warned_at: set[object] = set()

    @property
    def resting(self) -> bool:
        """Whether this thread is to report nothing."""
        return self.handler.is_quiet

    def settle(self) -> None:
        for each in list(self.behind):
            if each.thread is threading.current_thread() or not each.thread.is_alive():
                each.settle()

    def diagnose(self, case: Case, *, thorough: bool = True) -> Verdict:
        """Find the origin of a symptom, unless the run goes on past such ones and has been told of enough."""
        if case.harmless and self.handler.is_lenient and not self.may_warn_at(case.seen.location):
            return Verdict(case.seen, explained=False, harmless=True, repeated=True)
        if self.peers is None and self.session.damage.past and (earlier := self.handler.repeated(Place.here())):
            return Verdict(earlier, repeated=True)
        verdict = self._investigate(case, thorough)
        verdict.harmless = case.harmless
        return verdict

    def _investigate(self, case: Case, thorough: bool) -> Verdict:
        if self.inspection is not None and (live := self.inspection.finding(case.symptoms, case.ending)):
            return Verdict(live)
        earlier = [pair for watch in self.buffers for pair in watch.earlier()]
        for plan in case.plans:
            if self.peers is not None:
                self.peers.adapt(plan)
            buffers = {id(each) for module in plan.modules() for each in module.buffers()}
            plan.earlier = plan.earlier or [pair for pair in earlier if id(pair[0]) in buffers]

        def worth_more(finding: Finding) -> bool:
            return thorough and self.session.rule_for(finding) is None

        if not case.plans:
            return self._unexplained(case, "its calls were not taped")
        from firstfault._integrations.torch.diagnose.investigation import investigate

        outcome = self.apart(lambda: investigate(case.plans, case.ending, worth_more))
        if (diagnosis := outcome.result) is None:
            reason = (outcome.failure or "").removeprefix("NotReproduced: ")
            return self._unexplained(case, reason)
        if outcome.failure:
            diagnosis.finding.notes.append(f"the experiments did not finish: {outcome.failure}")
        reproducing = None if diagnosis.plan is None else case.plans[diagnosis.plan]
        return Verdict(diagnosis.finding, reproducing, in_model=diagnosis.in_model)

    def apart(self, work: Callable[[], Iterator[Result]]) -> isolation.Outcome[Result]:
        with contextlib.nullcontext() if self.peers is None else self.peers.busy():
            if torch.cuda.is_initialized():
                return isolation.run(_on_device(work, torch.cuda.current_device()), fork=False)
            return isolation.run(work, fork=survives_fork() and not _native.device_path_forced())

    def convict(
        self,
        verdict: Verdict,
        *,
        droppable: bool = False,
        intact: bool = True,
        fatal: bool = False,
        ending: bool = False,
        parameters: list[Tensor] | None = None,
    ) -> bool:
        """Hand a fault to the handler. Return whether the step is to be dropped. Raises if the run is to stop.

        `parameters` are those of the model, if it is not the one that this thread is updating or loading.
        """
        is_minor = verdict.harmless and self.handler.is_lenient and not fatal
        if verdict.repeated and is_minor:
            return False
        if not verdict.repeated:
            verdict = self._completed(verdict)
        finding, is_own = verdict.finding, True
        if not verdict.repeated:
            finding = self._with_history(finding)
            with contextlib.suppress(Exception):
                finding = self.aggregations.blame(finding, verdict.plan)
            run_context.find_round_and_client(finding)
            if self.session.trap:
                from firstfault._integrations.torch.trap.blame import refine

                finding = refine(self, finding, verdict.plan)
            intact = intact and not self.weights_moved
            finding.weights_intact = intact and finding.kind != "divergence" and finding.phase != "state"
        if self.peers is not None and not is_minor:
            ruling = self.peers.rule(finding, explained=verdict.explained)
            finding, is_own, droppable = ruling.finding, ruling.is_own, droppable and ruling.unanimous
        incident = Incident(finding, harmless=is_minor, droppable=droppable, fatal=fatal, ending=ending)
        if is_own:
            self._add_savers(incident, verdict)
        if self.peers is not None and not is_minor:
            incident.saving = self.peers.saving
        progresses = self._describe_model(incident, parameters) if self.handler.is_lenient else []
        action = self.handler.handle(incident)
        self.has_ignored |= action is Action.IGNORE
        if any(each.model is incident.model for each in self.session.damage.open[-1:]):
            self.context.calm = False
            for progress in progresses:
                progress.restart()
        return action is Action.SKIP

    def gave_up(self, verdict: Verdict) -> None:
        """Tell the handler that the program is leaving its training loop at this value."""
        verdict = self._completed(verdict)
        incident = Incident(self._with_history(verdict.finding))
        run_context.find_round_and_client(incident.finding)
        self._add_savers(incident, verdict)
        progresses = self._describe_model(incident, None)
        self.handler.gave_up(incident)
        self.context.calm = False
        for progress in progresses:
            progress.restart()

    def follow_up(self, parameters: list[Tensor], optimizer: Optimizer | None) -> None:
        """Before an update: tell the handler whether the model is sound, if it is waiting to hear."""
        if self.handler.is_following:
            from firstfault._integrations.torch.checks import follow_up

            follow_up.before_update(self, parameters, optimizer)
            self.reset_calm()

    def reset_calm(self) -> None:
        """Let healthy steps run without Python of ours, unless the policy, the options or a damage need it."""
        session, log = self.session, self.session.damage
        is_waiting = log.muted or any(each.gave_up for each in log.open[-1:])
        is_plain = session.policy != "skip" and session.inspect_step is None
        self.context.calm = is_plain and not self.handler.disabled and not is_waiting

    def would_stop(self, progress: Progress) -> bool:
        """Return whether a step of this optimizer that damages its model is sure to end the run."""
        if progress.would_stop is None:
            progress.would_stop = self.handler.would_stop(progress.place, progress.built_place)
        return progress.would_stop and not (self.handler.is_lenient and progress.history.sweeps)

    def _completed(self, verdict: Verdict) -> Verdict:
        from firstfault._integrations.torch.checks import origins

        with contextlib.suppress(Exception):  # what is known so far must be told in any case
            verdict = origins.refine(self, verdict)
            verdict.finding = self.session.integrations.trace_back(verdict.finding)
        return verdict

    def _add_savers(self, incident: Incident, verdict: Verdict) -> None:
        from firstfault._integrations.torch.capsule.keep import keep_capsule
        from firstfault._integrations.torch.checks.checkpoint import save_last_good

        incident.save_capsule = functools.partial(keep_capsule, self, verdict, incident.finding.kind == "divergence")
        incident.save_weights = functools.partial(save_last_good, self)

    def _describe_model(self, incident: Incident, parameters: list[Tensor] | None) -> list[Progress]:
        """Fill in which model is at stake, and return the progress of its optimizers."""
        from firstfault._integrations.torch.checks.follow_up import DamagedModel
        from firstfault._integrations.torch.checks.gradients import parameters_of

        sentinel = next((each for each in self.sentinels if each.adapter.is_this_threads(each.tape)), None)
        optimizer = None if sentinel is None else sentinel.steps.optimizer
        if parameters is None and sentinel is not None:
            parameters = sentinel.copied_to
        if parameters is None and optimizer is not None:
            parameters = parameters_of(optimizer)
        elif parameters is None:
            recent = [] if sentinel is None else sentinel.parameters_of_step()
            parameters = [each for each in recent if each.requires_grad]
        own = set(map(id, parameters))
        owners = [each for each in list(self.optimizers) if not own.isdisjoint(map(id, parameters_of(each)))]
        progresses = [self.optimizers[each] for each in owners] or [self.by_hand]
        model = DamagedModel(self, parameters, optimizer or (owners[-1] if owners else None))
        model.needs_load = incident.finding.code in FINITE_DAMAGE
        incident.model, incident.is_repaired = model, model.is_repaired
        incident.built_at = (self.optimizers[optimizer] if optimizer in owners else progresses[-1]).built_place
        incident.sweeps = any(each.history.sweeps for each in progresses)
        incident.trainings = [each.training for each in progresses]
        # No step makes a variance negative, so it has been written from outside, as by a server.
        incident.copied = (sentinel is not None and sentinel.copied_to is not None) or incident.finding.code == "FF0604"
        if incident.ending and progresses[-1].place.stack:
            incident.place = progresses[-1].place
        return progresses

    def _at_fault(self, finding: Finding) -> None:
        self.context.calm = False
        if self.peers is not None:
            self.peers.rest(None if self.session.policy == "warn" else finding)

    def may_warn_at(self, place: object) -> bool:
        """A warning that needs a diagnosis is given once for each place, and only a few times in all."""
        if place in self._warned_at or len(self._warned_at) >= _MOST_DIAGNOSED_WARNINGS:
            return False
        self._warned_at.add(place)
        return True

    def warn(self, verdict: Verdict, why: str) -> None:
        """Report a diagnosed value that stops nothing."""
        if not verdict.repeated:
            self.handler.note(verdict.finding, why)

    def _unexplained(self, case: Case, reason: str) -> Verdict:
        """A gradient that no backward pass explains may have been assigned, as by a server with an optimizer."""
        assigned = case.symptoms if case.seen.phase == "backward" else []
        return Verdict(self._as_seen(case, reason), explained=False, stored=assigned)

    def _as_seen(self, case: Case, reason: str) -> Finding:
        seen, command = case.seen, self.session.command
        notes = [*seen.notes, f"a replay of the step did not reproduce it: {reason}"]
        if seen.fix or self.inspection is not None:
            return dataclasses.replace(seen, notes=notes, fix=seen.fix or "Check the values that reach this line.")
        rerun = (
            f"firstfault run --inspect {seen.step} {shlex.join(command)}" if command else f"watch(inspect={seen.step})"
        )
        return dataclasses.replace(seen, notes=notes, fix=f"Run again with that step inspected live: {rerun}")

    def _with_history(self, finding: Finding) -> Finding:
        if not run_context.may_follow_divergence(finding):
            return finding
        accounts = (progress.divergence(finding) for progress in (*self.optimizers.values(), self.by_hand))
        first = min(filter(None, accounts), key=lambda each: each.step or 0, default=finding)
        if first is not finding and first.step is not None:
            first.context = self.landmarks.context_at(first.step, finding.context)
        return first


def _on_device(work: Callable[[], Iterator[Result]], device: int) -> Callable[[], Iterator[Result]]:
    torch.cuda.synchronize(device)

    def there() -> Iterator[Result]:
        with torch.cuda.device(device):
            yield from work()
            torch.cuda.synchronize(device)

    return there
