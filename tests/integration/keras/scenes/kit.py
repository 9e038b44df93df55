"""Small Keras programs, run under `firstfault.watch`. They share shapes, and so kernels."""

import functools

import keras
import verdicts
from keras import layers

BACKEND = keras.backend.backend()


def scene(function):
    return function


def bits(model):
    variables = [*model.variables, *(model.optimizer.variables if getattr(model, "optimizer", None) else ())]
    return [keras.ops.convert_to_numpy(each).tobytes() for each in variables]


unharmed = functools.partial(verdicts.same_bits, bits)
outcome = verdicts.whole_outcome


def table(**poison):
    x, y = verdicts.table(**poison)
    return x, y[:, None]


def network(*first, optimizer=None, loss="mse", **options):
    keras.utils.set_random_seed(0)
    parts = [each() if callable(each) and not isinstance(each, keras.Layer) else each for each in first]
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
        return keras.ops.log(x * self.gain)


class Root(Scaled):
    def call(self, x):
        return keras.ops.sqrt(x * self.gain)
