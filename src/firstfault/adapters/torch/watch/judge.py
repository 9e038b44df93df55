"""What happens once a check has failed: the diagnosis, and then whatever the run's policy says.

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
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from firstfault import _native, apart
from firstfault._native import Explanation
from firstfault.adapters import sentencing
from firstfault.adapters.explaining import finding_of
from firstfault.adapters.torch.diagnose.plan import Plan
from firstfault.adapters.torch.forking import survives_fork
from firstfault.adapters.torch.watch.landmarks import Landmarks
from firstfault.adapters.torch.watch.progress import Progress
from firstfault.crashes.flight import Excused
from firstfault.findings import Finding, Phase
from firstfault.source import Place

if TYPE_CHECKING:
    from firstfault.adapters.torch.device.watch import DeviceWatch
    from firstfault.adapters.torch.diagnose.live import Inspection
    from firstfault.adapters.torch.distributed.peers import Peers
    from firstfault.adapters.torch.watch.buffers import BufferWatch
    from firstfault.adapters.torch.watch.sentinel import Sentinel
    from firstfault.session import Session

Result = TypeVar("Result")
_MOST_DIAGNOSED_WARNINGS = 5


@dataclass
class Case:
    """A symptom, with the plans that may reproduce it and what to say if none does."""

    seen: Finding
    ending: str
    plans: list[Plan] = field(default_factory=list)
    symptoms: list[Tensor] = field(default_factory=list)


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


def observed(what: str, kind: str, phase: Phase, place: Place, step: int) -> Finding:
    return finding_of(Explanation("FF0002", what, ""), kind, "observed", place, phase=phase, step=step)


class Judge:
    def __init__(self, session: Session, context: _native.TapeContext) -> None:
        self.session, self.context = session, context
        self.resting = False  # nothing more is to be reported
        self.has_ignored = self.has_reported = False
        self.has_compiled = False  # the program has compiled a function, which may hold a whole step
        self.inspection: Inspection | None = None
        self.peers: Peers | None = None
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, Progress] = weakref.WeakKeyDictionary()
        self.by_hand = Progress()
        self.landmarks = Landmarks()
        self.recent: collections.deque[Progress] = collections.deque(maxlen=4)  # also of optimizers that are gone
        self.models: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self.buffers: weakref.WeakSet[BufferWatch] = weakref.WeakSet()
        self.sentinels: weakref.WeakSet[Sentinel] = weakref.WeakSet()
        self.behind: set[DeviceWatch] = set()  # those that have put off checks, which must outlast their threads
        self.weights_moved = False  # since the check that is being read late, and no copy was kept
        self._warned_at: set[object] = set()

    def settle(self) -> None:
        for each in list(self.behind):
            if each.thread is threading.current_thread() or not each.thread.is_alive():
                each.settle()

    def diagnose(self, case: Case, *, thorough: bool = True) -> Verdict:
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
        from firstfault.adapters.torch.diagnose.investigation import investigate

        outcome = self.apart(lambda: investigate(case.plans, case.ending, worth_more))
        if (diagnosis := outcome.result) is None:
            reason = (outcome.failure or "").removeprefix("NotReproduced: ")
            return self._unexplained(case, reason)
        if outcome.failure:
            diagnosis.finding.notes.append(f"the experiments did not finish: {outcome.failure}")
        reproducing = None if diagnosis.plan is None else case.plans[diagnosis.plan]
        return Verdict(diagnosis.finding, reproducing, in_model=diagnosis.in_model)

    def apart(self, work: Callable[[], Iterator[Result]]) -> apart.Outcome[Result]:
        with contextlib.nullcontext() if self.peers is None else self.peers.busy():
            if torch.cuda.is_initialized():
                return apart.run(_on_device(work, torch.cuda.current_device()), fork=False)
            return apart.run(work, fork=survives_fork() and not _native.device_path_forced())

    def convict(
        self,
        verdict: Verdict,
        *,
        droppable: bool = False,
        intact: bool = True,
        fatal: bool = False,
        ending: bool = False,
    ) -> bool:
        """True if the caller is to drop the step. Raises if the run is to stop."""
        from firstfault.adapters.torch.watch import origins

        with contextlib.suppress(Exception):  # what is known so far must be told in any case
            verdict = origins.refine(self, verdict)
            verdict.finding = self.session.adapters.trace_back(verdict.finding)
        finding, session = self._with_history(verdict.finding), self.session
        sentencing.find_round_and_client(finding)
        if session.trap:
            from firstfault.trap.blame import refine

            finding = refine(self, finding, verdict.plan)
        intact = intact and not self.weights_moved
        finding.weights_intact = intact and finding.kind != "divergence" and finding.phase != "state"
        is_own = True
        if self.peers is not None:
            ruling = self.peers.rule(finding, explained=verdict.explained)
            finding, is_own, droppable = ruling.finding, ruling.is_own, droppable and ruling.unanimous
        if session.ignores(finding):
            self.has_ignored = True
            return False
        diverged = finding.kind == "divergence"
        drops = session.may_skip and droppable
        with Excused(), contextlib.nullcontext() if self.peers is None else self.peers.saving():
            self._save(verdict, is_own, diverged=diverged, stops=session.policy != "warn" and not drops)
        if drops:
            session.skipped(finding)
            return True
        self.resting, self.context.calm = True, False
        if self.peers is not None:
            self.peers.rest(None if session.policy == "warn" else finding)
        session.fault(finding, fatal=fatal, ending=ending)
        return False

    def _save(self, verdict: Verdict, is_own: bool, *, diverged: bool, stops: bool) -> None:
        is_first, self.has_reported = not self.has_reported, True
        if is_own and is_first:
            from firstfault.adapters.torch.capsule.keep import keep_capsule

            keep_capsule(self, verdict, diverged)
        if is_own and stops and not diverged:
            from firstfault.adapters.torch.watch.checkpoint import save_last_good

            save_last_good(self)

    def may_warn_at(self, place: object) -> bool:
        """A warning that needs a diagnosis is given once for each place, and only a few times in all."""
        if place in self._warned_at or len(self._warned_at) >= _MOST_DIAGNOSED_WARNINGS:
            return False
        self._warned_at.add(place)
        return True

    def warn(self, verdict: Verdict, why: str) -> None:
        finding = verdict.finding
        if self.session.rule_for(finding) is None:
            record = f" Record {finding.sample_test}." if finding.sample_test else ""
            message = f"{why} {finding.cause}{record}"
            self.session.warn(finding.code, message, step=finding.step, location=finding.location)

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
        if not sentencing.may_follow_divergence(finding):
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
