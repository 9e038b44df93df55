"""The default policy in JAX: a run stops only where going on is useless."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jaxing import batches, bits, make_step, squared_error, train, weights
from verdicts import check, fault_of, findings_of, table

import firstfault

LOG = squared_error(jnp.log)


@pytest.mark.parametrize("bad", [0, 1])
def test_one_trial_of_a_grid_may_fail(bad):
    def program():
        return [train(LOG, table(r27=-1.0) if trial == bad else table()) for trial in range(2)]

    (finding,) = findings_of(bits, program)
    check(finding, op="log", step=6 * bad + 3)


def test_a_damaged_model_that_takes_turns_with_a_sound_one_is_one_finding():
    def program():
        step, state = jax.jit(make_step(LOG, optax.sgd(0.01))), optax.sgd(0.01).init(weights())
        models = [weights(), weights()]
        for turn, (x, y) in enumerate(batches(*table(r3=-1.0)) * 2):
            models[turn % 2], _, loss = step(models[turn % 2], state, x, y)
            print(math.isnan(loss))
        return models

    (finding,) = findings_of(bits, program)
    check(finding, op="log", step=0)


def rolling_back(restores):
    optimizer, params = optax.sgd(0.01), weights()
    step, state, saved = jax.jit(make_step(LOG, optimizer)), optimizer.init(params), params
    for data in (table(r11=-1.0), table()):
        for x, y in batches(*data):
            params, state, loss = step(params, state, x, y)
        if math.isnan(loss) and restores:
            params = saved
    return params


def test_a_rollback_goes_on_with_the_last_good_weights_saved(tmp_path):
    with firstfault.watch(out=tmp_path) as watched:
        result = rolling_back(restores=True)
    assert (watched.report["verdict"], bits(result)) == ("suspect", bits(rolling_back(restores=True)))
    (saved,) = [file for file in watched.report["saved"] if file["kind"] == "checkpoint"]
    good, _ = train(LOG, [column[:8] for column in table()])
    assert [array.tobytes() for array in np.load(saved["path"]).values()] == bits(good)


def test_damage_that_is_left_is_a_fault():
    check(fault_of(lambda: rolling_back(restores=False)), op="log", step=1)


def test_a_program_that_gives_up_is_a_fault():
    def program():
        optimizer, params = optax.sgd(0.01), weights()
        step, state = jax.jit(make_step(LOG, optimizer)), optimizer.init(params)
        for x, y in batches(*table(r27=-1.0)):
            new, state, loss = step(params, state, x, y)
            if not math.isfinite(loss):
                break
            params = new
        return params

    check(fault_of(program), op="log", step=3)


def test_a_bad_loss_that_harms_nothing_is_a_finding():
    def loss(params, x, y):
        return squared_error()(params, x, y) + jnp.log(x.min())

    (finding,) = findings_of(bits, lambda: train(loss, table(r27=-1.0)))
    check(finding, op="log", step=3)
