"""Small Keras programs, run under `firstfault.watch`. They share shapes, and so kernels."""

import linecache
import tempfile

import keras
import numpy as np
from keras import layers

import firstfault

BACKEND = keras.backend.backend()


def scene(function):
    return function


def outcome(program, **options):
    """What the program returned, and the report."""
    with tempfile.TemporaryDirectory() as out, firstfault.watch(out=out, **options) as watch:
        result = program()
    assert watch.report["coverage"]["unwatched"] == [], watch.report["coverage"]
    return result, watch.report


def fault_of(program, **options):
    try:
        _, report = outcome(program, **options)
    except firstfault.Fault as fault:
        assert fault.report["coverage"]["unwatched"] == [], fault.report["coverage"]
        return fault.report["fault"]
    raise AssertionError(f"nothing stopped the run: {report}")


def check(fault, **expected):
    """`line` is a piece of the source line that must be blamed."""
    assert fault, "there is no fault"
    location = fault["location"] or {"file": "", "line": 0}
    line = linecache.getline(location["file"], location["line"]).strip()
    found = {name: fault[name] for name in expected if name != "line"}
    if "line" in expected:
        found["line"] = expected["line"] if expected["line"] in line else line
    assert found == expected, f"{found} is not {expected}: {fault['cause']} {fault['notes']}"


def bits(model):
    variables = [*model.variables, *(model.optimizer.variables if getattr(model, "optimizer", None) else ())]
    return [keras.ops.convert_to_numpy(each).tobytes() for each in variables]


def unharmed(program, steps=6):
    plain = bits(program())
    model, report = outcome(program)
    assert (report["verdict"], report["warnings"]) == ("healthy", []), report
    assert steps is None or report["coverage"]["steps"] == steps, report["coverage"]
    assert bits(model) == plain != []
    return report


def table(**poison):
    """48 rows of features in (1, 2), and a target. `r13=0.0` fills row 13 with that value."""
    x = 1 + np.random.default_rng(0).random((48, 4), np.float32)
    y = x.sum(1, keepdims=True) / 2
    for row, value in poison.items():
        x[int(row[1:])] = value
    return x, y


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
