"""What the benchmarks share. The sides take turns, so that a machine whose speed drifts slows them all alike.

times = alternate({"ours": ours, "theirs": theirs})
targets = Targets()
targets.at_least("ours against theirs", times.ratio("theirs", "ours"), 2)
targets.finish()
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Times:
    seconds: dict[str, list[float]]  # for each side, the time of one call in each round

    def median(self, side: str) -> float:
        return statistics.median(self.seconds[side])

    def best(self, side: str) -> float:
        return min(self.seconds[side])

    def ratio(self, side: str, base: str) -> float:
        """How many times as long `side` takes as `base`: the median over the rounds, each compared within itself."""
        return statistics.median(a / b for a, b in zip(self.seconds[side], self.seconds[base], strict=True))


def alternate(
    sides: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 21,
    calls: int = 1,
    before: Callable[[str], object] | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> Times:
    """Time `calls` calls of each side in each round, after one round to warm up.

    `before` is called with the side's name ahead of each turn, and is not timed. For work on the calling thread alone,
    `clock=time.thread_time` leaves out the time that other processes take.
    """

    def turn(name: str) -> float:
        if before is not None:
            before(name)
        side = sides[name]
        start = clock()
        for _ in range(calls):
            side()
        return (clock() - start) / calls

    return alternate_measured({name: lambda name=name: turn(name) for name in sides}, rounds=rounds)


def alternate_measured(sides: Mapping[str, Callable[[], float]], *, rounds: int = 21) -> Times:
    """The same for sides that return their own figure, such as a time measured in another process."""
    names = list(sides)
    for name in names:
        sides[name]()
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        # Every other round runs backwards, so that no side always finds the caches as one other left them.
        for name in reversed(names) if index % 2 else names:
            seconds[name].append(sides[name]())
    return Times(seconds)


class Targets:
    """Prints each figure beside its target."""

    def __init__(self) -> None:
        self.missed: list[str] = []

    def show(self, label: str, figure: str) -> None:
        """A figure that has no target."""
        print(f"  {label:<64} {figure}", flush=True)

    def at_least(self, label: str, value: float, target: float, unit: str = "x") -> None:
        self._judge(label, f"{value:.3f}{unit}, target at least {target:g}{unit}", value >= target)

    def at_most(self, label: str, value: float, target: float, unit: str = "x") -> None:
        self._judge(label, f"{value:.3f}{unit}, target at most {target:g}{unit}", value <= target)

    def finish(self) -> None:
        """Exit with status 1 if a target was missed."""
        if self.missed:
            sys.exit("missed: " + "; ".join(self.missed))

    def _judge(self, label: str, figure: str, met: bool) -> None:
        self.show(label, f"{figure}: {'met' if met else 'MISSED'}")
        if not met:
            self.missed.append(label)
