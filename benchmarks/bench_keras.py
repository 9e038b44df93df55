"""A watched step of Keras's `fit` on LeNet-5 against an unwatched one, on each backend and one processor.

Each side is a process of its own, so the unwatched one has never loaded firstfault. The figure is processor time, of
all threads together, over whole calls of `fit`. Name backends on the command line to measure only those.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from functools import partial
from typing import Any

from serving import STEADY_HEAP, served
from timing import Targets, alternate_measured

BATCH, STEPS, ROUNDS, TARGET = 64, 20, 15, 1.03
SIDES = ("unwatched", "watched", "unwatched again")
RIVALS = {"tensorflow": "enable_check_numerics", "jax": "jax_debug_nans", "torch": None}


def lenet5() -> Any:
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    convolutions = [layers.Conv2D(6, 5, padding="same", activation="tanh"), layers.AveragePooling2D(2)]
    convolutions += [layers.Conv2D(16, 5, activation="tanh"), layers.AveragePooling2D(2), layers.Flatten()]
    head = [layers.Dense(120, "tanh"), layers.Dense(84, "tanh"), layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((28, 28, 1)), *convolutions, *head])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def rival(backend: str) -> contextlib.AbstractContextManager[object]:
    if backend == "jax":
        return sys.modules["jax"].debug_nans(True)
    debugging, stack = sys.modules["tensorflow"].debugging, contextlib.ExitStack()
    debugging.enable_check_numerics()
    stack.callback(debugging.disable_check_numerics)
    return stack


def serve() -> None:
    """Answer each line of stdin with the time of a step."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    backend = os.environ["KERAS_BACKEND"]
    if backend != "tensorflow":
        sys.modules["tensorflow"] = None  # Keras would spend seconds on importing it
    import numpy as np

    random, models = np.random.default_rng(0), {"plain": lenet5(), "rival": lenet5()}
    images, labels = random.random((STEPS * BATCH, 28, 28, 1), np.float32), random.integers(0, 10, STEPS * BATCH)
    for mode in map(str.strip, sys.stdin):
        with rival(backend) if mode == "rival" else contextlib.nullcontext():
            start = time.process_time()
            models[mode].fit(images, labels, batch_size=BATCH, verbose=0)
            print((time.process_time() - start) / STEPS, flush=True)


def ask(server: subprocess.Popen[str], mode: str = "plain") -> float:
    print(mode, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def measure(backend: str, targets: Targets) -> None:
    environment = os.environ | STEADY_HEAP | {"KERAS_BACKEND": backend, "OMP_NUM_THREADS": "1"}
    environment |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    with served(__file__, SIDES, environment) as servers:
        times = alternate_measured({side: partial(ask, servers[side]) for side in SIDES}, rounds=ROUNDS)
        targets.show(f"{backend}, unwatched", f"{times.median('unwatched') * 1000:.1f} ms")
        targets.at_most(f"{backend}, watched", times.ratio("watched", "unwatched"), TARGET)
        targets.show(f"{backend}, unwatched again (the noise)", f"{times.ratio('unwatched again', 'unwatched'):.3f}x")
        if name := RIVALS[backend]:
            modes = {mode: partial(ask, servers["unwatched"], mode) for mode in ("plain", "rival")}
            targets.show(f"{backend}, {name}", f"{alternate_measured(modes, rounds=5).ratio('rival', 'plain'):.3f}x")


def main() -> None:
    print(f"Keras LeNet-5, batches of {BATCH}")
    targets = Targets()
    for backend in sys.argv[1:] or RIVALS:
        measure(backend, targets)
    targets.finish()


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
