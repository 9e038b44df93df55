"""Polls the crash logs in the launcher. A healthy run needs this file alone, so the rest is imported at a fault."""

from __future__ import annotations

import contextlib
import os
import time

from firstfault import _native
from firstfault._base import crash_log, linux
from firstfault._base.crash_log import FOLDER
from firstfault._diagnosis.crashes import ipc, processes
from firstfault._diagnosis.crashes.stalls import StallClock
from firstfault._store import event_log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from firstfault._base.settings import Settings
    from firstfault._diagnosis.crashes.policy import CrashPolicy
    from firstfault._diagnosis.crashes.processes import Process

_MOST_DEAD = 64  # kept, because a parent may tell of a death some time after it
_RACE_SECONDS = 1.0
_LEAST_WORK = 6  # the first steps compile and tune, and say nothing of what is usual


class Watcher:
    """Tracks the living and dead processes, and passes crashes, deaths and stalls to the policy."""

    def __init__(self, attempt: str, settings: Settings, program: _native.Supervisor) -> None:
        self.attempt, self.settings, self.program = attempt, settings, program
        self.folder = os.path.join(attempt, FOLDER)
        self.living: list[Process] = []
        self.dead: list[Process] = []
        self.clock = StallClock()
        self.oom_kills = linux.oom_kills()
        self._policy: CrashPolicy | None = None

    @property
    def policy(self) -> CrashPolicy:
        """Return the policy, which is imported and made on first use."""
        if self._policy is None:
            from firstfault._diagnosis.crashes.policy import CrashPolicy

            self._policy = CrashPolicy(self)
        return self._policy

    def poll(self) -> None:
        """Read every crash log and message once, and act on what is new."""
        names = processes.listing(self.folder)
        self._update(names)
        crashed = [process for process in (*self.living, *self.dead) if process.log.held and not process.is_ours]
        if crashed:
            self.policy.crashed(self._first(crashed))
            return
        for pid in ipc.subjects(names, "death"):
            self.policy.died(pid)
        for pid in ipc.subjects(names, "stranded"):
            self.policy.stranded(pid)
        self._end_spare_snapshots()
        self._time_progress()

    def finish(self, status: int) -> None:
        """Explain the program's exit status. Call it when the program has ended, unless a fault has stopped it."""
        self._update(processes.listing(self.folder))
        if self._policy or status > 0 or status == -9:
            self.policy.ended(status)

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
        known = {os.path.basename(process.path) for process in self.living}
        everyone = self.living + processes.open_all(self.folder, [name for name in names if name not in known])
        self.living = []
        for process in everyone:
            if process.update():
                self.living.append(process)
                continue
            self.dead = [*self.dead[-_MOST_DEAD:], process]
            with contextlib.suppress(OSError):
                os.unlink(process.path)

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
        programs = [process for process in self.living if not process.is_ours]
        work: dict[int, int] = {}  # steps and model calls, by process
        for path in event_log.paths(self.attempt):
            with contextlib.suppress(_native.EventLogError):
                pid, steps, calls = _native.event_log_progress(os.fsencode(path))
                work[pid] = work.get(pid, 0) + steps + calls
        # A process that is still importing, or building its dataset, shows it only by growing.
        own = {
            process.pid: (process.progress or work.get(process.pid) or -(process.peak >> 20)) for process in programs
        }
        paused = not programs or any(process.log.note(crash_log.PAUSED) for process in programs)
        clock, limit, total = self.clock, self.settings.hang_after, sum(work.values())
        clock.tick((total, own), training=total >= _LEAST_WORK, paused=paused)
        if self._policy and self._policy.review(programs):
            return
        idles = any(process.about.get("idles") for process in programs)  # a service waits for work as long as it takes
        if not clock.reported and (clock.seconds >= limit if limit else clock.is_unusual and not idles):
            clock.reported = True
            (self.policy.hung if limit else self.policy.stalled)(programs)
