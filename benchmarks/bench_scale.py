"""How the cost grows: over a million steps, with ten times the work, and from a fault to its verdict."""

from __future__ import annotations

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import Targets, alternate_measured
from torch import nn
from workloads import MODELS

import firstfault
from firstfault._base import linux

STEPS = 1_000_000
WORKERS = """
import sys, time, torch
def epoch():
    start = time.perf_counter()
    sum(torch.utils.data.DataLoader(torch.ones(50 * workers), num_workers=workers))
    return time.perf_counter() - start
workers = int(sys.argv[1])
print(min(epoch() for _ in range(5)))
"""


@contextlib.contextmanager
def watched() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()):
        with firstfault.watch(out=out) as watch:
            yield Path(out)
        if watch.report["verdict"] != "healthy" or watch.report["coverage"]["unwatched"]:
            sys.exit(f"the run was not watched throughout: {watch.report['coverage']}")


def stepper(model: nn.Module, loss: Callable[[], torch.Tensor]) -> Callable[[int], float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-7)

    def steps(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        return (time.perf_counter() - start) / count

    return steps


def long_run(targets: Targets) -> None:
    with watched() as out:
        model, x = nn.Linear(2, 1, bias=False), torch.ones(2)
        steps = stepper(model, lambda: model(x))
        steps(STEPS // 10)
        early = linux.anonymous_bytes()
        steps(STEPS - STEPS // 10)
        grown = linux.anonymous_bytes() - early
        stored = sum(path.stat().st_blocks * 512 for path in out.rglob("*"))
    targets.at_most("memory gained from step 100,000 to 1,000,000", grown / 1e6, 1, " MB")
    targets.at_most("the run's folder by then", stored / 1e6, 4, " MB")


def watched_step(layers: int, width: int) -> float:
    with watched():
        model, x = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))), torch.ones(16, width)
        steps = stepper(model, lambda: model(x).sum())
        steps(2)
        return steps(5)


def watched_epoch(workers: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "firstfault", "run", "--out", out, "--", sys.executable, "-c", WORKERS]
        return float(subprocess.check_output([*command, str(workers)], stderr=subprocess.DEVNULL))


def checked_mean(clients: int, outlier: float = 1) -> float:
    updates = [[row] for row in np.random.default_rng(0).random((clients, 100_000), np.float32)]
    updates[0][0] *= outlier
    start = time.thread_time()
    firstfault.aggregate(updates, threads=1)
    return time.thread_time() - start


def growth(targets: Targets) -> None:
    """The target leaves a fifth for the caches, which hold less of the larger work."""
    pairs = {
        "parameters (10M to 100M), a step": (partial(watched_step, 4, 1580), partial(watched_step, 4, 5000), 3),
        "tensors (200 to 2,000), a step": (partial(watched_step, 100, 8), partial(watched_step, 1000, 8), 9),
        "workers (2 to 20), an epoch": (partial(watched_epoch, 2), partial(watched_epoch, 20), 1),
        "clients (100 to 1,000), a checked mean": (partial(checked_mean, 100), partial(checked_mean, 1000), 9),
        "clients, with an outlier to name": (partial(checked_mean, 100, 50), partial(checked_mean, 1000, 50), 5),
    }
    for name, (usual, tenfold, rounds) in pairs.items():
        times = alternate_measured({"usual": usual, "tenfold": tenfold}, rounds=rounds)
        targets.at_most(f"ten times the {name}", times.ratio("tenfold", "usual"), 12)


def verdict(name: str, targets: Targets) -> None:
    """In a process of its own, so that the diagnosis has its modules still to import."""
    model, inputs, labels = MODELS[name]()
    shift = torch.ones(())
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()):
        try:
            with firstfault.watch(out=out):
                steps = stepper(model, lambda: nn.functional.cross_entropy(model(inputs) + shift.log(), labels))
                steps(3)
                allowed, shift, start = 10 * steps(5) + 1, -shift, time.perf_counter()
                steps(1)
        except firstfault.Fault as fault:
            found = fault.report["fault"]
    if (found["op"], found["confidence"]) != ("log", "reproduced"):
        sys.exit(f"the verdict is wrong: {found}")
    targets.at_most(f"{name}, from the fault to its verdict", time.perf_counter() - start, round(allowed, 2), " s")


def main() -> None:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    targets = Targets()
    if sys.argv[1:]:
        verdict(sys.argv[1], targets)
        return targets.finish()
    print("Scale", flush=True)
    targets.missed += [name for name in MODELS if subprocess.run([sys.executable, __file__, name]).returncode]
    long_run(targets)
    growth(targets)
    targets.finish()


if __name__ == "__main__":
    main()
