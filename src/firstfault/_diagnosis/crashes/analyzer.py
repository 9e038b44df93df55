"""Reads a crash log in the launcher, and has the sample that was being loaded tested."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import Any

from firstfault._base import crash_log, linux
from firstfault._diagnosis.crashes import ipc, processes
from firstfault._diagnosis.crashes.explanation import Incident
from firstfault._diagnosis.crashes.processes import DeadElsewhere, Process
from firstfault._diagnosis.crashes.stacks import Stacks
from firstfault._native import Evidence

PICK_UP_SECONDS = 15.0  # a parent looks for messages whenever it has waited 5 s for a batch
START_SECONDS = 5.0
ANSWER_SECONDS = 400.0
_REQUEST_SECONDS = 1.0  # a late copy fails if another thread was running Python, so it is asked for again


class CrashAnalyzer:
    """Gathers the evidence about one dead or hung process."""

    def __init__(self, folder: str, pause: Callable[[], object], hang_after: float | None) -> None:
        self._folder, self._pause, self._hang_after = folder, pause, hang_after

    def examine(
        self, process: Process, ending: str, evidence: Evidence | None, stacks: Stacks | None = None
    ) -> Incident:
        """Read the process's stacks, and have its sample tested.

        Call while the process, or its parent, waits: later, the program may delete its libraries and its data.
        """
        incident = Incident(process, ending, stacks=stacks or Stacks.of(evidence))
        if evidence:
            incident.reason, incident.reason_code = evidence.reason, evidence.reason_code
        sample = process.log.in_flight(evidence.thread if evidence else 0)
        if sample is None and (evidence is None or evidence.thread != process.pid):
            sample = process.log.in_flight()  # a thread that the loading code started
        is_here = not isinstance(process, DeadElsewhere)
        inherited = linux.files_being_read(process.about["parent"]) if is_here and process.is_worker else []
        files = linux.files_being_read(process.pid) if process.is_alive() else []
        incident.question = {
            "ending": ending,
            "hang_after": self._hang_after,
            "loader": sample.name.rpartition(" ")[0] if sample else None,
            "stream": bool(sample and sample.name.startswith("stream")),
            "index": sample.index if sample else None,
            "batch": process.log.note(crash_log.BATCH).hex(),
            "worker": process.about.get("id"),
            "seed": process.about.get("seed"),
            "files": [path for path in files if path not in inherited],
            "mapped_file": evidence.mapped_file if evidence and evidence.signal == signal.SIGBUS else None,
            "lines": not incident.stacks.frames,
            "heap_damaged": evidence is not None and incident.stacks.in_allocator,
        }
        if not is_here:
            failure = "its job step or container ended with it"
            incident.answer = {"context": process.read(crash_log.CONTEXT), "failure": failure}
        elif process.is_worker:
            incident.answer = self._ask(process, incident.question, process.about["parent"])
        elif sample:
            incident.answer = {
                "context": process.read(crash_log.CONTEXT),
                **self._ask(process, incident.question, process.pid, sample.thread),
            }
        return incident

    def _ask(self, process: Process, question: dict[str, Any], owner: int, thread: int = 0) -> dict[str, Any]:
        """Return the answer of a copy of `owner`. If it has none that takes the question, `thread` is to make one."""
        folder, pid = self._folder, process.pid
        if not ipc.post(folder, "question", pid, question):
            return {"failure": "the run's folder could not be written"}
        if process.is_worker and linux.vitals(owner):
            with contextlib.suppress(OSError):
                os.kill(owner, signal.SIGCHLD)  # it is about to get one anyway, and its handler looks for messages
        role = "tester" if process.is_worker else "snapshot"
        was_alive = process.is_alive()
        start = hopeful = request_at = time.monotonic()
        while (answer := ipc.take(folder, "answer", pid)) is None:
            now = time.monotonic()
            everyone = processes.open_all(folder, processes.listing(folder))
            copies = [
                other for other in everyone if (other.about.get("role"), other.about.get("parent")) == (role, owner)
            ]
            if ipc.is_waiting(folder, "question", pid):
                hopeful = now
                if process.is_worker:  # a parent that has ended it has also forgotten it
                    may_come = linux.vitals(owner) is not None and process.is_alive() == was_alive
                else:  # a copy that was made a moment ago may have no crash log yet
                    may_come = now - start < START_SECONDS
                    if now >= request_at and process.is_alive():
                        request_at = now + _REQUEST_SECONDS
                        if now - start > _REQUEST_SECONDS or not any(copy.is_alive() for copy in copies):
                            process.log.request_copy(thread)
                if not may_come or now - start > PICK_UP_SECONDS:
                    ipc.take(folder, "question", pid)
                    return {"failure": "no process that holds the dataset was ready"}
            elif any(copy.is_alive() for copy in copies):
                hopeful = now
            if now - hopeful > START_SECONDS or now - start > ANSWER_SECONDS:
                return {"failure": "the process that ran the test did not answer"}
            self._pause()
        return answer
