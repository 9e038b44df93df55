"""Damage that leaves the loss and the weights finite, and exceptions that do not name their NaN."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras_models import (
    BACKEND,
    Log,
    Scaled,
    adam,
    bits,
    fitted,
    mean_error,
    network,
    outcome,
    own_loop,
    table,
    unharmed,
)
from verdicts import check, fault_of


class Steep(Scaled):
    """Its output is ordinary, and its weight's gradient is 1e21 times an input above 100."""

    def call(self, x):
        nothing = self.gain - ops.stop_gradient(self.gain)
        return ops.tanh(x) + nothing * ops.where(x > 100, 1e21, 1.0)


def steep_from(row):
    return table(**{f"r{at}": 200.0 for at in range(row, 48)})


def clip(gradients):
    norm = ops.sqrt(sum(ops.sum(ops.square(gradient)) for gradient in gradients))
    return [gradient * ops.minimum(1.0, 1.0 / norm) for gradient in gradients]


class ClipsByHand(keras.Sequential):
    def train_step(self, *given):
        x, y = given[-1][:2]
        if BACKEND == "jax":
            weights, others, moments, metrics = given[0]
            loss, gradients = __import__("jax").value_and_grad(
                lambda weights: mean_error(y, self.stateless_call(weights, others, x)[0])
            )(weights)
            weights, moments = self.optimizer.stateless_apply(moments, clip(gradients), weights)
            return {"loss": loss}, (weights, others, moments, metrics)
        if BACKEND == "tensorflow":
            with __import__("tensorflow").GradientTape() as tape:
                loss = mean_error(y, self(x))
            gradients = tape.gradient(loss, self.trainable_weights)
        else:
            self.zero_grad()
            (loss := mean_error(ops.convert_to_tensor(y), self(x))).backward()
            gradients = [weight.value.grad for weight in self.trainable_weights]
        self.optimizer.apply(clip(gradients), self.trainable_weights)
        return {"loss": ops.stop_gradient(loss)}


def by_hand(*first):
    keras.utils.set_random_seed(0)
    model = ClipsByHand([keras.Input((4,)), *(make() for make in first), layers.Dense(1)], name="net")
    model.compile(keras.optimizers.Adam(0.01))
    return model


def batch_by_batch(model, data):
    for start in range(0, 48, 8):
        model.train_on_batch(*(array[start : start + 8] for array in data))


def test_clipnorm_with_an_ordinary_loss():
    for optimizer in (keras.optimizers.SGD, keras.optimizers.Adam):
        model = network(Steep, optimizer=optimizer(0.01, clipnorm=1.0))
        fault = fault_of(lambda model=model: fitted(model, steep_from(0)), on_fault="stop")
        check(fault, code="FF0601", step=0)
        assert "gain" in fault["cause"]
    check(fault_of(lambda: batch_by_batch(adam(Steep, clipnorm=1.0), table(r27=200.0))), step=3, sample=27)


def test_clip_by_hand():
    check(fault_of(lambda: fitted(by_hand(Steep), steep_from(0))), code="FF0601", step=0, line="apply(")
    check(fault_of(lambda: batch_by_batch(by_hand(Steep), table(r27=200.0))), code="FF0601", step=3, sample=27)


def test_dead_layers_are_no_overflow():
    dead = (lambda: layers.Dense(4), lambda: layers.ReLU(threshold=50.0), lambda: layers.Dropout(0.2))
    unharmed(lambda: fitted(adam(*dead, clipnorm=1.0), table()))
    unharmed(lambda: fitted(by_hand(*dead[:2]), table()))


def test_healthy_steps_are_not_run_again(monkeypatch):
    monkeypatch.delattr("firstfault._integrations.keras.checks.clips._first_overflow")
    for model in (adam(lambda: layers.Dense(4), layers.BatchNormalization, clipnorm=1.0), by_hand()):
        assert outcome(lambda model=model: fitted(model, table(), epochs=2))[1]["verdict"] == "healthy"


def test_moving_variance_in_a_loop():
    data = table(r13=1e20)
    fault = fault_of(lambda: own_loop(adam(layers.BatchNormalization), data), on_fault="stop")
    check(fault, kind="silent", step=1)
    assert fault["tensor"].endswith("moving_variance")


def test_skip_puts_statistics_back_in_a_loop():
    expected = own_loop(adam(layers.BatchNormalization), [np.delete(array, range(8, 16), axis=0) for array in table()])
    for value in (np.nan, 1e20):
        data = table(r13=value)
        model, report = outcome(lambda data=data: own_loop(adam(layers.BatchNormalization), data), on_fault="skip")
        assert len(report["skips"]) == 1 and bits(model) == bits(expected)


class Lookup(layers.Layer):
    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def call(self, x):
        index = ops.cast(ops.sigmoid(x), "int32") + self.offset
        return x + __import__("tensorflow").gather(ops.convert_to_tensor([0.0, 1.0]), index)


@pytest.mark.backend("tensorflow")  # the lookup is TensorFlow's
def test_exception_that_does_not_name_its_nan():
    for eagerly in (False, True):
        options = {"run_eagerly": eagerly, "jit_compile": False}
        fault = fault_of(lambda options=options: fitted(network(Log, Lookup(0), **options), table(r13=-1.0)))
        check(fault, step=1, op="log", sample=13)
        with pytest.raises(__import__("tensorflow").errors.InvalidArgumentError):
            outcome(lambda options=options: fitted(network(Log, Lookup(5), **options), table(r3=-1.0)))
