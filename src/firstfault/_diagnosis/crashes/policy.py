"""Decides what a death means for the run, under its policy."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from firstfault._base import crash_log, linux
from firstfault._base.catalogue import Message
from firstfault._base.child_process import ending_of
from firstfault._base.errors import UsageError
from firstfault._base.findings import Blamed, Finding, Frame
from firstfault._diagnosis.crashes import hangs, ipc
from firstfault._diagnosis.crashes.analyzer import CrashAnalyzer
from firstfault._diagnosis.crashes.explanation import Incident, finding_of, name_of
from firstfault._diagnosis.crashes.ranks import RankStates
from firstfault._report import kills
from firstfault._runtime.session import Session
from firstfault._store import event_log
from firstfault._store.serialize import serialize

if TYPE_CHECKING:
    from firstfault._diagnosis.crashes.processes import Process
    from firstfault._diagnosis.crashes.watcher import Watcher

_PAUSE_MS = 20
_DYING_SECONDS = 2.0
RECENT_SECONDS = 10.0


@dataclass
class HelperCrash:
    """Holds the crash of a process that the program may be able to do without."""

    finding: Finding
    parent: int
    steps: int
    time: float
    looked: float = 0.0


class CrashPolicy:
    """Turns crashes into faults, warnings and skipped samples. The policies for hangs and exits report through it."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self.session = Session(watcher.attempt, watcher.settings, _start_of(watcher.attempt))
        self.analyzer = CrashAnalyzer(watcher.folder, self.pause, watcher.settings.hang_after)
        self.helper_crashes: list[HelperCrash] = []
        self.ranks = RankStates(watcher, self)
        self._has_signalled = False

    def crashed(self, process: Process) -> None:
        """Handle a process that waits in its signal handler."""
        evidence = process.log.crash()
        assert evidence is not None
        if self._was_replaced(process):
            process.log.release()
            return
        if self.ranks.takes_crash(process, evidence):
            return
        incident = self.analyzer.examine(process, ending_of(-evidence.signal), evidence)
        finding = self.finding(incident)
        if self._was_replaced(process):
            process.log.release()
            return
        trains = finding.step is not None or process.about.get("serving")
        is_needed = process.is_worker or incident.in_flight or trains or process.is_program
        if self._watcher.namespace:  # we may be killed as soon as the process dies
            self._leave_for_launcher(finding, is_needed=bool(is_needed))
        process.log.release()
        if evidence.fatal or self._dies(process):
            process.settled = True
            if not is_needed:
                self.helper_crashes.append(
                    HelperCrash(finding, process.about["parent"], self.steps(), time.monotonic())
                )
                return
            self.skip_or_stop(incident, finding)
        ipc.take(self._watcher.folder, "crash", process.pid)

    def _leave_for_launcher(self, finding: Finding, *, is_needed: bool) -> None:
        crash = {"fault": serialize(finding, self.session.started), "is_needed": is_needed, "steps": self.steps()}
        ipc.post(self._watcher.folder, "crash", finding.pid or 0, {**crash, "time": time.time()})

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
            incident = self.analyzer.examine(process, ending_of(death["status"]), process.log.crash())
            self.skip_or_stop(incident, self.finding(incident))
        else:
            ipc.post(watcher.folder, ipc.DECISION, pid, {})

    def end_program(self) -> None:
        """Send SIGTERM to the program, once, unless the policy is warn."""
        if self.session.policy != "warn" and not self._has_signalled:
            self._has_signalled = True
            self._watcher.program.signal_all(signal.SIGTERM)

    def review(self, programs: list[Process]) -> bool:
        """Return True if a helper's crash has become the fault, because a pool or a queue waits for it for ever."""
        for crash in list(self.helper_crashes):
            now = time.monotonic()
            if now - max(crash.time, crash.looked) < RECENT_SECONDS:
                continue
            crash.looked = now
            if self._watcher.clock.seconds < RECENT_SECONDS / 2:
                self.warn_of(crash)
            elif self.is_awaited(crash, programs):
                return True
        return False

    def is_awaited(self, crash: HelperCrash, programs: list[Process]) -> bool:
        """Return whether a pool or a queue waits for the crashed helper, and record the fault if so."""
        parent = next((process for process in programs if process.pid == crash.parent), None)
        if not parent or not hangs.sample(parent).waits_in("/multiprocessing/pool.py", "/multiprocessing/queues.py"):
            return False
        self.helper_crashes.remove(crash)
        crash.finding.step = self.step_of(parent)
        crash.finding.notes.append(f"{name_of(parent)} is waiting for it")
        self.session.fault(crash.finding, fatal=True)
        ipc.take(self._watcher.folder, "crash", crash.finding.pid or 0)
        self.end_program()
        return True

    def skip_or_stop(self, incident: Incident, finding: Finding) -> None:
        """Drop a worker's blamed sample if the policy allows, or else record the fault. Then tell its parent."""
        session, process = self.session, incident.process
        key = incident.answer.get("key")
        if session.may_skip and process.is_worker and key:
            session.skipped(finding)
            ipc.post(self._watcher.folder, ipc.DECISION, process.pid, {"drop": key})
            return
        session.fault(finding, fatal=True)
        ipc.post(self._watcher.folder, ipc.DECISION, process.pid, {})

    def warn_of(self, crash: HelperCrash) -> None:
        """Warn of a helper's crash that the program has survived."""
        finding = crash.finding
        self.warn_of_survived(finding.message, finding.native_function, finding.location)
        ipc.take(self._watcher.folder, "crash", finding.pid or 0)

    def warn_of_survived(self, inner: Message, function: str | None, location: Frame | None) -> None:
        """Warn of the crash that `inner` describes."""
        message = Message("crashes.survived", inner=inner, function=function)
        self.session.warn(message.code, message.cause, location=location)

    def finding(self, incident: Incident, hang: Message | None = None) -> Finding:
        """Describe a death, or the hang that the message tells of."""
        process = incident.process
        if incident.ending == "SIGKILL":
            incident.history = history = self.history_of(process)
            if process.namespace == self._watcher.namespace:
                incident.oom_kills = self._watcher.memory.oom_kills()
            elif history:  # a count of 0 shows nothing, as its monitor may have died before it could count this kill
                incident.oom_kills = history.recent_kills or None
        step = self.step_of(process)
        finding = finding_of(incident, 0 if step is None and incident.in_flight else step, hang)
        if incident.blamed:
            from firstfault._diagnosis.samples.keeping import store

            keys = [] if (key := incident.answer.get("sample")) is None else [key]
            blamed = Blamed(incident.answer["dataset"], keys, "dataset" if keys else "stream")
            store(self.session, finding, blamed, is_final=not self.session.may_skip)
        if finding.sample is not None and (identity := incident.answer.get("identity")):
            from firstfault._diagnosis.quarantine import recording

            recording.record_unloadable(self.session, finding, pickle.loads(bytes.fromhex(identity)))
        return finding

    def history_of(self, process: Process) -> kills.History | None:
        """Return the memory history up to a process's death. One from another namespace gets its own sizes from it."""
        try:
            history = kills.load(self._watcher.attempt, process.namespace)
        except UsageError:
            return None
        samples = history.samples if history else []
        sizes = [
            (sample["time"], size) for sample in samples for pid, size, _ in sample["processes"] if pid == process.pid
        ]
        if history and sizes:
            history.end_at(sizes[-1][0])
        process.memory = process.memory or sizes
        return history

    def logs(self, namespace: str | None) -> list[event_log.Log]:
        """Return the event logs of one namespace that can be read."""
        logs = []
        for path in event_log.paths_in(self._watcher.attempt, namespace):
            with contextlib.suppress(UsageError):
                logs.append(event_log.load(path))
        return logs

    def has_fault(self, like: dict[str, Any] | None = None) -> bool:
        """Return whether we or a remote monitor have recorded a crash or a hang, or one of the process of `like`."""
        logs, _ = event_log.load_all(self._watcher.attempt)
        faults = [event["fault"] for log in logs for event in log.events if event["type"] in ("fault", "skip")]
        if like:
            faults = [fault for fault in faults if all(fault[key] == like[key] for key in ("pid", "namespace"))]
        elif self.session.policy == "skip":
            faults = [event["fault"] for log in logs for event in log.events if event.get("outcome") == "stopped"]
        return any(fault["kind"] in ("crash", "hang") for fault in faults)

    def step_of(self, process: Process) -> int | None:
        """Return the steps that a process, or a worker's parent, has made, or None if it does not train."""
        pid = process.about["parent"] if process.is_worker else process.pid
        logs = self.logs(process.namespace)
        return next((log.steps for log in logs if log.pid == pid and (log.steps or log.calls)), None)

    def steps(self) -> int:
        """Return the steps of all processes together."""
        return sum(log.steps for log in event_log.load_all(self._watcher.attempt)[0])

    def _was_replaced(self, process: Process) -> bool:
        """Return whether new workers have replaced this one after another's crash. One of them will meet its sample."""
        return process.is_worker and self.session.skips > 0 and not process.is_alive()

    def _dies(self, process: Process) -> bool:
        """Wait to see whether the process dies. The handler after ours may recover, as a Java machine's does."""
        progress, give_up = process.log.progress, time.monotonic() + _DYING_SECONDS
        while process.is_alive() and not linux.is_dumping_core(process.pid):
            if time.monotonic() > give_up:
                return False
            self.pause()
        return not process.log.note(crash_log.ENDED) and process.log.progress == progress

    def pause(self) -> bool:
        """Wait a moment, and return whether the program has ended."""
        if has_ended := self._watcher.program.wait(_PAUSE_MS) is not None:  # waiting there passes signals on
            time.sleep(_PAUSE_MS / 1000)
        self._watcher.record_memory()
        return has_ended


def has_left(log: event_log.Log) -> bool:
    """Return whether a rank has logged how it ends."""
    return any(event["type"] == "rank_end" for event in log.events)


def _start_of(attempt: str) -> float | None:
    try:
        return os.path.getmtime(os.path.join(attempt, "lock"))
    except OSError:
        return None
