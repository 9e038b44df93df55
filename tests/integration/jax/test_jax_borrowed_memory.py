"""Memory that a step's arguments only borrow can be closed as soon as it could be unwatched."""

import gc
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jaxing import make_step, squared_error, unharmed, weights
from verdicts import check, fault_of


def read_only(array):
    array.flags.writeable = False
    return array


BORROWERS = {"read only": read_only, "device_put": lambda x: jax.device_put(x), "from_dlpack": jnp.from_dlpack}


def from_a_mapping(borrow, value=1.5):
    mapping, optimizer, params = mmap.mmap(-1, 128), optax.sgd(0.01), weights()
    np.frombuffer(mapping, np.float32)[:] = [value, *[1.0] * 31]
    step, x = jax.jit(make_step(squared_error(jnp.log), optimizer)), np.frombuffer(mapping, np.float32).reshape(8, 4)
    params = jax.block_until_ready(step(params, optimizer.init(params), borrow(x), np.ones(8, np.float32))[0])
    del x
    gc.collect(0)  # JAX itself lets go only now
    mapping.close()
    return step(params, optimizer.init(params), np.ones((8, 4), np.float32), np.ones(8, np.float32))[0]


@pytest.mark.parametrize("borrow", BORROWERS.values(), ids=BORROWERS)
def test_a_mapping_can_be_closed(borrow):
    unharmed(lambda: from_a_mapping(borrow), steps=2)


def test_a_batch_whose_mapping_was_closed_is_still_diagnosed():
    check(fault_of(lambda: from_a_mapping(BORROWERS["device_put"], -1.0)), step=0, op="log")
