"""A watched step of Keras's `fit` against an unwatched one, on each backend, over whole calls of `fit`.

keras_workloads.py has the models and the method. Words on the command line select cases.
"""

from __future__ import annotations

import contextlib
import sys

import keras_workloads
from keras_workloads import BATCHES, Loop
from timing import Targets

TARGET = 1.03
RIVALS = {"tensorflow": "enable_check_numerics", "jax": "jax_debug_nans", "torch": None}
# The steps of one call. On JAX and PyTorch the table's gradient is dense, so each step reads and writes all of it.
STEPS = {
    "tensorflow": {"LeNet": 10, "small": 200, "table": 200},
    "jax": {"LeNet": 10, "small": 200, "table": 10},
    "torch": {"LeNet": 10, "small": 50, "table": 10},
}


def own_check(backend: str) -> contextlib.AbstractContextManager[object]:
    if backend == "jax":
        return sys.modules["jax"].debug_nans(True)
    debugging, stack = sys.modules["tensorflow"].debugging, contextlib.ExitStack()
    debugging.enable_check_numerics()
    stack.callback(debugging.disable_check_numerics)
    return stack


def make_loop(name: str, backend: str, rival: str | None = None) -> Loop:
    if backend != "tensorflow":
        sys.modules["tensorflow"] = None  # Keras would spend seconds on importing it
    import keras

    model, steps = keras_workloads.make_model(keras, name), STEPS[backend][name]
    inputs, labels = keras_workloads.make_data(name, steps)

    def fit() -> None:
        with own_check(backend) if rival else contextlib.nullcontext():
            model.fit(inputs, labels, batch_size=BATCHES[name], verbose=0)

    return fit, steps


def main() -> None:
    given, targets = keras_workloads.options("LeNet, small, table; tensorflow, jax, torch"), Targets()
    print("Keras step")
    for backend, rival in RIVALS.items():
        cases, rivals = (
            {f"{model} {backend}": TARGET for model in BATCHES},
            {f"LeNet {backend}": rival} if rival else {},
        )
        keras_workloads.compare(__file__, cases, given, targets, env={"KERAS_BACKEND": backend}, rivals=rivals)
    targets.finish()


if __name__ == "__main__":
    keras_workloads.serve(make_loop) if sys.argv[1:] == ["serve"] else main()
