"""Decides what a death or a hang means for the run, under its policy."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from firstfault._base import crash_log, linux
from firstfault._base.catalogue import Message
from firstfault._base.child_process import ending_of
from firstfault._base.findings import Finding
from firstfault._base.terminal import printable, write_stderr
from firstfault._diagnosis.crashes import hangs, ipc
from firstfault._diagnosis.crashes.analyzer import CrashAnalyzer
from firstfault._diagnosis.crashes.explanation import Incident, finding_of, name_of
from firstfault._diagnosis.crashes.trials import HUNG
from firstfault._report.formats import _crashes
from firstfault._runtime.session import Session
from firstfault._store import event_log

if TYPE_CHECKING:
    from firstfault._diagnosis.crashes.processes import Process
    from firstfault._diagnosis.crashes.watcher import Watcher

_PAUSE_MS = 20
_DYING_SECONDS = 2.0
_RECENT_SECONDS = 10.0
_KILLED_IN_A_SHELL = 128 + signal.SIGKILL
_MOST_STALLS = 5


@dataclass
class HelperCrash:
    """Holds the crash of a process that the program may be able to do without."""

    finding: Finding
    parent: int
    steps: int
    time: float
    looked: float = 0.0


class CrashPolicy:
    """Turns the watcher's events into faults, warnings and skipped samples."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._session = Session(watcher.attempt, watcher.settings, _start_of(watcher.attempt))
        self._analyzer = CrashAnalyzer(watcher.folder, self._pause, watcher.settings.hang_after)
        self._helper_crashes: list[HelperCrash] = []
        self._stalls = 0

    def crashed(self, process: Process) -> None:
        """Handle a process that waits in its signal handler."""
        evidence = process.log.crash()
        assert evidence is not None
        if self._was_replaced(process):
            process.log.release()
            return
        incident = self._analyzer.examine(process, ending_of(-evidence.signal), evidence)
        finding = self._finding(incident)
        replaced = self._was_replaced(process)
        process.log.release()
        if replaced or not (evidence.fatal or self._dies(process)):
            return
        process.settled = True
        trains = finding.step is not None or process.about.get("serving")
        if process.is_worker or incident.in_flight or trains or self._is_program(process):
            self._skip_or_stop(incident, finding)
        else:
            self._helper_crashes.append(HelperCrash(finding, process.about["parent"], self._steps(), time.monotonic()))

    def died(self, pid: int) -> None:
        """Handle a worker whose parent has found it dead, and waits for our decision."""
        watcher = self._watcher
        death = ipc.take(watcher.folder, "death", pid)
        process = next((known for known in reversed(watcher.dead + watcher.living) if known.pid == pid), None)
        if death is None or (process and process.settled):
            return
        # If no sample was being loaded, an exit status comes from Python, which has said why.
        if process and (death["status"] < 0 or process.log.in_flight()):
            process.settled = True
            incident = self._analyzer.examine(process, ending_of(death["status"]), process.log.crash())
            self._skip_or_stop(incident, self._finding(incident))
        else:
            ipc.post(watcher.folder, ipc.DECISION, pid, {})

    def hung(self, programs: list[Process]) -> None:
        """Handle a program that has not moved for as long as --hang-after allows."""
        if any(self._is_awaited(crash, programs) for crash in list(self._helper_crashes)):
            return
        survey = hangs.Survey(programs, goes_on=self._session.policy == "warn")
        blocker = survey.blocker
        limit = self._watcher.settings.hang_after
        incident, finding = self._examine_hang(survey, Message("crashes.hung", seconds=limit, summary=survey.summary()))
        finding.hang_limit = limit
        if survey.is_deadlock and "world" in blocker.about:
            finding.rank, finding.ranks = None, []
        if self._session.ignores(finding):
            return
        if self._session.policy == "warn":
            self._session.fault(finding)
            return
        blocker.settled = True
        self._skip_or_stop(incident, finding)
        if blocker.is_worker:
            blocker.kill()  # its parent raises, and so cleans up
        else:
            self._watcher.program.signal_all(signal.SIGTERM)

    def stranded(self, pid: int) -> None:
        """Handle a rank whose collective has timed out. If another is still elsewhere, that one is the fault."""
        watcher = self._watcher
        left = {log.pid for log in event_log.load_all(watcher.attempt)[0] if _ends(log)}
        ranks = [process.pid for process in watcher.living if "world" in process.about and process.pid not in left]
        others = [
            process
            for process in watcher.living
            if (process.about["parent"] if process.is_worker else process.pid) in ranks
        ]
        if ipc.take(watcher.folder, "stranded", pid) is not None and others and not self._session.has_fault:
            survey = hangs.Survey(others, goes_on=False)
            if not survey.is_deadlock:
                _, finding = self._examine_hang(survey, Message("crashes.timed_out", summary=survey.summary()))
                self._session.fault(finding, fatal=True)
        ipc.post(watcher.folder, ipc.DECISION, pid, {})

    def stalled(self, programs: list[Process]) -> None:
        """Warn of an unusually long pause, with the stacks of every process."""
        self._stalls += 1
        if self._stalls > _MOST_STALLS or self._session.rule_for(Finding("FF0905", "hang", "", "", "observed")):
            return
        survey = hangs.Survey(programs, goes_on=True)
        stacks = "".join(f"{printable(line)}\n" for line in _crashes.all_stacks(survey.entries()))
        path = os.path.join(self._watcher.attempt, f"stall-{self._stalls}.txt")
        with contextlib.suppress(OSError), open(path, "w", encoding="utf-8") as file:
            file.write(stacks)
        message = Message(
            "crashes.stalled", seconds=round(self._watcher.clock.seconds), summary=survey.summary(), path=path
        )
        location = survey.stacks[survey.blocker].place.location
        self._session.warn(message.code, message.cause, step=self._step_of(survey.blocker), location=location)
        write_stderr(stacks)

    def review(self, programs: list[Process]) -> bool:
        """Return True if a helper's crash has become the fault, because a pool or a queue waits for it for ever."""
        for crash in list(self._helper_crashes):
            now = time.monotonic()
            if now - max(crash.time, crash.looked) < _RECENT_SECONDS:
                continue
            crash.looked = now
            if self._watcher.clock.seconds < _RECENT_SECONDS / 2:
                self._warn_of(crash)
            elif self._is_awaited(crash, programs):
                return True
        return False

    def _is_awaited(self, crash: HelperCrash, programs: list[Process]) -> bool:
        parent = next((process for process in programs if process.pid == crash.parent), None)
        if not parent or not hangs.sample(parent).waits_in("/multiprocessing/pool.py", "/multiprocessing/queues.py"):
            return False
        self._helper_crashes.remove(crash)
        crash.finding.step = self._step_of(parent)
        crash.finding.notes.append(f"{name_of(parent)} is waiting for it")
        self._session.fault(crash.finding, fatal=True)
        if self._session.policy != "warn":
            self._watcher.program.signal_all(signal.SIGTERM)
        return True

    def ended(self, status: int) -> None:
        """Look for a dead process that explains the program's exit status."""
        steps = self._steps()
        for crash in self._helper_crashes:
            recent = crash.steps > 0 and time.monotonic() - crash.time < _RECENT_SECONDS
            if status != 0 and status != -signal.SIGINT and (crash.steps == steps or recent):
                crash.finding.step = crash.steps or None
                self._session.fault(crash.finding, fatal=True)
                return
            self._warn_of(crash)
        if status > 0 and self._blames_a_rank():
            return
        killed = status in (-signal.SIGKILL, _KILLED_IN_A_SHELL)
        for process in reversed(self._watcher.dead if killed or status > 0 else ()):
            if process.settled or process.is_worker or process.is_ours or process.log.note(crash_log.ENDED):
                continue
            certain = self._is_program(process) if status < 0 else killed and self._step_of(process) is not None
            if certain or process.log.in_flight():
                own_status = self._is_program(process) and status > 0
                ending = ending_of(status) if own_status else "SIGKILL"
                incident = self._analyzer.examine(process, ending, None)
                if certain or incident.blamed:
                    self._session.fault(self._finding(incident), fatal=True)
                    return

    def _blames_a_rank(self) -> bool:
        """Report a rank that ended abruptly. Their launcher logs how each ended, and sends the rest SIGTERM."""
        logs, _ = event_log.load_all(self._watcher.attempt)
        events = [event for log in logs for event in log.events]
        if any(event["type"] == "fault" or event.get("how") == "raised" for event in events):
            return False
        statuses = {event["pid"]: event["status"] for event in events if event["type"] == "rank_exit"}
        for process in self._watcher.dead:
            status = statuses.get(process.pid, -signal.SIGTERM)
            is_abrupt = status != -signal.SIGTERM and not any(_ends(log) for log in logs if log.pid == process.pid)
            if "world" in process.about and is_abrupt and not process.settled:
                incident = self._analyzer.examine(process, ending_of(status), None)
                self._session.fault(self._finding(incident), fatal=True)
                return True
        return False

    def _skip_or_stop(self, incident: Incident, finding: Finding) -> None:
        session, process = self._session, incident.process
        key = incident.answer.get("key")
        if session.may_skip and process.is_worker and key:
            session.skipped(finding)
            ipc.post(self._watcher.folder, ipc.DECISION, process.pid, {"drop": key})
            return
        session.fault(finding, fatal=True)
        ipc.post(self._watcher.folder, ipc.DECISION, process.pid, {})

    def _warn_of(self, crash: HelperCrash) -> None:
        finding = crash.finding
        message = Message("crashes.survived", inner=finding.message, function=finding.native_function)
        self._session.warn(message.code, message.cause, location=finding.location)

    def _examine_hang(self, survey: hangs.Survey, message: Message) -> tuple[Incident, Finding]:
        incident = self._analyzer.examine(survey.blocker, HUNG, None, survey.stacks[survey.blocker])
        finding = self._finding(incident, message)
        finding.processes = survey.entries()
        return incident, finding

    def _finding(self, incident: Incident, hang: Message | None = None) -> Finding:
        step = self._step_of(incident.process)
        return finding_of(incident, 0 if step is None and incident.in_flight else step, self._watcher.oom_kills, hang)

    def _step_of(self, process: Process) -> int | None:
        """Return the steps that a process, or a worker's parent, has made, or None if it does not train."""
        pid = process.about["parent"] if process.is_worker else process.pid
        logs, _ = event_log.load_all(self._watcher.attempt)
        return next((log.steps for log in logs if log.pid == pid and (log.steps or log.calls)), None)

    def _steps(self) -> int:
        return sum(log.steps for log in event_log.load_all(self._watcher.attempt)[0])

    def _was_replaced(self, process: Process) -> bool:
        """Return whether new workers have replaced this one after another's crash. One of them will meet its sample."""
        return process.is_worker and self._session.skips > 0 and not process.is_alive()

    def _dies(self, process: Process) -> bool:
        """Wait to see whether the process dies. The handler after ours may recover, as a Java machine's does."""
        progress, give_up = process.log.progress, time.monotonic() + _DYING_SECONDS
        while process.is_alive() and not linux.is_dumping_core(process.pid):
            if time.monotonic() > give_up:
                return False
            self._pause()
        return not process.log.note(crash_log.ENDED) and process.log.progress == progress

    @staticmethod
    def _is_program(process: Process) -> bool:
        return process.about.get("parent") == os.getpid()

    def _pause(self) -> None:
        if self._watcher.program.wait(_PAUSE_MS) is not None:  # waiting there passes signals on
            time.sleep(_PAUSE_MS / 1000)


def _ends(log: event_log.Log) -> bool:
    return any(event["type"] == "rank_end" for event in log.events)


def _start_of(attempt: str) -> float | None:
    try:
        return os.path.getmtime(os.path.join(attempt, "lock"))
    except OSError:
        return None
