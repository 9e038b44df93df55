"""An overridden `train_step`, and loops of the program's own. Each backend has its own way to write them."""

import keras
import numpy as np
from keras import layers
from keras_models import (
    BACKEND,
    Log,
    Root,
    adam,
    bits,
    fitted,
    outcome,
    own_loop,
    table,
    unharmed,
    update,
    updated,
)
from verdicts import check, fault_of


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


def test_overridden_step():
    unharmed(lambda: own_step(table()))
    fault = fault_of(lambda: own_step(table(r27=-1.0)))
    check(fault, kind="nan", phase="forward", op="log", module="net/scaled", step=3, sample=27, line="ops.log(")


def test_healthy_loop():
    unharmed(lambda: own_loop(adam(layers.BatchNormalization, lambda: layers.Dropout(0.2), global_clipnorm=1), table()))


def test_forward_fault_in_a_loop():
    data = table(r27=-1.0)

    def program():
        own_loop(fitted(adam(Log), table()), data)

    expected = {"kind": "nan", "phase": "forward", "op": "log", "module": "net/scaled", "line": "ops.log("}
    check(fault_of(program), **expected, step=9, context={"start": 24})


def test_backward_fault_in_a_loop():
    fault = fault_of(lambda: own_loop(adam(Root), table(r27=0.0)))
    check(fault, code="FF0301", phase="backward", op="sqrt", module="net/scaled", step=3)
    assert "ops.maximum(" in fault["fix"]


def test_overflowing_clip_in_a_loop():
    fault = fault_of(lambda: own_loop(adam(global_clipnorm=1.0), table(r27=1e12)))
    check(fault, code="FF0601", phase="clip", step=3)


def test_frozen_moment_in_a_loop():
    fault = fault_of(lambda: own_loop(adam(), table(r27=1e12)))
    check(fault, code="FF0602", kind="silent", step=3)
    assert "head" in fault["tensor"] and fault["tensor"].endswith("velocity"), fault["tensor"]


def test_skip_in_a_loop():
    data = table(r27=-1.0)
    expected = own_loop(adam(Log), [np.delete(array, range(24, 32), axis=0) for array in data])
    model, report = outcome(lambda: own_loop(adam(Log), data), on_fault="skip")
    assert len(report["skips"]) == 1 and bits(model) == bits(expected)
