"""A watched training step against an unwatched one, on one thread, and the peak memory of each.

Each side is a process of its own, so the unwatched one has never loaded firstfault. They take turns on one processor.
Where a process's memory happens to lie moves its speed by a few percent, so every side is started several times.
"""

from __future__ import annotations

import os
import resource
import statistics
import subprocess
import sys
import time
from functools import partial

from serving import STEADY_HEAP, served
from timing import Targets, Times, alternate_measured

# For each model: the steps in one turn, the rounds, and the target.
PLANS = {"MLP": (20, 30, 1.04), "LeNet": (2, 24, 1.01), "transformer": (1, 6, 1.01)}
SIDES = ("unwatched", "watched", "unwatched again")
STARTS = 6


def serve() -> None:
    """Answer each line of stdin with a figure."""
    import torch
    from workloads import make_step

    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    steps = {name: make_step(name) for name in PLANS}
    for line in sys.stdin:
        name, mode = line.split()
        if mode == "memory":
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, flush=True)
            continue
        with torch.autograd.set_detect_anomaly(mode == "anomaly"):
            steps[name]()  # the other side has had the caches
            start = time.process_time()
            for _ in range(PLANS[name][0]):
                steps[name]()
            print((time.process_time() - start) / PLANS[name][0], flush=True)


def ask(server: subprocess.Popen[str], name: str, mode: str = "plain") -> float:
    print(name, mode, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def launcher_megabytes(server: subprocess.Popen[str]) -> float:
    with open(f"/proc/{server.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def main() -> None:
    pooled = {name: Times({side: [] for side in SIDES}) for name in PLANS}
    anomaly, memory = {}, {side: [] for side in SIDES}
    for _ in range(STARTS):
        with served(__file__, SIDES, os.environ | STEADY_HEAP) as servers:
            for name, (_, rounds, _) in PLANS.items():
                times = alternate_measured({side: partial(ask, servers[side], name) for side in SIDES}, rounds=rounds)
                for side in SIDES:
                    pooled[name].seconds[side] += times.seconds[side]
            for side in SIDES:
                launcher = launcher_megabytes(servers[side]) if side == "watched" else 0
                memory[side].append(ask(servers[side], "-", "memory") + launcher)
            for name in PLANS.keys() - anomaly.keys():
                modes = {mode: partial(ask, servers["unwatched"], name, mode) for mode in ("plain", "anomaly")}
                anomaly[name] = alternate_measured(modes, rounds=7).ratio("anomaly", "plain")

    print("Training step")
    targets = Targets()
    for name, times in pooled.items():
        targets.show(f"{name}, unwatched", f"{times.median('unwatched') * 1000:.2f} ms")
        targets.at_most(f"{name}, watched", times.ratio("watched", "unwatched"), PLANS[name][2])
        targets.show(f"{name}, unwatched again (the noise)", f"{times.ratio('unwatched again', 'unwatched'):.3f}x")
        targets.show(f"{name}, detect_anomaly", f"{anomaly[name]:.2f}x")
    plain, watched = (statistics.median(memory[side]) for side in SIDES[:2])
    targets.show("peak memory, unwatched", f"{plain:.0f} MB")
    targets.at_most("peak memory, watched, with the launcher's", watched, round(plain * 1.05 + 32), " MB")
    targets.finish()


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
