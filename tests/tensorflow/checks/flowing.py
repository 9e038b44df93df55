"""Small TensorFlow programs, run under `firstfault.watch` in the checks' own process."""

import linecache
import tempfile

import numpy as np
import pytest
import tensorflow as tf

import firstfault

MODES = {"eager": lambda step: step, "function": tf.function, "xla": tf.function(jit_compile=True)}
in_every_mode = pytest.mark.parametrize("mode", MODES)
eager_and_traced = pytest.mark.parametrize("mode", ["eager", "function"])


def outcome(program, **options):
    """What the program returned, and the report."""
    with tempfile.TemporaryDirectory() as out, firstfault.watch(out=out, **options) as watch:
        result = program()
    return result, watch.report


def fault_of(program, **options):
    with pytest.raises(firstfault.Fault) as caught:
        outcome(program, **options)
    assert caught.value.report["coverage"]["unwatched"] == []
    return caught.value.report["fault"]


def check(fault, **expected):
    """`line` is a piece of the source line that must be blamed."""
    location = fault["location"] or {"file": "", "line": 0}
    line = linecache.getline(location["file"], location["line"]).strip()
    found = {name: fault[name] for name in expected if name != "line"}
    if "line" in expected:
        found["line"] = expected["line"] if expected["line"] in line else line
    assert found == expected, (found, fault["cause"], fault["notes"], fault["path"])


def bits(tree):
    return [np.asarray(each).tobytes() for each in tf.nest.flatten(tree)]


def unharmed(program, steps=6):
    plain = bits(program())
    result, report = outcome(program)
    assert (report["verdict"], report["warnings"], report["coverage"]["unwatched"]) == ("healthy", [], [])
    assert report["coverage"]["steps"] == steps
    assert bits(result) == plain != []


def table(**poison):
    """48 rows of features in (1, 2), and a target. `r13=0.0` fills row 13 with that value."""
    x = 1 + np.random.default_rng(0).random((48, 4), np.float32)
    y = x.sum(1) / 2
    for row, value in poison.items():
        x[int(row[1:])] = value
    return x, y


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
    return [each.numpy() for each in params]
