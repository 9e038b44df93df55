"""A watched step in TensorFlow against an unwatched one: traced, in `fit` of tf_keras, and eager.

keras_workloads.py has the models and the method. Words on the command line select cases.
"""

from __future__ import annotations

import sys
from typing import Any

import keras_workloads
from keras_workloads import BATCHES, Loop
from timing import Targets

CASES = {f"{model} {way}": 1.03 for way in ("tf.function", "tf_keras") for model in BATCHES}
CASES |= {"LeNet eager": 1.05, "small eager": 1.20, "table eager": 1.20, "recurrence eager": 1.20}
# The steps in one turn. A call of `fit` has a cost of its own, which would hide ours if it had few steps.
STEPS = {"tf.function": {"LeNet": 2, "small": 50, "table": 50}, "tf_keras": {"LeNet": 8, "small": 200, "table": 200}}
STEPS["eager"] = {"LeNet": 2, "small": 5, "table": 5}


def recurrence() -> Loop:
    """Return a step of about 400 tiny operations, with no library between them and the program."""
    import tensorflow as tf

    weights, inputs = [tf.Variable(tf.eye(8) / 2), tf.Variable(tf.zeros([8]))], tf.unstack(tf.ones([32, 4, 8]))

    def step() -> None:
        with tf.GradientTape() as tape:
            state = tf.zeros([4, 8])
            for given in inputs:
                state = tf.tanh(state @ weights[0] + given * 0.1 + weights[1])
            loss = tf.reduce_mean(tf.square(state - 0.5))
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.01 * gradient)

    return lambda: [step() for _ in range(5)], 5


def make_loop(name: str, way: str) -> Loop:
    if name == "recurrence":
        return recurrence()
    import tensorflow as tf
    import tf_keras

    model, steps = keras_workloads.make_model(tf_keras, name), STEPS[way][name]
    dataset = tf.data.Dataset.from_tensor_slices(keras_workloads.make_data(name, steps)).batch(BATCHES[name]).cache()
    batches = list(dataset)
    if way == "tf_keras":
        return lambda: model.fit(dataset, verbose=0), steps

    def step(inputs: Any, labels: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf_keras.losses.sparse_categorical_crossentropy(labels, model(inputs)))
        model.optimizer.minimize(loss, model.trainable_variables, tape=tape)
        return loss

    run = tf.function(step) if way == "tf.function" else step
    return lambda: [run(*batch) for batch in batches], steps


def main() -> None:
    given, targets = keras_workloads.options("LeNet, small, table, recurrence; tf.function, tf_keras, eager"), Targets()
    print("TensorFlow step")
    keras_workloads.compare(__file__, CASES, given, targets)
    targets.finish()


if __name__ == "__main__":
    keras_workloads.serve(make_loop) if sys.argv[1:] == ["serve"] else main()
