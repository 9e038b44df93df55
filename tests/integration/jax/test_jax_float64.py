"""What float64 says of a whole step, and of one kernel."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.interpreters import mlir
from jaxing import squared_error, train
from verdicts import check, fault_of, table


@pytest.mark.parametrize(
    ("features", "value", "note"),
    [(jnp.exp, 200.0, "more range or precision would have helped"), (jnp.log, -1.0, "would not have helped")],
)
def test_range_or_mathematics(features, value, note):
    fault = fault_of(lambda: train(squared_error(features), table(r3=value)))
    assert fault["code"] != "FF1209" and note in fault["notes"][-1]


def test_a_broken_kernel_is_blamed_on_the_installation(monkeypatch):
    def broken(x, **_):
        sound = jnp.sinh(x) / jnp.cosh(x)
        return sound.at[0, 0].set(np.nan) if x.dtype == np.float32 else sound

    rule = dataclasses.replace(mlir._lowerings[lax.tanh_p], rule=mlir.lower_fun(broken, multiple_results=False))
    monkeypatch.setitem(mlir._lowerings, lax.tanh_p, rule)
    # JAX keeps what it compiles, so this is a shape that no other test has.
    fault = fault_of(lambda: train(squared_error(lambda x: jnp.tanh(jnp.tile(x, 13))), table()))
    check(fault, code="FF1209", kind="nan", op="tanh", phase="forward", step=0, sample=None)
    assert "firstfault doctor" in fault["fix"] and not any("range" in note for note in fault["notes"])
