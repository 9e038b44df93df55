"""A callback that claims to be pure is checked when a step is replayed."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxing import squared_error, train
from verdicts import check, fault_of, table


def fault_with(callback):
    def loss(params, x, y):
        return squared_error(jnp.log)(params, x + jax.pure_callback(callback, jnp.float32(0)), y)

    return fault_of(lambda: train(loss, table(r44=0.0)), on_fault="stop")


def test_what_a_callback_counts_is_put_back():
    calls = []
    check(fault_with(lambda: np.float32(calls.append(1) or 0)), op="log", step=5)
    assert len(calls) == 6


def test_a_callback_that_writes_is_not_repeated(tmp_path):
    with open(tmp_path / "log", "w") as log:
        check(fault_with(lambda: np.float32(log.write("x") - 1)), step=5, confidence="observed")
    assert (tmp_path / "log").read_text() == 6 * "x"
