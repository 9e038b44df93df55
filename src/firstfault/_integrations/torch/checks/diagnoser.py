"""Diagnoses what a check has found, and hands the result to the run's policy.

The code for either is imported at the first fault, so that a healthy run does not wait for it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import shlex
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from firstfault import _native
from firstfault._base import isolation
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.loop_context import LoopContextLog
from firstfault._diagnosis.policy.handler import Action, FaultHandler, Incident
from firstfault._diagnosis.search import run_context
from firstfault._integrations.torch import compat
from firstfault._integrations.torch.checks.aggregations import AggregationChecks
from firstfault._integrations.torch.checks.frozen import FrozenWeights
from firstfault._integrations.torch.checks.progress import Models, OptimizerProgress, Optimizers
from firstfault._integrations.torch.diagnose.plan import Plan
from firstfault._numeric.device import cuda
from firstfault._runtime.damage import FINITE_DAMAGE
from firstfault._runtime.guard import guard

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.buffers import BufferChecks
    from firstfault._integrations.torch.checks.checker import ThreadChecker
    from firstfault._integrations.torch.device.watch import DeviceChecks
    from firstfault._integrations.torch.diagnose.investigation import InvestigationResult
    from firstfault._integrations.torch.diagnose.live import Inspection
    from firstfault._integrations.torch.distributed.peers import Peers
    from firstfault._runtime.session import Session

Result = TypeVar("Result")
_MOST_DIAGNOSED_WARNINGS = 5


@dataclass
class Anomaly:
    """A bad value that a check has seen, with the plans that may reproduce it and what to say if none does."""

    seen: Finding
    ending: str
    plans: list[Plan] = field(default_factory=list)
    symptoms: list[Tensor] = field(default_factory=list)
    harmless: bool = False  # only a loss or an output is bad


@dataclass
class Diagnosis:
    """A finding, with what the policy and the capsule need to know of how it was found."""

    finding: Finding
    plan: Plan | None = None
    explained: bool = True
    in_model: bool = True
    # For the capsule: the true norm of an overflowing clip, or the update in which a fault originated.
    norm: float | None = None
    update: tuple[Optimizer, Tensor, Place] | None = None
    stored: list[Tensor] = field(default_factory=list)  # the bad tensors, if they are the model's or about to be
    refined: bool = False  # their origin has been looked for outside the step
    harmless: bool = False
    repeated: bool = False  # the same has been reported before, and this time there was no diagnosis


class Diagnoser:
    """Holds what all threads know of the models and optimizers, and deals with their faults."""

    def __init__(self, session: Session, context: _native.TapeContext) -> None:
        self.session, self.context = session, context
        self.handler = FaultHandler(session, self._at_fault)
        self.has_ignored = False
        self.has_loaded = False  # weights have been loaded since an optimizer last began
        self.has_compiled = False  # the program has compiled a function, which may hold a whole step
        self.inspection: Inspection | None = None
        self.peers: Peers | None = None
        self.optimizers = Optimizers()
        self.by_hand = OptimizerProgress()
        self.loop_contexts = LoopContextLog()
        self.aggregations = AggregationChecks(self)
        self.recent = collections.deque[OptimizerProgress](maxlen=4)  # also of optimizers that are gone
        self.models = Models()
        self.frozen = FrozenWeights()
        self.buffers: weakref.WeakSet[BufferChecks] = weakref.WeakSet()
        self.checkers: weakref.WeakSet[ThreadChecker] = weakref.WeakSet()
        self.behind: dict[DeviceChecks, bool] = {}  # those with deferred checks, which must outlast their threads
        self.weights_moved = False  # since the check that is being read late
        self._warned_at: set[object] = set()

    @property
    def is_quiet(self) -> bool:
        """Return whether this thread is to report nothing."""
        return self.handler.is_quiet

    def flush(self) -> None:
        """Make the deferred checks of this thread, and of those that have ended."""
        self.flush_ended()
        for device in list(self.behind):
            if device.thread is threading.current_thread():
                device.flush()

    def flush_ended(self) -> None:
        """Make the deferred checks of the threads that have ended, and so let go of their models."""
        for device in list(self.behind):
            if not device.thread.is_alive() and self.behind.pop(device, False):  # only one thread gets it
                device.flush()

    def was_placeholder(self, buffer: Tensor) -> bool:
        """Return whether a buffer was all NaN to begin with."""
        return any(checks.was_placeholder(buffer) for checks in self.buffers)

    def diagnose(self, anomaly: Anomaly, *, thorough: bool = True) -> Diagnosis:
        """Find the origin of an anomaly, unless the run goes on past such ones and enough have been reported."""
        if anomaly.harmless and self.handler.is_lenient and not self.may_warn_at(anomaly.seen.location):
            return Diagnosis(anomaly.seen, explained=False, harmless=True, repeated=True)
        if self.peers is None and self.session.damage.past and (earlier := self.handler.repeated(Place.here())):
            return Diagnosis(earlier, repeated=True)
        diagnosis = self._investigate(anomaly, thorough)
        diagnosis.harmless = anomaly.harmless
        return diagnosis

    def _investigate(self, anomaly: Anomaly, thorough: bool) -> Diagnosis:
        if self.inspection is not None and (live := self.inspection.finding(anomaly.symptoms, anomaly.ending)):
            return Diagnosis(live)
        earlier = [pair for buffer_checks in self.buffers for pair in buffer_checks.earlier()]
        for plan in anomaly.plans:
            if self.peers is not None:
                self.peers.adapt(plan)
            buffers = {id(buffer) for module in plan.modules() for buffer in module.buffers()}
            plan.earlier = plan.earlier or [pair for pair in earlier if id(pair[0]) in buffers]

        def worth_more(finding: Finding) -> bool:
            return thorough and self.session.rule_for(finding) is None

        if not anomaly.plans:
            return self._unexplained(anomaly, "its calls were not taped")
        from firstfault._integrations.torch.diagnose.investigation import NotReproduced, investigate

        def work() -> Iterator[InvestigationResult | str]:
            try:
                yield from investigate(anomaly.plans, anomaly.ending, worth_more)
            except NotReproduced as error:
                yield str(error)

        outcome = self.isolated(work)
        if (result := outcome.result) is None or isinstance(result, str):
            return self._unexplained(anomaly, result or outcome.failure or "")
        if outcome.failure:
            result.finding.notes.append(f"the experiments did not finish: {outcome.failure}")
        reproducing = None if result.plan is None else anomaly.plans[result.plan]
        return Diagnosis(result.finding, reproducing, in_model=result.in_model)

    def isolated(self, work: Callable[[], Iterator[Result]]) -> isolation.Outcome[Result]:
        """Run a replay where it cannot change the program: in a forked child if possible, or else on a thread."""
        with contextlib.nullcontext() if self.peers is None else self.peers.busy():
            if torch.cuda.is_initialized():
                return isolation.run(_on_devices(work), fork=False)
            return isolation.run(work, fork=compat.survives_fork() and not _native.device_path_forced())

    def handle(
        self,
        diagnosis: Diagnosis,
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
        is_minor = diagnosis.harmless and self.handler.is_lenient and not fatal
        if diagnosis.repeated and is_minor:
            return False
        finding, is_own = diagnosis.finding, True
        if not diagnosis.repeated:
            diagnosis = self._completed(diagnosis)
            finding = self._with_history(diagnosis.finding)
            finding = guard().call(self.aggregations.blame, finding, diagnosis.plan) or finding
            run_context.find_round_and_client(finding)
            if self.session.trap:
                from firstfault._integrations.torch.trap.blame import refine

                finding = refine(self, finding, diagnosis.plan)
            intact = intact and (diagnosis.harmless or not self.weights_moved)
            finding.weights_intact = intact and finding.kind != "divergence" and finding.phase != "state"
        if self.peers is not None and not is_minor:
            consensus = self.peers.agree(finding, explained=diagnosis.explained)
            finding, is_own, droppable = consensus.finding, consensus.is_own, droppable and consensus.unanimous
        incident = Incident(finding, harmless=is_minor, droppable=droppable, fatal=fatal, ending=ending)
        if is_own:
            self._add_savers(incident, diagnosis)
        if self.peers is not None and not is_minor:
            self.peers.add_savers(incident)
        progresses = self._describe_model(incident, parameters) if self.handler.is_lenient else []
        action = self.handler.handle(incident)
        self.has_ignored |= action is Action.IGNORE
        if any(damage.model is incident.model for damage in self.session.damage.open[-1:]):
            self._restart(progresses)
        return action is Action.SKIP

    def gave_up(self, diagnosis: Diagnosis) -> None:
        """Tell the handler that the program is leaving its training loop at this value."""
        diagnosis = self._completed(diagnosis)
        incident = Incident(self._with_history(diagnosis.finding))
        run_context.find_round_and_client(incident.finding)
        self._add_savers(incident, diagnosis)
        progresses = self._describe_model(incident, None)
        self.handler.gave_up(incident)
        self._restart(progresses)

    def reset_calm(self) -> None:
        """Let healthy steps run without Python of ours, unless the policy, the options or a damage need it."""
        session, log = self.session, self.session.damage
        is_waiting = log.muted or any(damage.gave_up for damage in log.open[-1:])
        is_plain = session.policy != "skip" and session.inspect_step is None
        is_plain = is_plain and not (self.peers and self.peers.has_flat_parameters)
        self.context.calm = is_plain and not self.handler.disabled and not is_waiting

    def would_stop(self, progress: OptimizerProgress) -> bool:
        """Return whether a step of this optimizer that damages its model is sure to end the run."""
        if progress.would_stop is None:
            progress.would_stop = self.handler.would_stop(progress.place, progress.built_place)
        return progress.would_stop and not (self.handler.is_lenient and progress.history.sweeps)

    def _restart(self, progresses: list[OptimizerProgress]) -> None:
        self.context.calm = False
        for progress in progresses:
            progress.restart()

    def _completed(self, diagnosis: Diagnosis) -> Diagnosis:
        from firstfault._integrations.torch.checks import origins

        with guard():  # what is known so far must be reported in any case
            diagnosis = origins.refine(self, diagnosis)
            diagnosis.finding = self.session.integrations.trace_back(diagnosis.finding)
            diagnosis.finding = origins.with_column(diagnosis)
        return diagnosis

    def _add_savers(self, incident: Incident, diagnosis: Diagnosis) -> None:
        from firstfault._diagnosis.capsule.keep import keep
        from firstfault._integrations.torch.checks.checkpoint import LastGood

        last_good = LastGood(self)

        def write(folder: Path, diverged: bool = incident.finding.kind == "divergence") -> None:
            from firstfault._integrations.torch.capsule import save

            save.write(folder, self.session, diagnosis, diverged, last_good)

        if diagnosis.plan is not None or diagnosis.update is not None:
            incident.save_capsule = lambda: keep(self.session, write, self.isolated, last_good.path)
        incident.save_weights, incident.weights_first = last_good.save, True

    def _describe_model(self, incident: Incident, parameters: list[Tensor] | None) -> list[OptimizerProgress]:
        """Fill in which model is at stake, and return the progress of its optimizers."""
        from firstfault._integrations.torch.checks.follow_up import DamagedModel
        from firstfault._integrations.torch.checks.gradients import parameters_of

        checker = next((checker for checker in self.checkers if checker.tapes.own_tape is checker.tape), None)
        optimizer = None if checker is None else checker.steps.optimizer
        if parameters is None and checker is not None:
            parameters = checker.copied_to
        if parameters is None and optimizer is not None:
            parameters = parameters_of(optimizer)
        elif parameters is None:
            recent = [] if checker is None else checker.parameters_of_step()
            parameters = [parameter for parameter in recent if parameter.requires_grad]
        own = set(map(id, parameters))
        owners = [known for known in list(self.optimizers) if not own.isdisjoint(map(id, parameters_of(known)))]
        progresses = [self.optimizers[owner] for owner in owners] or [self.by_hand]
        model = DamagedModel(self, parameters, optimizer or (owners[-1] if owners else None))
        model.needs_load = incident.finding.code in FINITE_DAMAGE
        incident.model, incident.is_repaired = model, model.is_repaired
        incident.built_at = (self.optimizers[optimizer] if optimizer in owners else progresses[-1]).built_place
        incident.sweeps = any(progress.history.sweeps for progress in progresses)
        incident.trainings = [progress.training for progress in progresses]
        # No step makes a variance negative, so it has been written from outside, as by a server.
        incident.copied = (checker is not None and checker.copied_to is not None) or incident.finding.code == "FF0604"
        if incident.ending and progresses[-1].place.stack:
            incident.place = progresses[-1].place
        return progresses

    def _at_fault(self, finding: Finding) -> None:
        self.context.calm = False
        if self.peers is not None:
            self.peers.close(None if self.session.policy == "warn" else finding)

    def may_warn_at(self, place: object) -> bool:
        """Return whether to diagnose a warning here. That is done once for a place, and only a few times in all."""
        if place in self._warned_at or len(self._warned_at) >= _MOST_DIAGNOSED_WARNINGS:
            return False
        self._warned_at.add(place)
        return True

    def warn(self, diagnosis: Diagnosis, why: str) -> None:
        """Report a diagnosed value that stops nothing."""
        if not diagnosis.repeated:
            self.handler.note(diagnosis.finding, why)

    def _unexplained(self, anomaly: Anomaly, reason: str) -> Diagnosis:
        """Report only what was seen. A bad gradient may then have been assigned, as by a server."""
        seen, command = anomaly.seen, shlex.join(self.session.command)
        seen = dataclasses.replace(seen, notes=[*seen.notes, f"a replay of the step did not reproduce it: {reason}"])
        if not seen.fix:
            key = "torch.unreproduced" if self.inspection is None else "torch.inspected"
            seen.reword(Message(key, seen=seen.message, step=str(seen.step), command=command))
        return Diagnosis(seen, explained=False, stored=anomaly.symptoms if seen.phase == "backward" else [])

    def _with_history(self, finding: Finding) -> Finding:
        if not run_context.may_follow_divergence(finding):
            return finding
        divergences = (progress.divergence(finding) for progress in (*self.optimizers.values(), self.by_hand))
        first = min(filter(None, divergences), key=lambda found: found.step or 0, default=finding)
        if first is not finding and first.step is not None:
            first.context = self.loop_contexts.context_at(first.step, finding.context)
        return first


def _on_devices(work: Callable[[], Iterator[Result]]) -> Callable[[], Iterator[Result]]:
    """Make work for another thread begin and end with idle GPUs, and run on the program's."""
    used, current = list(filter(cuda.is_in_use, range(cuda.device_count()))), torch.cuda.current_device()
    for device in used:
        torch.cuda.synchronize(device)

    def there() -> Iterator[Result]:
        with torch.cuda.device(current if current in used else next(iter(used), -1)):
            yield from work()
            for device in used:
                torch.cuda.synchronize(device)

    return there
