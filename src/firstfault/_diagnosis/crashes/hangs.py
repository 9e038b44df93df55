"""Where every process stands when nothing moves, and which one the others wait for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from firstfault._base import linux
from firstfault._diagnosis.crashes.explanation import name_of
from firstfault._diagnosis.crashes.stacks import Stacks
from firstfault._report.formats._crashes import native_frame

if TYPE_CHECKING:
    from firstfault._diagnosis.crashes.processes import Process
    from firstfault._native import Evidence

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
    """Of a running process, the shallowest of several samples: it is in the loop itself, not in what the loop calls."""
    samples: list[Evidence] = []
    while len(samples) < times and (evidence := process.box.sample(_SAMPLE_MS)):
        samples.append(evidence)
        if not linux.is_running(evidence.thread):
            break
    return Stacks.of(min(samples, key=lambda each: each.depth, default=None))


class Survey:
    def __init__(self, processes: list[Process], *, goes_on: bool) -> None:
        """A program that goes on is interrupted as little as possible."""
        self.stacks = {process: sample(process, 1 if goes_on else _SAMPLES) for process in processes}
        parents = {process.about.get("parent") for process in processes if not process.is_worker}

        def innocence(process: Process) -> tuple[object, ...]:
            loading = process.box.in_flight() is not None
            waits = not loading and self._waits(process)
            return not loading, waits, waits and process.is_worker, process.pid in parents, process.turn, process.moved

        self.culprit = min(processes, key=innocence)

    @property
    def is_deadlock(self) -> bool:
        return self.culprit.box.in_flight() is None and self._waits(self.culprit)

    def _waits(self, process: Process) -> bool:
        stacks = self.stacks[process]
        in_collective = any("c10d::" in (frame["function"] or "") for frame in stacks.native)
        return in_collective or stacks.waits_in(*_WAITING)

    def summary(self) -> str:
        culprit = self.culprit
        who, where = name_of(culprit), str(self.stacks[culprit].place)
        at = f" at {where}" if where else ""
        if culprit.box.in_flight():
            text = f"{who} is still loading{at}"
        elif self._waits(culprit):
            places = {str(stacks.place): each for each, stacks in self.stacks.items() if "world" in each.about}
            ranks = [f"{name_of(each)} at {place}" for place, each in places.items()][:_MOST_PLACES]
            return f"every process is waiting, {', '.join(ranks) or who + at}"
        else:
            text = f"{who} is stuck{at}"
        others = len(self.stacks) - 1
        waiting = others and all(self._waits(each) for each in self.stacks if each is not culprit)
        return text + (", and the others wait for it" if waiting else "")

    def entries(self) -> list[dict[str, Any]]:
        """The one that the others wait for comes first."""
        return [
            self._entry(each) for each in sorted(self.stacks, key=lambda each: (each is not self.culprit, each.pid))
        ]

    def _entry(self, process: Process) -> dict[str, Any]:
        stacks = self.stacks[process]
        frames = stacks.frames[:_MOST_FRAMES]
        frames += [frame for frame in stacks.place.stack[:_MOST_FRAMES] if frame not in frames]
        state = "loading" if process.box.in_flight() else "waiting" if self._waits(process) else "busy or blocked"
        return {
            "pid": process.pid,
            "name": name_of(process),
            "state": state if frames or stacks.native else "not answering",
            "location": str(stacks.place) or None,
            "python_stack": [f"{frame.function} at {frame.file}:{frame.line}" for frame in frames],
            "native_stack": [native_frame(frame) for frame in stacks.native[:_MOST_FRAMES]],
        }
