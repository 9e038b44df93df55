"""Finds where every process is when nothing moves, and which one the others wait for."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from firstfault._base import linux
from firstfault._diagnosis.crashes.explanation import name_of
from firstfault._diagnosis.crashes.processes import Process
from firstfault._diagnosis.crashes.stacks import Stacks
from firstfault._native import Evidence
from firstfault._report.formats._crashes import native_frame
from firstfault._store.serialize import place

# What a survey says of one process, as JSON: its `entry` for the report, whether it `is_rank`, is `loading` or `waits`,
# its `namespace`, `location` and `step`, and an `order` in which the likeliest to hold up the others comes first.
# `RankStates` adds a rank's `state`, and to it and its workers `of_rank`.
Standing = dict[str, Any]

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
# A device's driver, and the queue on which a backward pass waits for autograd's thread for that device.
_DEVICE_LIBRARY = re.compile(r"/lib(cuda|cudart|nccl|rccl|amdhip64)[-.][^/]*$")
_DEVICE_FUNCTION = re.compile(r"(cuda|hip)\w*Synchronize|torch::autograd::ReadyQueue::pop")


def is_in_collective(stacks: Stacks) -> bool:
    """Return whether a thread is in the native code of torch.distributed."""
    return any("c10d::" in (frame["function"] or "") for frame in stacks.native)


def waits_for_device(stacks: Stacks) -> bool:
    """Return whether a thread waits for a GPU, which is how a rank waits for NCCL."""
    frames = ((frame["module"] or "", frame["function"] or "") for frame in stacks.native)
    return any(_DEVICE_LIBRARY.search(module) or _DEVICE_FUNCTION.match(function) for module, function in frames)


def sample(process: Process, times: int = 1) -> Stacks:
    """Return a process's stacks. Of several samples the shallowest wins: it is in the loop, not in what that calls."""
    samples: list[Evidence] = []
    while len(samples) < times and (evidence := process.log.sample(_SAMPLE_MS)):
        samples.append(evidence)
        if not linux.is_running(process.pid, evidence.thread):
            break
    return Stacks.of(min(samples, key=lambda evidence: evidence.depth, default=None))


class Survey:
    """Samples the stacks of every process here, and picks the one that the others wait for, here or `elsewhere`."""

    def __init__(self, steps: dict[Process, int | None], *, goes_on: bool) -> None:
        """Take only one sample of each if the program `goes_on`, so as to interrupt it as little as possible."""
        self.stacks = {process: sample(process, 1 if goes_on else _SAMPLES) for process in steps}
        parents = {process.about.get("parent") for process in steps if not process.is_worker}
        self.here = {process: self._standing(process, steps[process], process.pid in parents) for process in steps}
        self.elsewhere: Sequence[Standing] = ()
        self.is_chosen: Callable[[Standing], bool] = bool  # the blocker is one of these, if there are any

    @property
    def standings(self) -> list[Standing]:
        """Return every process's standing, with the blocker's first."""
        everyone = sorted([*self.here.values(), *self.elsewhere], key=lambda it: (not self.is_chosen(it), it["order"]))
        return everyone[:1] + sorted(everyone[1:], key=lambda other: (other["namespace"] or "", other["entry"]["pid"]))

    @property
    def blocker(self) -> Process | None:
        """Return the process that the others wait for, or None if it is in another namespace."""
        first = self.standings[:1]
        return next((process for process, standing in self.here.items() if standing is first[0]), None)

    @property
    def is_deadlock(self) -> bool:
        """Return whether even the blocker is only waiting for another process."""
        return bool(self.standings[0]["waits"])

    def summary(self) -> str:
        """Say in one clause which process is stuck, and where."""
        blocker, *others = everyone = self.standings
        who, where = blocker["entry"]["name"], blocker["entry"]["location"]
        at = f" at {where}" if where else ""
        if blocker["waits"]:
            places = {other["entry"]["location"]: other["entry"]["name"] for other in everyone if other["is_rank"]}
            ranks = [f"{name} at {place}" if place else name for place, name in places.items()][:_MOST_PLACES]
            return f"every process is waiting, {', '.join(ranks) or who + at}"
        text = f"{who} is {'still loading' if blocker['loading'] else 'stuck'}{at}"
        return text + (", and the others wait for it" if others and all(other["waits"] for other in others) else "")

    def entries(self) -> list[dict[str, Any]]:
        """Return the report's `processes`, with the blocker first."""
        return [standing["entry"] for standing in self.standings]

    def _waits(self, process: Process) -> bool:
        stacks = self.stacks[process]
        in_collective = is_in_collective(stacks) or ("world" in process.about and waits_for_device(stacks))
        return in_collective or stacks.waits_in(*_WAITING)

    def _standing(self, process: Process, step: int | None, is_parent: bool) -> Standing:
        loading, is_rank = process.log.in_flight() is not None, "world" in process.about
        waits = not loading and self._waits(process)
        moved = time.time() - (time.monotonic() - process.moved)
        order = [
            not loading,
            waits,
            waits and process.is_worker,
            is_parent,
            waits and not is_rank,
            *process.turn,
            moved,
        ]
        return {
            "entry": self._entry(process),
            "is_rank": is_rank,
            "loading": loading,
            "waits": waits,
            "namespace": process.namespace,
            "location": place(self.stacks[process].place.location),
            "step": step,
            "order": [*order, process.namespace or ""],
        }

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
