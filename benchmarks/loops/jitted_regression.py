"""A jitted JAX step that takes a fraction of a millisecond. The size is the batch's."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from turns import SIZE, finish, iterations

keys = jax.random.split(jax.random.key(0), 4)
inputs, targets = jax.random.normal(keys[0], (48 * SIZE, 32)), jax.random.normal(keys[1], (48 * SIZE, 8))
params = {
    "hidden": {"kernel": jax.random.normal(keys[2], (32, 96)) / 6, "bias": jnp.zeros(96)},
    "head": {"kernel": jax.random.normal(keys[3], (96, 8)) / 10, "bias": jnp.zeros(8)},
}
optimizer = optax.adamw(1e-5)
opt_state = optimizer.init(params)


def error(params: Any, inputs: jax.Array, targets: jax.Array) -> jax.Array:
    hidden = jax.nn.relu(inputs @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return optax.l2_loss(hidden @ params["head"]["kernel"] + params["head"]["bias"], targets).mean()


@jax.jit
def train(params: Any, opt_state: Any, inputs: jax.Array, targets: jax.Array) -> Any:
    loss, grads = jax.value_and_grad(error)(params, inputs, targets)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


steps = iterations(lambda: jax.block_until_ready(params))
for _step in steps:
    params, opt_state, loss = train(params, opt_state, inputs, targets)
finish(*jax.tree.leaves(params))
