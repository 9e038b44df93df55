"""Small JAX programs, run under `firstfault.watch` in the tests' own process. They share shapes, and so kernels."""

import linecache
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import firstfault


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
    assert found == expected, fault


def bits(tree):
    return [np.asarray(each).tobytes() for each in jax.tree.leaves(tree)]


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
    return [(x[start : start + 8], y[start : start + 8]) for start in range(0, len(x), 8)]


def weights():
    return {"w": jnp.asarray(np.float32([0.5, 0.6, 0.7, 0.8])), "b": jnp.asarray(np.float32([0.0]))}


def squared_error(features=lambda x: x):
    def loss(params, x, y):
        return jnp.mean((features(x * params["w"]).sum(1) + params["b"] - y) ** 2)

    return loss


def make_step(loss, optimizer):
    def step(params, opt_state, x, y):
        value, grads = jax.value_and_grad(loss)(params, x, y)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value

    return step


def train(loss, data, optimizer=None, params=None, without=(), **jit_options):
    optimizer, params = optimizer or optax.sgd(0.01), params or weights()
    step, opt_state = jax.jit(make_step(loss, optimizer), **jit_options), optimizer.init(params)
    for number, (x, y) in enumerate(batches(*data)):
        if number not in without:
            params, opt_state, _ = step(params, opt_state, x, y)
    return params, opt_state
