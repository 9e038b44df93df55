"""Builds small Keras models, and trains them under `firstfault.watch`. They share shapes, and so kernels."""

import functools

import keras
import verdicts
from installed import is_before
from keras import layers, ops

BACKEND = keras.backend.backend()
IS_OLDER_ON_TORCH = BACKEND == "torch" and is_before("keras", 3, 16)


def bits(model):
    variables = [*model.variables, *(model.optimizer.variables if getattr(model, "optimizer", None) else ())]
    return [ops.convert_to_numpy(variable).tobytes() for variable in variables]


unharmed = functools.partial(verdicts.same_bits, bits)
outcome = functools.partial(verdicts.whole_outcome, capsule_limit=0)


def table(**poison):
    x, y = verdicts.table(**poison)
    return x, y[:, None]


def network(*first, optimizer=None, loss="mse", **options):
    if IS_OLDER_ON_TORCH:  # which takes only one step in a call
        options.pop("steps_per_execution", None)
    keras.utils.set_random_seed(0)
    parts = [part if isinstance(part, keras.Layer) else part() for part in first]
    model = keras.Sequential([keras.Input((4,)), *parts, layers.Dense(1, name="head")], name="net")
    model.compile(optimizer or keras.optimizers.SGD(0.01), loss, **options)
    return model


def fitted(model, data, **options):
    model.fit(*data, **{"batch_size": 8, "shuffle": False, "verbose": 0, **options})
    return model


class Scaled(layers.Layer):
    """Its weights start at 1, so that a row of zeros or of negative numbers stays one."""

    def __init__(self, name="scaled"):
        super().__init__(name=name)

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="ones", name="gain")


class Log(Scaled):
    def call(self, x):
        return ops.log(x * self.gain)


class Root(Scaled):
    def call(self, x):
        return ops.sqrt(x * self.gain)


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
        optimizer.apply([weight.value.grad for weight in model.trainable_weights], model.trainable_weights)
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
    state = tuple([variable.value for variable in part] for part in held)
    step = jax.jit(lambda state, x, y: updated(model, optimizer, state, x, y))
    for start in range(0, len(x), 8):
        _, state = step(state, x[start : start + 8], y[start : start + 8])
    for variable, value in zip(keras.tree.flatten(held), keras.tree.flatten(state), strict=True):
        variable.assign(value)
    return model


def adam(*first, **settings):
    return network(*first, optimizer=keras.optimizers.Adam(0.01, name="adam", **settings))
