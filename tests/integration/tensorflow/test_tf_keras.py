"""tf_keras, whose training function takes its own batches from an iterator."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers
from tf_programs import bits, unharmed
from verdicts import check, fault_of, outcome, table


class Root(layers.Layer):
    def call(self, x):
        return tf.sqrt(x)


def compiled(*middle, optimizer=None, **options):
    tf_keras.utils.set_random_seed(0)
    first = layers.Dense(4, use_bias=False, kernel_initializer="ones", name="first")
    model = tf_keras.Sequential([tf_keras.Input((4,)), first, *middle, layers.Dense(1)], name="net")
    model.compile(optimizer or tf_keras.optimizers.Adam(), "mse", **options)
    return model


def fit(model, x, y, **options):
    model.fit(x, y, batch_size=8, verbose=0, **{"shuffle": False, **options})
    return model.get_weights()


@pytest.mark.parametrize(
    "options", [{}, {"steps_per_execution": 4}, {"jit_compile": True}, {"run_eagerly": True}], ids=str
)
def test_fit(options):
    x, y = table(r41=0.0)
    fault = fault_of(lambda: fit(compiled(Root(name="root"), **options), x, y))
    check(fault, code="FF0301", step=5, phase="backward", op="sqrt", module="net/root", line="tf.sqrt(x)", sample=41)


def test_a_shuffled_sample_is_found_in_the_data():
    x, y = table(r41=np.nan)
    check(fault_of(lambda: fit(compiled(), x, y, shuffle=True)), phase="input", line="model.fit(", sample=41)


def test_train_on_batch_with_a_legacy_optimizer():
    def program():
        model, (x, y) = compiled(Root(), optimizer=tf_keras.optimizers.legacy.Adam()), table(r20=-1.0)
        for start in range(0, 48, 8):
            model.train_on_batch(x[start : start + 8], y[start : start + 8])

    check(fault_of(program), code="FF0103", step=2, sample=20)


def test_a_legacy_optimizers_second_moment():
    model = compiled(optimizer=tf_keras.optimizers.legacy.Adam())
    model.compile(model.optimizer, "mae")
    check(fault_of(lambda: fit(model, *table(r20=1e22))), kind="silent", step=2, phase="optimizer")


def test_a_healthy_fit_is_unchanged():
    def program():
        middle = (layers.BatchNormalization(), layers.Dropout(0.3), layers.Reshape((2, 2)), layers.GRU(2))
        return fit(compiled(*middle, steps_per_execution=4), *table(), shuffle=True, epochs=2, validation_data=table())

    unharmed(program, steps=12)


def test_skip():
    x, y = table(r20=np.nan)
    result, report = outcome(lambda: fit(compiled(), x, y), on_fault="skip")
    keep = [row for row in range(48) if row // 8 != 2]
    assert report["coverage"]["steps"] == 5
    assert bits(result) == bits(fit(compiled(), x[keep], y[keep]))


def test_a_learning_rate_that_diverges():
    fault = fault_of(lambda: fit(compiled(optimizer=tf_keras.optimizers.SGD(0.02)), *table(), epochs=30))
    assert fault["kind"] == "divergence"


def federation(combine):
    model, (x, y) = compiled(layers.BatchNormalization(name="norm")), table()
    shared = model.get_weights()
    for round_num in range(2):
        updates = []
        for client_id in range(2):
            model.set_weights(shared)
            updates.append(fit(model, x[client_id::2], y[client_id::2]))
        shared = [combine(np.stack(parts), round_num) for parts in zip(*updates, strict=True)]
    model.set_weights(shared)
    return model.get_weights()


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_server_that_divides_by_zero():
    def weighted(stacked, round_num):
        shares = np.ones(2) * (1 - round_num)
        return np.tensordot(shares / shares.sum(), stacked, 1)

    check(fault_of(lambda: federation(weighted)), kind="nan", step=12, round=1, line="shares / shares.sum()")
    result, report = outcome(lambda: federation(weighted), on_fault="skip")
    assert report["fault"] and all(np.isfinite(weight).all() for weight in result)


def test_a_negative_variance_is_refused_at_set_weights():
    fault = fault_of(lambda: federation(lambda stacked, _: stacked.mean(0) - 2))
    check(fault, kind="silent", step=6, tensor="norm/moving_variance")


def test_a_mirrored_model():
    def program():
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            model = compiled(Root())
        fit(model, *table(r21=-1.0))

    check(fault_of(program), step=2, op="sqrt", sample=21)
