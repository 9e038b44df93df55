"""Finds where every process is when nothing moves, and which one the others wait for."""

from typing import Any

from firstfault._base import linux
from firstfault._diagnosis.crashes.explanation import name_of
from firstfault._diagnosis.crashes.processes import Process
from firstfault._diagnosis.crashes.stacks import Stacks
from firstfault._native import Evidence
from firstfault._report.formats._crashes import native_frame

_SAMPLES = 32
_SAMPLE_MS = 1000
_MOST_FRAMES = 12
_MOST_PLACES = 4
_WAITING = (
    "/multiprocessing/connection.py",
    "/multiprocessing/queues.py",
    "/multiprocessing/pool.py",
    "/multiprocessing/popen_fork.py",
    "/multiprocessing/forkserver.py",
    "/concurrent/futures/_base.py",
    "/subprocess.py",
    "/torch/utils/data/dataloader.py",
    "/torch/distributed/distributed_c10d.py",
    "/torch/distributed/elastic/agent/server/api.py",
)


def sample(process: Process, times: int = 1) -> Stacks:
    """Return a process's stacks. Of several samples the shallowest wins: it is in the loop, not in what that calls."""
    samples: list[Evidence] = []
    while len(samples) < times and (evidence := process.log.sample(_SAMPLE_MS)):
        samples.append(evidence)
        if not linux.is_running(evidence.thread):
            break
    return Stacks.of(min(samples, key=lambda evidence: evidence.depth, default=None))


class Survey:
    """Samples the stacks of every process, and picks the `blocker` that the others wait for."""

    def __init__(self, processes: list[Process], *, goes_on: bool) -> None:
        """Take only one sample of each if the program `goes_on`, so as to interrupt it as little as possible."""
        self.stacks = {process: sample(process, 1 if goes_on else _SAMPLES) for process in processes}
        parents = {process.about.get("parent") for process in processes if not process.is_worker}

        def likeliest_first(process: Process) -> tuple[object, ...]:
            loading = process.log.in_flight() is not None
            waits = not loading and self._waits(process)
            return not loading, waits, waits and process.is_worker, process.pid in parents, process.turn, process.moved

        self.blocker = min(processes, key=likeliest_first)

    @property
    def is_deadlock(self) -> bool:
        """Return whether even the blocker is only waiting for another process."""
        return self.blocker.log.in_flight() is None and self._waits(self.blocker)

    def _waits(self, process: Process) -> bool:
        stacks = self.stacks[process]
        in_collective = any("c10d::" in (frame["function"] or "") for frame in stacks.native)
        return in_collective or stacks.waits_in(*_WAITING)

    def summary(self) -> str:
        """Say in one clause which process is stuck, and where."""
        blocker = self.blocker
        who, where = name_of(blocker), str(self.stacks[blocker].place)
        at = f" at {where}" if where else ""
        if blocker.log.in_flight():
            text = f"{who} is still loading{at}"
        elif self._waits(blocker):
            places = {str(stacks.place): process for process, stacks in self.stacks.items() if "world" in process.about}
            ranks = [f"{name_of(process)} at {place}" for place, process in places.items()][:_MOST_PLACES]
            return f"every process is waiting, {', '.join(ranks) or who + at}"
        else:
            text = f"{who} is stuck{at}"
        others = len(self.stacks) - 1
        waiting = others and all(self._waits(process) for process in self.stacks if process is not blocker)
        return text + (", and the others wait for it" if waiting else "")

    def entries(self) -> list[dict[str, Any]]:
        """Return the report's `processes`, with the blocker first."""
        return [
            self._entry(process)
            for process in sorted(self.stacks, key=lambda process: (process is not self.blocker, process.pid))
        ]

    def _entry(self, process: Process) -> dict[str, Any]:
        stacks = self.stacks[process]
        frames = stacks.frames[:_MOST_FRAMES]
        frames += [frame for frame in stacks.place.stack[:_MOST_FRAMES] if frame not in frames]
        state = "loading" if process.log.in_flight() else "waiting" if self._waits(process) else "busy or blocked"
        return {
            "pid": process.pid,
            "name": name_of(process),
            "state": state if frames or stacks.native else "not answering",
            "location": str(stacks.place) or None,
            "python_stack": [f"{frame.function} at {frame.file}:{frame.line}" for frame in frames],
            "native_stack": [native_frame(frame) for frame in stacks.native[:_MOST_FRAMES]],
        }
