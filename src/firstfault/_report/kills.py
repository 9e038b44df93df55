"""Says what a memory history shows about a kill that left no other trace."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from firstfault._base.catalogue import Message
from firstfault._base.errors import UsageError
from firstfault._base.findings import Finding
from firstfault._report import checking, model
from firstfault._report.formats._crashes import size
from firstfault._store import memory_history
from firstfault._store.serialize import serialize

if TYPE_CHECKING:
    from firstfault._report.report import Events, Part

Likelihood = Literal["unlikely", "possible", "likely"]
RANKING: tuple[Likelihood, ...] = ("unlikely", "possible", "likely")
FULL, HIGH, HALF = 0.95, 0.85, 0.5  # shares of the limit
LEAST_RISE = 0.05  # of the limit over a whole run, at the pace of both its last tenth and its last hundredth
LEAST_RISE_SECONDS = 3.0  # memory that has been flat for less than this may only have paused
UNSEEN_SECONDS = 0.5  # about how long a run may outlive its last sample, while its memory moves
RECENT_SECONDS = 10.0
UNCOUNTED_SECONDS = 3.0  # a kill shows in the first sample after it
SAME_END_SECONDS = 30.0  # histories that end further apart than this were not ended by one kill
_SHOWN_SECONDS = (3600, 600, 60, 10, 1, 0)


@dataclass
class History:
    """Holds one namespace's samples, of which there is at least one."""

    namespace: str | None
    host: str
    ended: bool
    samples: list[dict[str, Any]]

    @property
    def recent_kills(self) -> int:
        """Return how many processes the kernel killed for lack of memory in the last seconds."""
        last = self.samples[-1]
        earlier = [sample for sample in self.samples if last["time"] - sample["time"] > RECENT_SECONDS]
        return max((last["oom_kills"] or 0) - ((earlier[-1]["oom_kills"] or 0) if earlier else 0), 0)

    def end_at(self, time: float) -> None:
        """Drop the samples after a process was last seen, but keep the kills that were counted just after."""
        soon = [sample["oom_kills"] or 0 for sample in self.samples if sample["time"] <= time + UNCOUNTED_SECONDS]
        self.samples = [sample for sample in self.samples if sample["time"] <= time]
        self.samples[-1]["oom_kills"] = max(soon)

    def assess(self) -> tuple[Likelihood, Message]:
        """Return how likely it is that memory ran out as the history stops, and the evidence in a sentence."""
        last = self.samples[-1]
        used, limit = last["used"], last["limit"]
        facts = {"used": size(used), "limit": size(limit), "percent": 100 * used // limit, "group": last["is_group"]}
        if kills := self.recent_kills:
            return "likely", Message("crashes.memory_counted", kills=kills, **facts)
        before = self.samples[-2:][0]
        speed = (used - before["used"]) / max(last["time"] - before["time"], 0.1)
        has_filled = used >= FULL * limit and all(self._rise(part) >= LEAST_RISE * part * limit for part in (0.1, 0.01))
        if has_filled or (HALF * limit <= used < limit <= used + speed * UNSEEN_SECONDS):
            return "likely", Message("crashes.memory_rising", **facts)
        if used >= HIGH * limit:
            return "possible", Message("crashes.memory_high", **facts)
        return "unlikely", Message("crashes.memory_low", **facts)

    def _rise(self, part: float) -> int:
        """Return by how much the peak of this last part of the run exceeds all that came before."""
        end = self.samples[-1]["time"]
        since = end - max((end - self.samples[0]["time"]) * part, LEAST_RISE_SECONDS)
        earlier = [sample["used"] for sample in self.samples if sample["time"] < since] or [self.samples[0]["used"]]
        return int(max(sample["used"] for sample in self.samples) - max(earlier))

    def traced(self) -> dict[str, Any]:
        """Return the `memory` of a fault, for all that the limit applies to."""
        last = self.samples[-1]
        history = excerpt([(sample["time"], sample["used"]) for sample in self.samples])
        return {"history": history, "limit": last["limit"], "oom_kills": self.recent_kills or None}


def excerpt(sizes: Sequence[tuple[float, int]]) -> list[dict[str, Any]]:
    """Choose a few of these times and sizes, ever more closely toward the end."""
    chosen = list(sizes[:1])
    for age in _SHOWN_SECONDS:
        chosen += [sample for sample in sizes if sizes[-1][0] - sample[0] >= age][-1:]
    return [{"seconds_before": round(sizes[-1][0] - at, 1), "bytes": used} for at, used in sorted(set(chosen))]


def load(attempt: str, namespace: str | None) -> History | None:
    """Return a namespace's history, or None if it has no samples. Raise UsageError if it is damaged."""
    header, samples = memory_history.read(path := memory_history.path_of(attempt, namespace))
    if not samples:
        return None
    checking.check(header, model.MemoryHeader, path)
    checking.check(samples, list[model.MemorySample], path)
    return History(namespace, header["host"], header["ended"], samples)


def explain(position: int, part: Part, run: model.Run, events: Events, damage: list[str]) -> None:
    """Add `memory` to a run that was killed with its launcher, and a fault if memory probably ran out."""
    histories: list[History] = []
    for namespace in memory_history.recorded(part.attempt):
        try:
            histories += filter(None, [load(part.attempt, namespace)])
        except UsageError as error:
            damage.append(str(error))
    end = max((history.samples[-1]["time"] for history in histories), default=0)
    cut = [
        history for history in histories if not history.ended and end - history.samples[-1]["time"] < SAME_END_SECONDS
    ]
    if not cut:
        return
    history = max(cut, key=lambda one: (RANKING.index(one.assess()[0]), bool(one.samples[-1]["processes"])))
    likelihood, evidence = history.assess()
    evidence = evidence.with_parameters(host=history.namespace and history.host)
    run["memory"] = {**history.traced(), "out_of_memory": likelihood, "summary": evidence.cause}  # type: ignore[typeddict-item]
    faults = events.setdefault("fault", [])
    if likelihood == "likely" and not any(event["outcome"] == "stopped" for event in faults):
        fault = serialize(_finding(history, evidence), math.inf) | {"rank": None, "round": None, "client": None}
        fault |= {"host": history.namespace and history.host, "namespace": history.namespace}
        faults.append(
            {"type": "fault", "outcome": "raised", "fault": fault, "part": position, "writer": None, "namespace": None}
        )


def _finding(history: History, evidence: Message) -> Finding:
    processes: list[list[int]] = next(
        (sample["processes"] for sample in reversed(history.samples) if sample["processes"]), []
    )
    finding = Finding.of(Message("crashes.run_killed", evidence=evidence), "crash", "inferred", signal="SIGKILL")
    finding.step = max((steps for _, _, steps in processes), default=0) or None
    finding.memory = history.traced()
    if processes:
        finding.notes.append(f"the largest process, pid {processes[0][0]}, held {size(processes[0][1])}")
    return finding
