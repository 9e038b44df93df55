"""Small JAX programs, run under `firstfault.watch` in the tests' own process. They share shapes, and so kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from verdicts import same_bits


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


unharmed = functools.partial(same_bits, bits)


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
