"""Gradients that one jitted function makes and another uses, and values beside them that only look like state."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jaxing import batches, squared_error, train, unharmed, weights
from verdicts import check, fault_of, outcome, table


def linear(params, x, y):
    return jnp.mean(x @ params["w"] + params["b"])


def apart(optimizer, data):
    @jax.jit
    def apply(params, opt_state, grads):
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state

    params, gradient = weights(), jax.jit(jax.grad(linear))
    opt_state = optimizer.init(params)
    for x, y in batches(*data):
        params, opt_state = apply(params, opt_state, gradient(params, x, y))
    return params


@pytest.mark.parametrize(
    ("optimizer", "code", "phase", "tensor"),
    [
        (optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01)), "FF0601", "clip", None),
        (optax.adam(0.01), "FF0602", "optimizer", "opt_state.0.nu.w"),
    ],
)
def test_silent_faults_in_the_function_that_applies_them(optimizer, code, phase, tensor):
    fault = fault_of(lambda: apart(optimizer, table(r27=3.2e21)))
    check(fault, code=code, kind="silent", step=3, phase=phase, tensor=tensor, sample_test=None)
    unharmed(lambda: apart(optimizer, table()))


def test_sums_of_gradients_are_gradients():
    def program():
        @jax.jit
        def accumulate(params, total, x, y):
            return jax.tree.map(jnp.add, total, jax.grad(squared_error(jnp.log))(params, x, y))

        apply = jax.jit(lambda params, total: jax.tree.map(lambda p, g: p - 0.01 * g, params, total))
        params, pairs = weights(), batches(*table(r19=-1.0))
        for start in range(0, 6, 2):
            total = jax.tree.map(jnp.zeros_like, params)
            for x, y in pairs[start : start + 2]:
                total = accumulate(params, total, x, y)
            params = apply(params, total)

    check(fault_of(program), code="FF0102", kind="nan", step=1, op="log")


def test_a_history_of_gradients_is_a_metric():
    def step(params, history, x, y):
        grads = jax.grad(linear)(params, x, y)
        history = history.at[0].set(jnp.log(0 * grads["b"][0]))
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads), history

    def program():
        state, jitted = (weights(), jnp.zeros(3)), jax.jit(step)
        for x, y in batches(*table()):
            state = jitted(*state, x, y)
        return state

    unharmed(program)


def test_a_saliency_map_only_warns():
    def program():
        params, _ = train(linear, table())
        return jax.jit(jax.grad(lambda x, params: jnp.sqrt(x * params["w"]).sum()))(jnp.zeros(4), params)

    _, report = outcome(program)
    assert report["verdict"] == "suspect" and [warning["code"] for warning in report["warnings"]] == ["FF0301"]


def test_a_where_in_the_optimizer_hides_nothing():
    def program():
        @jax.jit
        def step(params, best, x, y):
            value, grads = jax.value_and_grad(squared_error(jnp.log))(params, x, y)
            best = jnp.where(value < best, value, best)
            return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads), best

        state = weights(), jnp.float32(9)
        for x, y in batches(*table(r27=-1.0)):
            state = step(*state, x, y)
        return state

    check(fault_of(program), code="FF0102", step=3)


@pytest.mark.parametrize("donated", [(), (0,)])
def test_a_table_that_is_updated_by_the_gradients_of_its_rows_is_a_weight(donated):
    def program(bad_step=None):
        def step(embeddings, ids, scale):
            loss, grads = jax.value_and_grad(lambda rows: jnp.sqrt((rows**2).sum() * scale))(embeddings[ids])
            return embeddings.at[ids].add(-0.1 * grads), loss

        step, embeddings = jax.jit(step, donate_argnums=donated), jnp.ones((200, 4))
        for number in range(40):
            embeddings, _ = step(embeddings, jnp.arange(4) + 4 * number, float(number != bad_step))
        return embeddings

    check(fault_of(lambda: program(30)), code="FF0301", op="sqrt", step=30)
    unharmed(program, steps=40)
