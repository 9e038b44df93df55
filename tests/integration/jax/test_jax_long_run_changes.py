"""A program may change its settings, its shapes or its process while steps still wait for their check."""

import contextlib
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jaxing import batches, make_step, squared_error, unharmed, weights
from verdicts import check, fault_of, table

STEPS, BAD = 120, 90
OPTIMIZER = optax.adam(0.001)
PLAIN = make_step(squared_error(jnp.sqrt), OPTIMIZER)
pytestmark = pytest.mark.parametrize("donated", [(), (0, 1)], ids=["kept", "donated"])


def without_loss(params, opt_state, x, y):
    return PLAIN(params, opt_state, x, y)[:2]


def check_both(
    donated, feed=lambda number, x, y: (x, y), around=lambda number: contextlib.nullcontext(), start=weights
):
    """Checks that a healthy run is unchanged, and that a bad batch is blamed in full."""

    def program(bad=None):
        step, params = jax.jit(without_loss, donate_argnums=donated), start()
        state, sound, poisoned = (params, OPTIMIZER.init(params)), batches(*table()), batches(*table(r3=0.0))[0]
        for number in range(STEPS):
            batch = feed(number, *(poisoned if number == bad else sound[number % len(sound)]))
            with around(number):
                state = jax.block_until_ready(step(*state, *batch))
        return state

    unharmed(program, steps=STEPS)
    check(fault_of(lambda: program(BAD)), step=BAD, op="sqrt", confidence="reproduced")


@pytest.mark.parametrize("convert", [jnp.asarray, lambda x: jax.device_put(x)], ids=["asarray", "device_put"])
def test_arrays_made_from_two_buffers_that_are_refilled_in_turn(donated, convert):
    memory = np.empty(96, np.float32)
    buffers = memory[-memory.ctypes.data % 64 // 4 :][:64].reshape(2, 8, 4)  # aligned, so that JAX may share them

    def feed(number, x, y):
        buffers[number % 2] = x
        return convert(buffers[number % 2]), y

    check_both(donated, feed)


def test_batches_of_two_sizes(donated):
    check_both(donated, lambda number, x, y: (x[:6], y[:6]) if number % 7 == 6 else (x, y))


def test_caches_that_are_cleared(donated):
    def feed(number, x, y):
        if number == BAD - 2:
            jax.clear_caches()
        return x, y

    check_both(donated, feed)


def test_settings_that_come_and_go(donated):
    check_both(donated, around=lambda number: jax.default_matmul_precision("highest" if number % 3 else "default"))


def test_a_guard_against_transfers_and_tracing(donated):
    @contextlib.contextmanager
    def strict(number):
        with jax.transfer_guard("disallow"), jax.no_tracing(5 < number < BAD):
            yield

    check_both(donated, lambda number, x, y: (jnp.array(x), jnp.array(y)), strict)


def test_weights_in_float32_and_then_in_bfloat16(donated):
    check_both(donated)
    check_both(donated, start=lambda: jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), weights()))


def test_a_forked_child_that_writes_a_file(donated, tmp_path):
    def feed(number, x, y):
        if number == BAD + 1:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # JAX warns of any fork
                child = os.fork()
            if child == 0:
                try:
                    os._exit((tmp_path / "log").write_text("ok"))
                finally:
                    os._exit(0)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len("ok")
        return x, y

    check_both(donated, feed)
