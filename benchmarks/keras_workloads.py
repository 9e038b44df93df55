"""What bench_keras.py and bench_tensorflow.py share: three models with their data, and the timing of named loops.

Each side is a process of its own on one processor, so the unwatched ones have never loaded firstfault. The figure is
processor time, of all threads together. The machine's speed drifts within a second, so the turns are short, and where a
process's memory happens to lie moves its speed by a few percent, so every side is started several times.
"""

from __future__ import annotations

import argparse
import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from serving import STEADY_HEAP, served
from timing import Targets, Times, alternate_measured

BATCHES = {"LeNet": 64, "small": 32, "table": 256}
TABLE = (1_000_000, 32)  # 128 MB
SIDES = ("unwatched", "watched", "unwatched again")
SETTINGS = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}

Loop = tuple[Callable[[], object], int]  # and the steps that one call of it takes


def make_model(keras: Any, name: str) -> Any:
    """Build LeNet-5 or a small MLP with Adam, or an embedding table whose SGD writes only the rows of the batch."""
    layers = keras.layers
    keras.utils.set_random_seed(0)
    if name == "LeNet":
        body = [keras.Input((28, 28, 1)), layers.Conv2D(6, 5, padding="same", activation="tanh")]
        body += [layers.AveragePooling2D(2), layers.Conv2D(16, 5, activation="tanh"), layers.AveragePooling2D(2)]
        body += [layers.Flatten(), layers.Dense(120, "tanh"), layers.Dense(84, "tanh")]
    elif name == "small":
        body = [keras.Input((16,)), layers.Dense(64, "relu"), layers.Dense(64, "relu")]
    else:
        body = [keras.Input((4,), dtype="int32"), layers.Embedding(*TABLE), layers.Flatten(), layers.Dense(32, "relu")]
    model = keras.Sequential([*body, layers.Dense(10, "softmax")])
    sparse = keras.optimizers.legacy.SGD if keras.__name__.startswith("tf_keras") else keras.optimizers.SGD
    model.compile(sparse() if name == "table" else "adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def make_data(name: str, steps: int) -> tuple[Any, Any]:
    """Return the inputs and the labels of so many batches."""
    import numpy as np

    random, count = np.random.default_rng(0), steps * BATCHES[name]
    labels = random.integers(0, 10, count, np.int32)
    if name == "table":
        return random.integers(0, TABLE[0], (count, 4), np.int32), labels
    return random.random((count, 28, 28, 1) if name == "LeNet" else (count, 16), np.float32), labels


def serve(make_loop: Callable[..., Loop]) -> None:
    """Answer each line of stdin, whose words name a loop, with the time of one of its steps."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    made = functools.cache(make_loop)
    for line in sys.stdin:
        loop, steps = made(*line.split())
        start = time.process_time()
        loop()
        print((time.process_time() - start) / steps, flush=True)


def ask(server: subprocess.Popen[str], case: str) -> float:
    print(case, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def options(words: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*", metavar="WORD", help=f"measure only the cases with every one: {words}")
    parser.add_argument("--starts", type=int, default=3, help="of each side")
    parser.add_argument("--seconds", type=float, default=2, help="for which a side runs each case, at each start")
    return parser.parse_args()


def compare(
    script: str,
    cases: Mapping[str, float],
    given: argparse.Namespace,
    targets: Targets,
    *,
    env: Mapping[str, str] | None = None,
    rivals: Mapping[str, str] | None = None,
) -> None:
    """Time each case against its target. `rivals` gives a case the word that makes it run under another check."""
    pooled = {case: Times({side: [] for side in SIDES}) for case in cases if set(given.words) <= set(case.split())}
    rivalling: dict[str, float] = {}
    for _ in range(given.starts if pooled else 0):
        with served(script, SIDES, {**os.environ, **STEADY_HEAP, **SETTINGS, **(env or {})}) as servers:
            for case, times in pooled.items():
                sides = {side: functools.partial(ask, servers[side], case) for side in SIDES}
                alternate_measured(sides, rounds=0)  # the tracing
                spent = 0.0
                while spent < given.seconds or not times.seconds["watched"]:
                    start = time.perf_counter()
                    for side, seconds in alternate_measured(sides, rounds=6).seconds.items():
                        times.seconds[side] += seconds
                    spent += (time.perf_counter() - start) / len(SIDES)
            for case in (rivals or {}).keys() & pooled.keys() - rivalling.keys():
                modes = {
                    mode: functools.partial(ask, servers["unwatched"], f"{case} {mode}") for mode in ("", rivals[case])
                }
                rivalling[case] = alternate_measured(modes, rounds=5).ratio(rivals[case], "")
    for case, times in pooled.items():
        noise = times.ratio("unwatched again", "unwatched")
        label = f"{case} ({times.median('unwatched') * 1000:.2f} ms; unwatched again {noise:.3f}x)"
        targets.at_most(label, times.ratio("watched", "unwatched"), cases[case])
        if case in rivalling:
            targets.show(f"{case}, {rivals[case]}", f"{rivalling[case]:.3f}x")
