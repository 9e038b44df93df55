"""Times whole programs that take turns (see turns.py), each in a fresh pair of processes on one processor."""

from __future__ import annotations

import argparse
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from serving import STEADY_HEAP, served
from timing import Targets, Times, alternate_measured

HERE = Path(__file__).resolve().parent
SIDES = ("unwatched", "watched")
TURN_SECONDS = 0.1
FEWEST_ROUNDS = 5
# These have no model and no gradients. Their calls go on the tape all the same, but the report sees no training.
UNTRAINED = ("cache_in_tensor", "q_learning")


def answer(server: subprocess.Popen[str], count: int) -> str:
    """Ask for `count` iterations and return their time, or for 0 and return the digest of the results."""
    print(count, file=server.stdin, flush=True)
    for line in server.stdout:
        if line.startswith("took " if count else "result "):
            return line.split()[1]
    sys.exit(f"{' '.join(server.args)} ended early, with status {server.wait()}")


def iteration_seconds(server: subprocess.Popen[str], count: int) -> float:
    return float(answer(server, count)) / count


def measure(program: Path, size: int, seconds: float) -> Times:
    """Time the iterations of both sides for about `seconds` in all. Exits if their results differ in any bit."""
    path = os.pathsep.join([str(HERE), str(HERE.parent / "build/libraries"), *filter(None, [os.getenv("PYTHONPATH")])])
    settings = {"PYTHONPATH": path, "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
    verdict = "unwatched" if program.stem in UNTRAINED else "healthy"
    with served(str(program), SIDES, os.environ | STEADY_HEAP | settings, [str(size)], verdict) as servers:

        def both(count: int) -> float:
            return sum(iteration_seconds(server, count) for server in servers.values())

        count, pair = 1, both(1)  # with the imports and any compilation
        for _ in range(4):  # a second call may compile again
            pair = both(count)
            count = math.ceil(2 * TURN_SECONDS / pair)
        rounds = max(FEWEST_ROUNDS, round(seconds / (count * pair)))
        sides = {side: partial(iteration_seconds, server, count) for side, server in servers.items()}
        times = alternate_measured(sides, rounds=rounds)
        if len({answer(server, 0) for server in servers.values()}) > 1:
            sys.exit(f"watching changed the results of {program.name}")
    return times


def compare(folder: str, sizes: Sequence[int], seconds: float, *, median: float, worst: float | None = None) -> None:
    """Measure the programs of `folder` that the command line names, or all, and exit with 1 if a target is missed."""
    programs = {program.stem: program for program in sorted((HERE / folder).glob("*.py"))}
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(programs))
    parser.add_argument("--seconds", type=float, default=seconds, help="how long each is timed, both sides together")
    parser.add_argument("--sizes", type=int, nargs="+", default=sizes, choices=sizes)
    options = parser.parse_args()
    if unknown := set(options.names) - programs.keys():
        parser.error(f"no such program: {', '.join(sorted(unknown))}")

    targets, ratios = Targets(), []
    for name in options.names or programs:
        for size in options.sizes:
            times = measure(programs[name], size, options.seconds)
            ratios.append(times.ratio("watched", "unwatched"))
            # A cost that comes only now and then is in the total, and not in the median over the rounds.
            total = sum(times.seconds["watched"]) / sum(times.seconds["unwatched"])
            case = f"{name}, size {size}" if len(sizes) > 1 else name
            label = f"{case} ({times.median('unwatched') * 1000:.3f} ms; total {total:.2f}x)"
            if worst is None:
                targets.show(label, f"{ratios[-1]:.3f}x")
            else:
                targets.at_most(label, ratios[-1], worst)
    targets.show("worst", f"{max(ratios):.3f}x")
    targets.at_most("median", statistics.median(ratios), median)
    targets.finish()
