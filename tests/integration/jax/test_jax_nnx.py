"""Flax NNX. It has a file of its own, as the newest Flax cannot always import it under the newest JAX."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxing import batches, bits, unharmed
from verdicts import check, fault_of, outcome, table


def test_nnx_with_batch_norm_and_dropout():
    def program():
        rngs = nnx.Rngs(0)
        linear = nnx.Linear(4, 1, kernel_init=nnx.initializers.ones, rngs=rngs)
        model = nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs), linear)
        optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

        @nnx.jit(donate_argnums=(0, 1))
        def step(model, optimizer, x, y):
            optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(x)[:, 0] - y) ** 2))(model))

        for x, y in batches(*table()):
            step(model, optimizer, x, y)
        return nnx.state(model, nnx.Param)

    unharmed(program)


def test_skip_with_nnx():
    def program(without=()):
        model = nnx.Linear(4, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.01, momentum=0.9), wrt=nnx.Param)

        @nnx.jit
        def step(optimizer, model, x):
            optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model))

        for number, (x, _) in enumerate(batches(*table(r27=np.nan))):
            if number not in without:
                step(optimizer, model, x)
        return nnx.state((model, optimizer))

    assert bits(outcome(program, on_fault="skip")[0]) == bits(program(without=[3]))


@nnx.jit
def nnx_step(model, optimizer, x, y):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(jnp.log(x))[:, 0] - y) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def test_nnx_step_that_was_jitted_before_the_block():
    def program():
        model = nnx.Linear(4, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
        for x, y in batches(*table(r27=0.0)):
            nnx_step(model, optimizer, x, y)

    check(fault_of(program), code="FF0101", step=3, phase="forward", op="log", line="jnp.log(x)")


def test_nnx_names_its_tensors_and_modules():
    class Logarithm(nnx.Module):
        def __call__(self, x):
            return jnp.log(x)

    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(x) * x))(model))

    def program(data, variance):
        jitted = nnx.jit(step)
        model = nnx.Sequential(Logarithm(), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
        model.layers[1].var[...] = jnp.full(4, variance)
        optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)
        for x, _ in batches(*data):
            jitted(model, optimizer, x)

    check(fault_of(lambda: program(table(r27=-1.0), 1.0)), op="log", module="layers.0", step=3)
    check(fault_of(lambda: program(table(), -1.0)), code="FF0604", tensor="model.layers.1.var")
