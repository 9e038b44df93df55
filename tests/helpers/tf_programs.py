"""Small TensorFlow programs, run under `firstfault.watch` in the tests' own process."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from verdicts import same_bits

MODES = {"eager": lambda step: step, "function": tf.function, "xla": tf.function(jit_compile=True)}
in_every_mode = pytest.mark.parametrize("mode", MODES)
eager_and_traced = pytest.mark.parametrize("mode", ["eager", "function"])


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in tf.nest.flatten(tree)]


unharmed = functools.partial(same_bits, bits)


def batches(x, y):
    return [(tf.constant(x[start : start + 8]), tf.constant(y[start : start + 8])) for start in range(0, len(x), 8)]


def weights():
    return [tf.Variable([0.5, 0.6, 0.7, 0.8], name="w"), tf.Variable([0.0], name="b")]


def squared_error(features=lambda x: x):
    def loss(params, x, y):
        return tf.reduce_mean((tf.reduce_sum(features(x * params[0]), axis=1) + params[1] - y) ** 2)

    return loss


def by_hand(pairs):
    for gradient, variable in pairs:
        variable.assign_sub(0.01 * gradient)


def make_step(loss, params, apply=by_hand):
    def step(x, y):
        with tf.GradientTape() as tape:
            value = loss(params, x, y)
        apply(list(zip(tape.gradient(value, params), params, strict=True)))
        return value

    return step


def train(loss, data, mode="function", apply=by_hand, params=None, without=()):
    params, (x, y) = params or weights(), data
    step = MODES[mode](make_step(loss, params, apply))
    for number, batch in enumerate(batches(x, y)):
        if number not in without:
            step(*batch)
    return [param.numpy() for param in params]


def scaled(mode, features, data, epochs=1, scale=2.0**15):
    params, optimizer = weights(), keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), scale)
    optimizer.build(params)

    @MODES[mode]
    def step(x, y):
        with tf.GradientTape() as tape:
            value = optimizer.scale_loss(squared_error(features)(params, x, y))
        optimizer.apply(tape.gradient(value, params), params)

    for batch in batches(*data) * epochs:
        step(*batch)
    return params


def in_half(x):
    return tf.cast(tf.cast(x, tf.float16), tf.float32)
