"""Ruined runs that are easy to miss: training outside a watched call, and clips that wipe gradients."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jaxing import batches, squared_error, train, unharmed, weights
from verdicts import check, fault_of, outcome, table

from firstfault._integrations.jax.diagnose import investigation


def descend(params, batch):
    return jax.tree.map(lambda p, g: p - 0.01 * g, params, jax.grad(squared_error())(params, *batch))


def stacked(tree):
    return jax.tree.map(lambda leaf: leaf[None], tree)


def compiled_early(params, batch):
    return jax.jit(lambda *given: descend(*given)).lower(params, batch).compile()(params, batch)


WAYS = {
    "eager": descend,
    "pmap": lambda *given: jax.pmap(descend)(*stacked(given)),
    "vmap": lambda *given: jax.vmap(jax.jit(descend))(*stacked(given)),
    "scan": lambda params, batch: jax.lax.scan(lambda *given: (descend(*given), None), params, stacked(batch))[0],
    "ahead of time": compiled_early,
    "copy": lambda *given: copy.deepcopy(jax.jit(descend))(*given),
    "makes its weights": lambda _, batch: jax.jit(lambda batch: descend(weights(), batch))(batch),
}


@pytest.mark.parametrize("way", WAYS)
def test_weights_that_are_ruined_out_of_sight_are_not_healthy(way):
    def program():
        params, _ = train(squared_error(), table())
        return WAYS[way](params, batches(*table(r3=np.nan))[0])

    params, report = outcome(program)
    assert np.isnan(params["w"]).all()
    assert (report["verdict"], report["coverage"]["steps"]) == ("unwatched", 6)
    assert "failed" not in str(report["coverage"]["unwatched"])


def test_gradients_that_train_nothing_leave_a_run_healthy():
    def program():
        (params, _), batch = train(squared_error(), table()), batches(*table())[0]
        jax.jit(lambda *given: descend(*given)).lower(params, batch).compile().cost_analysis()
        saliency = jax.grad(squared_error(), argnums=1)
        return saliency(params, *batch), jax.vmap(jax.jit(saliency))(*stacked((params, *batch)))

    unharmed(program)


def linear(params, x, y):
    return jnp.mean((x * params["w"]).sum(1) + params["b"])


def clip_each(gradients, _):
    return jax.tree.map(lambda grad: grad * jnp.minimum(1.0, 1.0 / jnp.sqrt(jnp.sum(grad**2))), gradients)


@pytest.mark.parametrize("optimizer", [optax.sgd, optax.adam])
def test_a_clip_that_wipes_one_tensor(optimizer, monkeypatch):
    def loss(params, x, y):
        return linear(params, x, y) + jnp.sum(jnp.sin(params["other"] * y[:3]))

    params = weights() | {"other": jnp.float32([1, 2, 3])}
    clipped = optax.chain(optax.stateless(clip_each), optimizer(0.01))
    fault = fault_of(lambda: train(loss, table(r27=3.2e21), clipped, params))
    check(fault, code="FF0601", step=3, line="jnp.sum(grad**2)", sample=27)
    monkeypatch.delattr(investigation, "overflowing_clip")  # a healthy step is not run again
    unharmed(lambda: train(squared_error(), table(), clipped))


@pytest.mark.parametrize("rate", [lambda count: 0.01 * (count > 0), lambda count: 0.01 * (count % 2)])
def test_idle_steps_do_not_hide_a_later_overflow(rate):
    first = 1 if rate(2) else 12
    x, y = (np.concatenate([column] * 4) for column in table())
    x[8 * first :] = 1e21
    fault = fault_of(lambda: train(linear, (x, y), optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(rate))))
    assert fault["code"] == "FF0601" and first <= fault["step"] <= 2 * first
