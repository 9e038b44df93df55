"""A row that matches a stored sample only in its label is no reason to blame that sample."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jaxing import make_step, squared_error, weights
from verdicts import check, fault_of, table


@pytest.mark.parametrize(
    ("change", "sample"),
    [(lambda x: (x[:40] + x[8:]) / 2, None), (lambda x: x[8:] * np.float32(1.01), 28)],
    ids=["mixed with a partner", "scaled"],
)
def test_a_sample_is_blamed_only_if_its_stored_values_bring_the_fault_back(change, sample):
    def program():
        x, y = table(r28=-9.0)
        optimizer, params = optax.sgd(0.01), weights()
        step, state = jax.jit(make_step(squared_error(jnp.log), optimizer)), optimizer.init(params)
        for start in range(0, 40, 8):
            rows = slice(start, start + 8)
            params, state, _ = step(params, state, change(x)[rows], (y[8:] if sample else y)[rows])

    check(fault_of(program), op="log", step=2, sample=sample)


def test_a_value_that_pandas_made_gets_its_row_its_column_and_its_line(recwarn):
    pd = pytest.importorskip("pandas")

    def program():
        frame = pd.DataFrame(table()[0], columns=list("abcd")).assign(count=np.arange(48) != 28)
        frame["c"] = frame["c"] / frame["count"]
        x = jnp.asarray(frame[list("abcd")].to_numpy())
        optimizer, params = optax.sgd(0.01), weights()
        step, state = jax.jit(make_step(squared_error(), optimizer)), optimizer.init(params)
        for rows in np.random.default_rng(0).permutation(48).reshape(6, 8):
            params, state, _ = step(params, state, x[rows], jnp.ones(8))

    fault = fault_of(program)
    check(fault, op="div", line='/ frame["count"]', sample=28)
    assert fault["cause"].startswith("Column 'c' of frame is Inf in 1 of 48 rows.")
    assert not [warning for warning in recwarn if "fork" in str(warning.message)]
