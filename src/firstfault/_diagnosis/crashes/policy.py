"""What a death or a hang means for the run, under its policy."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from firstfault._base import crash_log, linux
from firstfault._base.findings import Finding
from firstfault._base.terminal import printable, write_stderr
from firstfault._diagnosis.crashes import hangs, ipc
from firstfault._diagnosis.crashes.analyzer import CrashAnalyzer
from firstfault._diagnosis.crashes.explanation import Case, finding_of, name_of
from firstfault._diagnosis.crashes.trials import HUNG, ending_of
from firstfault._report.formats import _crashes
from firstfault._runtime.session import Session
from firstfault._store import event_log

if TYPE_CHECKING:
    from firstfault._diagnosis.crashes.processes import Process
    from firstfault._diagnosis.crashes.watcher import Watcher

_PAUSE_MS = 20
_DYING_SECONDS = 2.0
_AFTERMATH_SECONDS = 10.0
_KILLED_IN_A_SHELL = 128 + signal.SIGKILL
_MOST_STALLS = 5


@dataclass
class Aside:
    """The crash of a process that the program may be able to do without."""

    finding: Finding
    parent: int
    steps: int
    time: float
    looked: float = 0.0


class CrashPolicy:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._session = Session(watcher.attempt, watcher.settings, _start_of(watcher.attempt))
        self._inquest = CrashAnalyzer(watcher.folder, self._pause, watcher.settings.hang_after)
        self._asides: list[Aside] = []
        self._stalls = 0

    def crashed(self, process: Process) -> None:
        evidence = process.box.crash()
        assert evidence is not None
        if self._was_replaced(process):
            process.box.release()
            return
        case = self._inquest.examine(process, ending_of(-evidence.signal), evidence)
        finding = self._finding(case)
        replaced = self._was_replaced(process)
        process.box.release()
        if replaced or not (evidence.fatal or self._dies(process)):
            return
        process.settled = True
        trains = finding.step is not None or process.about.get("serving")
        if process.is_worker or case.in_flight or trains or self._is_program(process):
            self._convict(case, finding)
        else:
            self._asides.append(Aside(finding, process.about["parent"], self._steps(), time.monotonic()))

    def died(self, pid: int) -> None:
        """A parent has found this worker dead, and waits."""
        watcher = self._watcher
        death = ipc.take(watcher.folder, "death", pid)
        process = next((each for each in reversed(watcher.dead + watcher.living) if each.pid == pid), None)
        if death is None or (process and process.settled):
            return
        # Without a record in flight, an exit status comes from Python, which has said why.
        if process and (death["status"] < 0 or process.box.in_flight()):
            process.settled = True
            case = self._inquest.examine(process, ending_of(death["status"]), process.box.crash())
            self._convict(case, self._finding(case))
        else:
            ipc.post(watcher.folder, "verdict", pid, {})

    def hung(self, programs: list[Process]) -> None:
        if any(self._is_awaited(aside, programs) for aside in list(self._asides)):
            return
        survey = hangs.Survey(programs, goes_on=self._session.policy == "warn")
        culprit = survey.culprit
        summary = survey.summary()
        case = self._inquest.examine(culprit, HUNG, None, survey.stacks[culprit])
        case.reason = f"Nothing has moved for {self._watcher.settings.hang_after:g} s: {summary}."
        finding = self._finding(case)
        finding.processes = survey.entries()
        if survey.is_deadlock and "world" in culprit.about:
            finding.rank, finding.ranks = None, []
        if self._session.ignores(finding):
            return
        if self._session.policy == "warn":
            self._session.fault(finding)
            return
        culprit.settled = True
        self._convict(case, finding)
        if culprit.is_worker:
            culprit.kill()  # its parent raises, and so cleans up
        else:
            self._watcher.program.signal_all(signal.SIGTERM)

    def stranded(self, pid: int) -> None:
        """This rank's collective has timed out. If another is still elsewhere, that one is the fault."""
        watcher = self._watcher
        left = {log.pid for log in event_log.load_all(watcher.attempt)[0] if _ends(log)}
        ranks = [each.pid for each in watcher.living if "world" in each.about and each.pid not in left]
        others = [each for each in watcher.living if (each.about["parent"] if each.is_worker else each.pid) in ranks]
        if ipc.take(watcher.folder, "stranded", pid) is not None and others and not self._session.has_fault:
            survey = hangs.Survey(others, goes_on=False)
            if not survey.is_deadlock:
                case = self._inquest.examine(survey.culprit, HUNG, None, survey.stacks[survey.culprit])
                case.reason = f"A collective timed out: {survey.summary()}."
                finding = self._finding(case)
                finding.processes = survey.entries()
                finding.fix = finding.fix.replace("--hang-after", "the process group's timeout")
                self._session.fault(finding, fatal=True)
        ipc.post(watcher.folder, "verdict", pid, {})

    def stalled(self, programs: list[Process]) -> None:
        self._stalls += 1
        if self._stalls > _MOST_STALLS or self._session.rule_for(Finding("FF0905", "hang", "", "", "observed")):
            return
        survey = hangs.Survey(programs, goes_on=True)
        stacks = "".join(f"{printable(line)}\n" for line in _crashes.all_stacks(survey.entries()))
        path = os.path.join(self._watcher.attempt, f"stall-{self._stalls}.txt")
        with contextlib.suppress(OSError), open(path, "w", encoding="utf-8") as file:
            file.write(stacks)
        message = (
            f"Nothing has moved for {self._watcher.clock.seconds:.0f} s, far longer than usual: {survey.summary()}. "
            f"The run goes on. The stacks are also in {path}"
        )
        location = survey.stacks[survey.culprit].place.location
        self._session.warn("FF0905", message, step=self._step_of(survey.culprit), location=location)
        write_stderr(stacks)

    def review(self, programs: list[Process]) -> bool:
        """A pool or a queue waits for a dead process for ever. True if that turned a crash into the fault."""
        for aside in list(self._asides):
            now = time.monotonic()
            if now - max(aside.time, aside.looked) < _AFTERMATH_SECONDS:
                continue
            aside.looked = now
            if self._watcher.clock.seconds < _AFTERMATH_SECONDS / 2:
                self._remark(aside)
            elif self._is_awaited(aside, programs):
                return True
        return False

    def _is_awaited(self, aside: Aside, programs: list[Process]) -> bool:
        parent = next((each for each in programs if each.pid == aside.parent), None)
        if not parent or not hangs.sample(parent).waits_in("/multiprocessing/pool.py", "/multiprocessing/queues.py"):
            return False
        self._asides.remove(aside)
        aside.finding.step = self._step_of(parent)
        aside.finding.notes.append(f"{name_of(parent)} is waiting for it")
        self._session.fault(aside.finding, fatal=True)
        if self._session.policy != "warn":
            self._watcher.program.signal_all(signal.SIGTERM)
        return True

    def ended(self, status: int) -> None:
        steps = self._steps()
        for aside in self._asides:
            recent = aside.steps > 0 and time.monotonic() - aside.time < _AFTERMATH_SECONDS
            if status != 0 and status != -signal.SIGINT and (aside.steps == steps or recent):
                aside.finding.step = aside.steps or None
                self._session.fault(aside.finding, fatal=True)
                return
            self._remark(aside)
        if status > 0 and self._blames_a_rank():
            return
        killed = status in (-signal.SIGKILL, _KILLED_IN_A_SHELL)
        for process in reversed(self._watcher.dead if killed or status > 0 else ()):
            if process.settled or process.is_worker or process.is_ours or process.box.note(crash_log.ENDED):
                continue
            certain = self._is_program(process) if status < 0 else killed and self._step_of(process) is not None
            if certain or process.box.in_flight():
                own_status = self._is_program(process) and status > 0
                ending = ending_of(status) if own_status else "SIGKILL"
                case = self._inquest.examine(process, ending, None)
                if certain or case.blamed:
                    self._session.fault(self._finding(case), fatal=True)
                    return

    def _blames_a_rank(self) -> bool:
        """What started the ranks knows how each one ended. It gives SIGTERM to the rest, and SIGKILL if they stay."""
        logs, _ = event_log.load_all(self._watcher.attempt)
        events = [event for log in logs for event in log.events]
        if any(event["type"] == "fault" or event.get("how") == "raised" for event in events):
            return False
        statuses = {event["pid"]: event["status"] for event in events if event["type"] == "rank_exit"}
        for process in self._watcher.dead:
            status = statuses.get(process.pid, -signal.SIGTERM)
            is_abrupt = status != -signal.SIGTERM and not any(_ends(log) for log in logs if log.pid == process.pid)
            if "world" in process.about and is_abrupt and not process.settled:
                case = self._inquest.examine(process, ending_of(status), None)
                self._session.fault(self._finding(case), fatal=True)
                return True
        return False

    def _convict(self, case: Case, finding: Finding) -> None:
        session, process = self._session, case.process
        key = case.answer.get("key")
        if session.may_skip and process.is_worker and key:
            session.skipped(finding)
            ipc.post(self._watcher.folder, "verdict", process.pid, {"drop": key})
            return
        session.fault(finding, fatal=True)
        ipc.post(self._watcher.folder, "verdict", process.pid, {})

    def _remark(self, aside: Aside) -> None:
        finding = aside.finding
        where = f" It was in {finding.native_function}." if finding.native_function else ""
        self._session.warn("FF0906", f"{finding.cause}{where} The program went on.", location=finding.location)

    def _finding(self, case: Case) -> Finding:
        step = self._step_of(case.process)
        return finding_of(case, 0 if step is None and case.in_flight else step, self._watcher.oom_kills)

    def _step_of(self, process: Process) -> int | None:
        """None for a process that does not train."""
        pid = process.about["parent"] if process.is_worker else process.pid
        logs, _ = event_log.load_all(self._watcher.attempt)
        return next((log.steps for log in logs if log.pid == pid and (log.steps or log.calls)), None)

    def _steps(self) -> int:
        return sum(log.steps for log in event_log.load_all(self._watcher.attempt)[0])

    def _was_replaced(self, process: Process) -> bool:
        """Its parent has started new workers after another's crash, and one of them will meet the same record."""
        return process.is_worker and self._session.skips > 0 and not process.is_alive()

    def _dies(self, process: Process) -> bool:
        """The handler that comes after ours may recover, as a Java machine's does."""
        progress, give_up = process.box.progress, time.monotonic() + _DYING_SECONDS
        while process.is_alive() and not linux.is_dumping_core(process.pid):
            if time.monotonic() > give_up:
                return False
            self._pause()
        return not process.box.note(crash_log.ENDED) and process.box.progress == progress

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
