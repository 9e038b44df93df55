"""A watched step of LeNet-5 in TensorFlow against an unwatched one, on one processor.

Each side is a process of its own, so the unwatched one has never loaded firstfault. The figure is processor time, of
all threads together.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

from serving import STEADY_HEAP, served
from timing import Targets, alternate_measured

BATCH, STEPS, ROUNDS, TARGET = 64, 10, 15, 1.03
SIDES = ("unwatched", "watched", "unwatched again")


def make_loops() -> dict[str, Callable[[], object]]:
    import tensorflow as tf
    import tf_keras
    from tf_keras import layers

    convolutions = [layers.Conv2D(6, 5, padding="same", activation="tanh"), layers.AveragePooling2D(2)]
    convolutions += [layers.Conv2D(16, 5, activation="tanh"), layers.AveragePooling2D(2), layers.Flatten()]
    head = [layers.Dense(120, "tanh"), layers.Dense(84, "tanh"), layers.Dense(10, "softmax")]
    model = tf_keras.Sequential([tf_keras.Input((28, 28, 1)), *convolutions, *head])
    model.compile("adam", "sparse_categorical_crossentropy")
    batch = (tf.random.uniform((BATCH, 28, 28, 1)), tf.random.uniform([BATCH], 0, 10, tf.int32))
    dataset = tf.data.Dataset.from_tensors(batch).repeat(STEPS)

    def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf_keras.losses.sparse_categorical_crossentropy(labels, model(images)))
        model.optimizer.minimize(loss, model.trainable_variables, tape)
        return loss

    traced = tf.function(step)
    return {
        "tf.function": lambda: [traced(*batch) for _ in range(STEPS)],
        "tf_keras": lambda: model.fit(dataset, verbose=0),
        "eager": lambda: [step(*batch) for _ in range(STEPS)],
    }


def serve() -> None:
    """Answer each line of stdin with the time of a step."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    loops = make_loops()
    for name in map(str.strip, sys.stdin):
        start = time.process_time()
        loops[name]()
        print((time.process_time() - start) / STEPS, flush=True)


def ask(server: subprocess.Popen[str], name: str) -> float:
    print(name, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def main() -> None:
    print(f"TensorFlow LeNet-5, batches of {BATCH}")
    targets, environment = Targets(), os.environ | STEADY_HEAP | {"CUDA_VISIBLE_DEVICES": ""}
    with served(__file__, SIDES, environment) as servers:
        for name in ("tf.function", "tf_keras", "eager"):
            sides = {side: partial(ask, servers[side], name) for side in SIDES}
            times = alternate_measured(sides, rounds=5 if name == "eager" else ROUNDS)
            targets.show(f"{name}, unwatched", f"{times.median('unwatched') * 1000:.1f} ms")
            if name == "eager":
                targets.show(f"{name}, watched", f"{times.ratio('watched', 'unwatched'):.3f}x")
            else:
                targets.at_most(f"{name}, watched", times.ratio("watched", "unwatched"), TARGET)
            targets.show(f"{name}, unwatched again (the noise)", f"{times.ratio('unwatched again', 'unwatched'):.3f}x")
    targets.finish()


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
