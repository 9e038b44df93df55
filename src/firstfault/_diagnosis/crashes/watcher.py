"""Polls the crash logs of one namespace. A healthy run needs this file alone, so the rest is imported at a fault."""

from __future__ import annotations

import contextlib
import os
import time

from firstfault import _native
from firstfault._base import crash_log, linux, namespaces
from firstfault._diagnosis.crashes import ipc, processes
from firstfault._diagnosis.crashes.remote import RemoteMonitors
from firstfault._diagnosis.crashes.stalls import StallClock
from firstfault._store import event_log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    from firstfault._base.settings import Settings
    from firstfault._diagnosis.crashes.hang_policy import HangPolicy
    from firstfault._diagnosis.crashes.policy import CrashPolicy
    from firstfault._diagnosis.crashes.processes import Process
    from firstfault._store.memory_history import MemoryRecorder

    class Program(Protocol):
        """Waits for the program and signals it, as `_native.Supervisor` does."""

        def wait(self, milliseconds: int, /) -> int | None:
            """Return the exit status, or None if the time passes first."""

        def signal_all(self, number: int, /) -> None:
            """Signal the program and its descendants."""


_MOST_DEAD = 64  # kept, because a parent may tell of a death some time after it
_RACE_SECONDS = 1.0
_LEAST_WORK = 6  # the first steps compile and tune, and say nothing of what is usual


class Watcher:
    """Tracks the living and dead processes, and passes crashes, deaths and stalls to the policy."""

    def __init__(self, attempt: str, settings: Settings, program: Program, memory: MemoryRecorder) -> None:
        self.attempt, self.settings, self.program, self.memory = attempt, settings, program, memory
        self.namespace = namespaces.current()
        self.folder = crash_log.folder_of(attempt, self.namespace)
        self.living: list[Process] = []
        self.dead: list[Process] = []
        self.remote = RemoteMonitors(attempt)  # only the launcher updates it
        self.clock = StallClock()
        self.work: dict[int, tuple[int, int]] = {}  # steps and model calls, by process
        self._policy: CrashPolicy | None = None
        self._hang_policy: HangPolicy | None = None

    @property
    def programs(self) -> list[Process]:
        """Return the living processes, without firstfault's own copies."""
        return [process for process in self.living if not process.is_ours]

    @property
    def policy(self) -> CrashPolicy:
        """Return the policy, which is imported and made on first use."""
        if self._policy is None:
            from firstfault._diagnosis.crashes.policy import CrashPolicy

            self._policy = CrashPolicy(self)
        return self._policy

    @property
    def hang_policy(self) -> HangPolicy:
        """Return the policy for hangs, which is imported and made on first use."""
        from firstfault._diagnosis.crashes.hang_policy import HangPolicy

        policy = self.policy
        self._hang_policy = self._hang_policy or HangPolicy(self, policy)
        return self._hang_policy

    def poll(self) -> None:
        """Read every crash log and message once, and act on what is new."""
        names = processes.listing(self.folder)
        self._update(names)
        self.record_memory()
        crashed = [process for process in (*self.living, *self.dead) if process.log.held and not process.is_ours]
        decided = ipc.subjects(names, ipc.DECISION)
        if crashed := [process for process in crashed if not process.awaits_decision or process.pid in decided]:
            self.policy.crashed(self._first(crashed))
            return
        for pid in ipc.subjects(names, "death"):
            self.policy.died(pid)
        self._take_requests(names)
        self._end_spare_snapshots()
        self._time_progress()

    def record_memory(self) -> None:
        """Add to the memory history, if a sample is due."""
        sizes = {process.pid: process.memory[-1][1] for process in self.programs if process.memory}
        self.memory.record({pid: (size, self.work.get(pid, (0, 0))[0]) for pid, size in sizes.items()})

    def bytes_written_outside(self) -> int:
        """Return what has been written by the processes that are not the launcher's descendants, as under `srun`."""
        self.remote.update()
        family = linux.descendants(os.getpid())
        outside = [process for process in self.programs if process.pid not in family and process.is_alive()]
        return self.remote.total("written") + sum(linux.bytes_written(process.pid) for process in outside)

    def finish(self, status: int) -> None:
        """Explain the program's exit status. Call it when the program has ended, unless a fault has stopped it."""
        self._update(processes.listing(self.folder))
        self.remote.update()
        if (
            self._policy
            or status > 0
            or status == -9
            or (self.remote.statuses and status)
            or self.remote.messages("crash")
        ):
            from firstfault._diagnosis.crashes.exit_policy import ExitPolicy

            ExitPolicy(self, self.policy).ended(status)

    def close(self) -> None:
        """Release every process that waits for us, and end our copies. It may be called again."""
        with contextlib.suppress(OSError):
            os.rename(self.folder, closed := f"{self.folder}-closed")  # so that nothing new can appear in it
            names = processes.listing(closed)
            known = {process.pid for process in self.living}
            self.living += [process for process in processes.open_all(closed, names) if process.pid not in known]
            for name in names:
                os.unlink(os.path.join(closed, name))
            os.rmdir(closed)
        ours = [process for process in self.living if process.is_ours]
        for copy in ours:
            copy.kill()
        killed = ours + processes.kill_orphans(self.living)
        give_up = time.monotonic() + 2
        while any(process.is_alive() for process in killed) and time.monotonic() < give_up:
            time.sleep(0.001)

    def _first(self, crashed: list[Process]) -> Process:
        """Choose, of the workers that crash together, the one with the earliest batch, so that every run reports the
        same.
        """
        first = min(crashed, key=lambda process: getattr(process.log.crash(), "time_ns", 0))
        if not first.is_worker:
            return first
        peers = [
            process for process in self.living if process.is_worker and process.about["parent"] == first.about["parent"]
        ]
        give_up = time.monotonic() + _RACE_SECONDS
        while (
            any(process.turn < first.turn and not process.log.held for process in peers) and time.monotonic() < give_up
        ):
            time.sleep(0.01)
        return min([first, *(process for process in peers if process.log.held)], key=lambda process: process.turn)

    def _update(self, names: list[str]) -> None:
        self._read_work()
        known = {os.path.basename(process.path) for process in self.living}
        everyone = self.living + processes.open_all(self.folder, [name for name in names if name not in known])
        self.living = []
        for process in everyone:
            if process.update():
                self.living.append(process)
                continue
            self.dead.append(process)
            self._bury(process)
            if len(self.dead) > _MOST_DEAD:
                Watcher._bury(self, self.dead.pop(0))

    def _bury(self, process: Process) -> None:
        """Dispose of a dead process's file. Our mapping of it stays."""
        with contextlib.suppress(OSError):
            os.unlink(process.path)

    def _read_work(self) -> None:
        self.work = {}
        for path in event_log.paths_in(self.attempt, self.namespace):
            with contextlib.suppress(_native.EventLogError):
                pid, steps, calls = _native.event_log_progress(os.fsencode(path))
                before = self.work.get(pid, (0, 0))
                self.work[pid] = before[0] + steps, before[1] + calls

    def _take_requests(self, names: list[str]) -> None:
        self.remote.update()
        local = [(self.folder, pid) for pid in ipc.subjects(names, "stranded")]
        if stranded := local + self.remote.messages("stranded"):
            self.hang_policy.stranded(stranded)

    def _end_spare_snapshots(self) -> None:
        """Keep only the newest early and late snapshot of each process that lives, or died while loading a sample."""
        needed = {process.pid for process in self.living}
        needed |= {process.pid for process in self.dead if not process.settled and process.log.in_flight()}
        snapshots = [process for process in self.living if process.about.get("role") == "snapshot"]
        kept = set()
        for snapshot in sorted(snapshots, key=lambda process: (process.about["started"], process.pid), reverse=True):
            kind = snapshot.about["parent"], "late" in snapshot.about
            if snapshot.about["parent"] not in needed or kind in kept:
                snapshot.kill()
            kept.add(kind)

    def _time_progress(self) -> None:
        programs, work = self.programs, {pid: sum(counts) for pid, counts in self.work.items()}
        # A process that is still importing, or building its dataset, shows it only by growing.
        own = {
            process.pid: (process.progress or work.get(process.pid) or -(process.peak >> 20)) for process in programs
        }
        paused = any(process.log.note(crash_log.PAUSED) for process in programs)
        idles = any(process.about.get("idles") for process in programs)  # a service waits for work as long as it takes
        self._on_progress((sum(work.values()), own), work=sum(work.values()), paused=paused, idles=idles)

    def _on_progress(self, progress: object, *, work: int, paused: bool, idles: bool) -> None:
        """Judge the progress of the whole run: a step on any host counts."""
        programs, remote, clock, limit = self.programs, self.remote, self.clock, self.settings.hang_after
        paused = paused or bool(remote.total("paused")) or not (programs or remote.total("programs"))
        training = work + remote.total("work") >= _LEAST_WORK
        clock.tick((progress, remote.total("progress")), training=training, paused=paused)
        if self._policy and self._policy.review(programs):
            return
        idles = idles or bool(remote.total("idles"))
        if not clock.reported and (clock.seconds >= limit if limit else clock.is_unusual and not idles):
            clock.reported = True
            (self.hang_policy.hung if limit else self.hang_policy.stalled)(programs)
