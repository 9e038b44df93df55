"""The launcher's watch over the boxes. A healthy run needs this file alone, so the rest is imported at a fault."""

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
    def __init__(self, attempt: str, settings: Settings, program: _native.Supervisor) -> None:
        self.attempt, self.settings, self.program = attempt, settings, program
        self.folder = os.path.join(attempt, FOLDER)
        self.living: list[Process] = []
        self.dead: list[Process] = []
        self.clock = StallClock()
        self.oom_kills = linux.oom_kills()
        self._rulings: CrashPolicy | None = None

    @property
    def rulings(self) -> CrashPolicy:
        if self._rulings is None:
            from firstfault._diagnosis.crashes.policy import CrashPolicy

            self._rulings = CrashPolicy(self)
        return self._rulings

    def poll(self) -> None:
        names = processes.listing(self.folder)
        self._update(names)
        crashed = [each for each in (*self.living, *self.dead) if each.box.held and not each.is_ours]
        if crashed:
            self.rulings.crashed(self._first(crashed))
            return
        for pid in ipc.subjects(names, "death"):
            self.rulings.died(pid)
        for pid in ipc.subjects(names, "stranded"):
            self.rulings.stranded(pid)
        self._dismiss_copies()
        self._time_progress()

    def finish(self, status: int) -> None:
        """Call when the program has ended, unless a fault has stopped it."""
        self._update(processes.listing(self.folder))
        if self._rulings or status > 0 or status == -9:
            self.rulings.ended(status)

    def close(self) -> None:
        """Lets go of every process that waits for us, and ends ours. It may be called again."""
        with contextlib.suppress(OSError):
            os.rename(self.folder, closed := f"{self.folder}-closed")  # so that nothing new can appear in it
            names = processes.listing(closed)
            known = {each.pid for each in self.living}
            self.living += [each for each in processes.open_all(closed, names) if each.pid not in known]
            for name in names:
                os.unlink(os.path.join(closed, name))
            os.rmdir(closed)
        ours = [each for each in self.living if each.is_ours]
        for copy in ours:
            copy.kill()
        doomed = ours + processes.kill_orphans(self.living)
        give_up = time.monotonic() + 2
        while any(each.is_alive() for each in doomed) and time.monotonic() < give_up:
            time.sleep(0.001)

    def _first(self, crashed: list[Process]) -> Process:
        """Workers race. Of those that crash together, the one with the earliest batch is chosen, in every run."""
        first = min(crashed, key=lambda each: getattr(each.box.crash(), "time_ns", 0))
        if not first.is_worker:
            return first
        peers = [each for each in self.living if each.is_worker and each.about["parent"] == first.about["parent"]]
        give_up = time.monotonic() + _RACE_SECONDS
        while any(each.turn < first.turn and not each.box.held for each in peers) and time.monotonic() < give_up:
            time.sleep(0.01)
        return min([first, *(each for each in peers if each.box.held)], key=lambda each: each.turn)

    def _update(self, names: list[str]) -> None:
        known = {os.path.basename(each.path) for each in self.living}
        everyone = self.living + processes.open_all(self.folder, [name for name in names if name not in known])
        self.living = []
        for process in everyone:
            if process.update():
                self.living.append(process)
                continue
            self.dead = [*self.dead[-_MOST_DEAD:], process]
            with contextlib.suppress(OSError):
                os.unlink(process.path)

    def _dismiss_copies(self) -> None:
        """One standby is kept for each process that lives, or that died with a record in flight."""
        needed = {each.pid for each in self.living}
        needed |= {each.pid for each in self.dead if not each.settled and each.box.in_flight()}
        standbys = [each for each in self.living if each.about.get("role") == "standby"]
        for standby in sorted(standbys, key=lambda each: (each.about["started"], each.pid), reverse=True):
            if standby.about["parent"] not in needed:
                standby.kill()
            needed.discard(standby.about["parent"])

    def _time_progress(self) -> None:
        programs = [each for each in self.living if not each.is_ours]
        work: dict[int, int] = {}  # steps and model calls, by process
        for path in event_log.paths(self.attempt):
            with contextlib.suppress(_native.EventLogError):
                pid, steps, calls = _native.event_log_progress(os.fsencode(path))
                work[pid] = work.get(pid, 0) + steps + calls
        # A process that is still importing, or building its dataset, shows it only by growing.
        own = {each.pid: (each.progress or work.get(each.pid) or -(each.peak >> 20)) for each in programs}
        excused = not programs or any(each.box.note(crash_log.EXCUSED) for each in programs)
        clock, limit, total = self.clock, self.settings.hang_after, sum(work.values())
        clock.tick((total, own), training=total >= _LEAST_WORK, excused=excused)
        if self._rulings and self._rulings.review(programs):
            return
        idles = any(each.about.get("idles") for each in programs)  # a service waits for work as long as it takes
        if not clock.reported and (clock.seconds >= limit if limit else clock.is_unusual and not idles):
            clock.reported = True
            (self.rulings.hung if limit else self.rulings.stalled)(programs)
