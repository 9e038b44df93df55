"""An overridden `train_step`, and loops of the program's own. Each backend has its own way to write them."""

import keras
import numpy as np
from keras import layers, ops
from kit import BACKEND, Log, Root, bits, fitted, network, outcome, scene, table, unharmed
from verdicts import check, fault_of


def mean_error(y, predicted):
    return ops.mean(ops.square(predicted - y))


def update(model, optimizer, x, y):
    """On TensorFlow and PyTorch."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = mean_error(y, model(x, training=True))
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply(gradients, model.trainable_weights)
        return loss
    import torch

    loss = mean_error(ops.convert_to_tensor(y), model(x, training=True))
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        optimizer.apply([each.value.grad for each in model.trainable_weights], model.trainable_weights)
    return loss


def updated(model, optimizer, state, x, y):
    """On JAX."""
    import jax

    def loss_of(trainable, others):
        predicted, others = model.stateless_call(trainable, others, x, training=True)
        return mean_error(y, predicted), others

    (loss, others), gradients = jax.value_and_grad(loss_of, has_aux=True)(*state[:2])
    trainable, moments = optimizer.stateless_apply(state[2], gradients, state[0])
    return loss, (trainable, others, moments, *state[3:])


class Own(keras.Sequential):
    def train_step(self, *given):
        if BACKEND != "jax":
            return {"loss": update(self, self.optimizer, *given[0])}
        loss, state = updated(self, self.optimizer, given[0], *given[1])
        return {"loss": loss}, state


def own_step(data):
    keras.utils.set_random_seed(0)
    model = Own([keras.Input((4,)), Log(), layers.Dropout(0.1), layers.Dense(1)], name="net")
    model.compile(keras.optimizers.Adam(0.01))
    return fitted(model, data)


def own_loop(model, data):
    optimizer, (x, y) = model.optimizer, data
    optimizer.build(model.trainable_variables)
    if BACKEND != "jax":
        step = lambda x, y: update(model, optimizer, x, y)  # noqa: E731
        step = __import__("tensorflow").function(step) if BACKEND == "tensorflow" else step
        for start in range(0, len(x), 8):
            step(x[start : start + 8], y[start : start + 8])
        return model
    import jax

    held = (model.trainable_variables, model.non_trainable_variables, optimizer.variables)
    state = tuple([each.value for each in part] for part in held)
    step = jax.jit(lambda state, x, y: updated(model, optimizer, state, x, y))
    for start in range(0, len(x), 8):
        _, state = step(state, x[start : start + 8], y[start : start + 8])
    for variable, value in zip(keras.tree.flatten(held), keras.tree.flatten(state), strict=True):
        variable.assign(value)
    return model


def adam(*first, **settings):
    return network(*first, optimizer=keras.optimizers.Adam(0.01, name="adam", **settings))


@scene
def overridden_step():
    unharmed(lambda: own_step(table()))
    fault = fault_of(lambda: own_step(table(r27=-1.0)))
    check(fault, kind="nan", phase="forward", op="log", module="net/scaled", step=3, sample=27, line="ops.log(")


@scene
def healthy_loop():
    unharmed(lambda: own_loop(adam(layers.BatchNormalization, lambda: layers.Dropout(0.2), global_clipnorm=1), table()))


@scene
def forward_fault_in_a_loop():
    data = table(r27=-1.0)

    def program():
        own_loop(fitted(adam(Log), table()), data)

    expected = {"kind": "nan", "phase": "forward", "op": "log", "module": "net/scaled", "line": "ops.log("}
    check(fault_of(program), **expected, step=9, context={"start": 24})


@scene
def backward_fault_in_a_loop():
    fault = fault_of(lambda: own_loop(adam(Root), table(r27=0.0)))
    check(fault, code="FF0301", phase="backward", op="sqrt", module="net/scaled", step=3)


@scene
def overflowing_clip_in_a_loop():
    fault = fault_of(lambda: own_loop(adam(global_clipnorm=1.0), table(r27=1e12)))
    check(fault, code="FF0601", phase="clip", step=3)


@scene
def frozen_moment_in_a_loop():
    fault = fault_of(lambda: own_loop(adam(), table(r27=1e12)))
    check(fault, code="FF0602", kind="silent", step=3)
    assert "head" in fault["tensor"] and fault["tensor"].endswith("velocity"), fault["tensor"]


@scene
def skip_in_a_loop():
    data = table(r27=-1.0)
    expected = own_loop(adam(Log), [np.delete(each, range(24, 32), axis=0) for each in data])
    model, report = outcome(lambda: own_loop(adam(Log), data), on_fault="skip")
    assert len(report["skips"]) == 1 and bits(model) == bits(expected)
