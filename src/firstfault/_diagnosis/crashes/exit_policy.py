"""Looks for the dead process that explains how the program ended, in the launcher's namespace or another."""

from __future__ import annotations

import signal
import time
from typing import TYPE_CHECKING

from firstfault._base import crash_log
from firstfault._base.catalogue import Message
from firstfault._base.child_process import ending_of
from firstfault._base.findings import Frame
from firstfault._diagnosis.crashes import ipc, processes
from firstfault._diagnosis.crashes.policy import RECENT_SECONDS, CrashPolicy, has_left
from firstfault._diagnosis.crashes.stacks import Stacks
from firstfault._report.collectives import STRANDED
from firstfault._store import event_log

if TYPE_CHECKING:
    from firstfault._diagnosis.crashes.processes import Process
    from firstfault._diagnosis.crashes.watcher import Watcher

_KILLED_IN_A_SHELL = 128 + signal.SIGKILL
_SCHEDULER_SECONDS = 60  # Slurm waits half of this between SIGTERM and SIGKILL


class ExitPolicy:
    """Runs in the launcher, which alone knows the exit status."""

    def __init__(self, watcher: Watcher, policy: CrashPolicy) -> None:
        self._watcher, self._policy = watcher, policy

    def ended(self, status: int) -> None:
        """Look for a dead process that explains the program's exit status."""
        for crash in self._policy.helper_crashes:
            if self._explains(status, crash.steps, time.monotonic() - crash.time):
                crash.finding.step = crash.steps or None
                self._policy.session.fault(crash.finding, fatal=True)
                return
            self._policy.warn_of(crash)
        elsewhere = self._watcher.remote.dead()
        if self._takes_remote_crash(status, elsewhere) or (status > 0 and self._blames_a_rank(elsewhere)):
            return
        killed = status in (-signal.SIGKILL, _KILLED_IN_A_SHELL)
        is_cause = killed and not self._has_another_ended()
        dead = list(filter(_is_unexplained, self._watcher.dead if killed or status > 0 else ()))
        for process in reversed(dead):
            trains = self._policy.step_of(process) is not None
            certain = process.is_program if status < 0 else is_cause and trains
            if certain or process.log.in_flight():
                ending = ending_of(status) if process.is_program and status > 0 else "SIGKILL"
                incident = self._policy.analyzer.examine(process, ending, None)
                if certain or incident.blamed:
                    self._policy.session.fault(self._policy.finding(incident), fatal=True)
                    return
        if (killed or status > 0) and not self._policy.has_fault():
            others = [process for process in dead if not process.is_program]
            self._blame_kill([*others, *filter(_is_unexplained, elsewhere)], is_certain=is_cause)

    def _has_another_ended(self) -> bool:
        """Return whether a process has just ended by itself, after which a scheduler may have killed the others."""
        logs = [log for log in event_log.load_all(self._watcher.attempt)[0] if log.events and (log.steps or log.calls)]
        ends = {log: event["time"] for log in logs for event in log.events if event["type"] == "end"}
        others_began = min((event["time"] for log in logs if log not in ends for event in log.events), default=0)
        since = max(others_began, time.time_ns() - _SCHEDULER_SECONDS * 10**9)
        stranded = {log for log in logs for event in log.events if event.get("how") == "stranded"}
        return any(end > since for log, end in ends.items() if log not in stranded)

    def _explains(self, status: int, steps: int, seconds_ago: float) -> bool:
        """Return whether the program failed right after a helper's crash, which came after so many steps."""
        recent = steps > 0 and seconds_ago < RECENT_SECONDS
        return status not in (0, -signal.SIGINT) and (steps == self._policy.steps() or recent)

    def _takes_remote_crash(self, status: int, elsewhere: list[Process]) -> bool:
        """Decide on the crashes that remote monitors have left undecided, and return whether one is the fault."""
        left = (ipc.take(folder, "crash", pid) for folder, pid in self._watcher.remote.messages("crash"))
        recovered = {(process.pid, process.namespace) for process in elsewhere if process.log.note(crash_log.ENDED)}
        for crash in sorted(filter(None, left), key=lambda crash: crash["time"]):
            fault = crash["fault"]
            if (fault["pid"], fault["namespace"]) in recovered:
                continue
            if (status and crash["is_needed"]) or self._explains(status, crash["steps"], time.time() - crash["time"]):
                if not self._policy.has_fault(fault):
                    step = fault["step"] if crash["is_needed"] else crash["steps"] or None
                    self._policy.session.adopt_fault({**fault, "step": step})
                return True
            inner, location = Message.verbatim(fault["code"], fault["cause"], fault["fix"]), fault["location"]
            self._policy.warn_of_survived(inner, fault["native_function"], location and Frame(**location))
        for process in filter(_is_unexplained, elsewhere if status else ()):
            evidence = process.log.crash()
            if evidence and process.log.held and not self._policy.has_fault():  # its monitor died first
                stacks = Stacks(evidence.python_stack)  # our files at its libraries' paths may be other ones
                incident = self._policy.analyzer.examine(process, ending_of(-evidence.signal), evidence, stacks)
                self._policy.session.fault(self._policy.finding(incident), fatal=True)
                return True
        return False

    def _blame_kill(self, dead: list[Process], *, is_certain: bool) -> None:
        """Report a process that vanished in its work, if the status says SIGKILL or if its memory probably ran out."""
        candidates = []
        for process in dead:
            logs = [log for log in self._policy.logs(process.namespace) if log.pid == process.pid]
            has_ended = any(event["type"] == "end" for log in logs for event in log.events)
            works = process.log.in_flight() or self._policy.step_of(process) is not None
            if has_ended or process.log.crash() or not works:
                continue
            history = self._policy.history_of(process)
            likelihood = history.assess()[0] if history else "unlikely"
            if (is_certain and process.namespace) or likelihood == "likely":
                died_first = process.path.endswith(processes.DEAD_SUFFIX)
                size = process.memory[-1][1] if process.memory else 0
                candidates.append(((likelihood == "likely", died_first, size), process))
        if not candidates:
            return
        best, process = max(candidates, key=lambda candidate: candidate[0])
        finding = self._policy.finding(self._policy.analyzer.examine(process, "SIGKILL", None))
        if not is_certain:
            finding.confidence = "inferred"
        if others := sum(rating[:2] == best[:2] for rating, _ in candidates) - 1:
            finding.rank, finding.ranks = None, []
            finding.notes.append(f"it is the largest of {others + 1} processes that ended together")
        self._policy.session.fault(finding, fatal=True)

    def _blames_a_rank(self, elsewhere: list[Process]) -> bool:
        """Report a rank that ended abruptly. Their launcher logs how each ended, and sends the rest SIGTERM."""
        logs, _ = event_log.load_all(self._watcher.attempt)
        events = [(log.namespace, event) for log in logs for event in log.events]
        if any(event["type"] == "fault" or event.get("how") == "raised" for _, event in events):
            return False
        statuses = {(event["pid"], where): event["status"] for where, event in events if event["type"] == "rank_exit"}
        left = {(log.pid, log.namespace) for log in logs if has_left(log)}
        left |= {(it["pid"], where) for where, it in events if (it["type"], it.get("how")) == ("rank_state", STRANDED)}
        for process in (*self._watcher.dead, *elsewhere):
            status = statuses.get(key := (process.pid, process.namespace), -signal.SIGTERM)
            if "world" in process.about and status != -signal.SIGTERM and key not in left and not process.settled:
                incident = self._policy.analyzer.examine(process, ending_of(status), None)
                self._policy.session.fault(self._policy.finding(incident), fatal=True)
                return True
        return False


def _is_unexplained(process: Process) -> bool:
    return not (process.settled or process.is_worker or process.is_ours or process.log.note(crash_log.ENDED))
