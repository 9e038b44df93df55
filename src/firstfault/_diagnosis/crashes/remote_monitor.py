"""Does the launcher's work on crashes and memory in one other PID namespace or host, as a process of its own.

It decides on crashes itself, and writes them to its event log. Whether the whole run hangs, and what its exit status
means, only the launcher can tell. A scheduler kills this process with the program's last, so it stores each piece of
evidence before it lets a crashed process die.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import time
import zlib

from firstfault._base import crash_log, debug, linux, monitor_process, namespaces, terminal, unwatched
from firstfault._base.errors import own_failure
from firstfault._base.settings import Settings
from firstfault._diagnosis.crashes import ipc, processes, remote
from firstfault._diagnosis.crashes.watcher import Watcher
from firstfault._store import event_log
from firstfault._store.memory_history import MemoryRecorder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from firstfault._diagnosis.crashes.policy import CrashPolicy
    from firstfault._diagnosis.crashes.processes import Process

POLL_MS = 200
IDLE_SECONDS = 3.0  # it outlives its last process by this long, as a script may be about to start the next
STATUS_SECONDS = 1.0
BEAT_SECONDS = 5


class _NoProgram:
    """Stands for the supervisor, which only the launcher has. That ends the program when it reads of a fault."""

    def __init__(self, publish: Callable[[], None]) -> None:
        self._publish = publish

    def wait(self, milliseconds: int, /) -> None:
        self._publish()
        time.sleep(milliseconds / 1000)

    def signal_all(self, number: int, /) -> None:
        pass


class RemoteWatcher(Watcher):
    """Watches the processes of its namespace, and tells the launcher of their progress."""

    def __init__(self, attempt: str, settings: Settings) -> None:
        super().__init__(attempt, settings, _NoProgram(self._publish), MemoryRecorder(attempt))
        self._status_path = remote.status_path(attempt, namespaces.own_id())
        self._status: dict[str, int] = {}
        self._status_due = 0.0
        self._news = 0
        os.close(os.open(self._status_path, os.O_WRONLY | os.O_CREAT, 0o600))

    @property
    def policy(self) -> CrashPolicy:
        self._publish(paused=True)  # a diagnosis is no hang
        return super().policy

    def run(self) -> None:
        """Watch until the launcher has stopped watching, or no process is left."""
        busy_at = time.monotonic()
        while os.path.isdir(crash_log.folder_of(self.attempt, None)):
            self.poll()
            self._flush_faults()
            if self.programs:
                busy_at = time.monotonic()
            elif time.monotonic() - busy_at > IDLE_SECONDS and self._retire():
                return
            self.program.wait(POLL_MS)
        self.close()
        self.memory.close()
        # After a fault, the launcher waits for as long as a checkpoint is being written.
        while os.path.exists(self._status_path) and any(process.is_alive() for process in self.programs):
            self._publish(written=sum(linux.bytes_written(process.pid) for process in self.programs))
            self.program.wait(POLL_MS)
        self._remove_status()

    def _retire(self) -> bool:
        """End, unless a process has just come. What may explain the program's exit status stays for the launcher."""
        with monitor_process.locked(self.attempt):
            self._update(processes.listing(self.folder))
            if self.programs:
                return False
            for copy in self.living:
                copy.kill()
            self.memory.close()
            self._remove_status()
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self.folder, monitor_process.IDENTITY))
                os.rmdir(self.folder)
            return True

    def _remove_status(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._status_path)

    def _take_requests(self, names: list[str]) -> None:
        for number in ipc.subjects(names, "request"):
            if (request := ipc.take(self.folder, "request", number)) is not None:
                reply = self.hang_policy.answer(request, self.programs)
                self._flush_faults()
                ipc.post(self.folder, "reply", number, reply)

    def _bury(self, process: Process) -> None:
        is_abrupt = not (process.is_worker or process.is_ours or process.log.note(crash_log.ENDED))
        if is_abrupt and (process.log.in_flight() or process.pid in self.work):
            path, process.path = process.path, process.path.removesuffix(crash_log.SUFFIX) + processes.DEAD_SUFFIX
            with contextlib.suppress(OSError):
                os.rename(path, process.path)
        else:
            super()._bury(process)

    def _on_progress(self, progress: object, *, work: int, paused: bool, idles: bool) -> None:
        self.clock.tick(progress, training=False, paused=paused or not self.programs)
        if self._policy:
            self._policy.review(self.programs)
        if time.monotonic() >= self._status_due or self._status.get("paused") != paused:
            self._status_due = time.monotonic() + min(STATUS_SECONDS, (self.settings.hang_after or 1e9) / 4)
            digest = zlib.crc32(repr(progress).encode())
            self._publish(progress=digest, work=work, programs=len(self.programs), paused=paused, idles=idles)

    def _publish(self, **changes: int) -> None:
        """Overwrite the status in place, and close it, which is when NFS passes it on."""
        if self._status != (status := self._status | changes | {"beat": int(time.monotonic() / BEAT_SECONDS)}):
            self._status = status
            with contextlib.suppress(OSError), open(self._status_path, "r+") as file:
                file.write(json.dumps(status).ljust(remote.STATUS_BYTES))

    def _flush_faults(self) -> None:
        """Send the event logs to the file server after a fault. What is written through a mapping stays on its host."""
        paths = event_log.paths_in(self.attempt, self.namespace)
        if self._news != (news := event_log.fault_news(paths)):
            self._news = news
            for path in paths:
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    os.fsync(file.fileno())


def main(attempt: str) -> None:
    """Run the monitor. Every signal but the alarm is blocked, so a scheduler's warning to the job leaves it alone."""
    signal.alarm(0)
    settings = Settings.decode(os.environ["FIRSTFAULT_SETTINGS"])
    terminal.discreet = settings.private
    try:
        RemoteWatcher(attempt, settings).run()
    except Exception as error:
        unwatched.note(attempt, own_failure(f"crashes and hangs on {namespaces.host()}", error), "own-failure")
        if not settings.private:
            debug.keep_traceback(attempt, error)
