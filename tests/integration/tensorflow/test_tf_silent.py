"""Clips, the optimizer's state, statistics and loss scales."""

import keras
import numpy as np
import tensorflow as tf
from tf_programs import (
    batches,
    by_hand,
    eager_and_traced,
    in_every_mode,
    in_half,
    scaled,
    squared_error,
    train,
    unharmed,
    weights,
)
from verdicts import check, fault_of, outcome, table


def linear(params, x, y):
    return tf.reduce_mean(tf.reduce_sum(x * params[0], axis=1) + params[1])


def clipped_by_hand(pairs):
    norm = tf.sqrt(sum(tf.reduce_sum(tf.square(gradient)) for gradient, _ in pairs))
    by_hand((gradient * tf.minimum(1.0, 1.0 / norm), variable) for gradient, variable in pairs)


def clipped_by_tensorflow(pairs):
    by_hand(zip(tf.clip_by_global_norm([pair[0] for pair in pairs], 1.0)[0], [pair[1] for pair in pairs], strict=True))


@in_every_mode
def test_a_clip_by_hand_that_overflows(mode):
    fault = fault_of(lambda: train(linear, table(r20=1e21), mode, clipped_by_hand))
    check(fault, code="FF0601", kind="silent", step=2, phase="clip", line="norm = tf.sqrt(", sample=20)
    assert "2.5e+20" in fault["cause"] or "2.5e20" in fault["cause"]
    assert "Most of it is in w" in fault["cause"]


@eager_and_traced
def test_the_global_clips_of_tensorflow_and_keras(mode):
    for apply in (clipped_by_tensorflow, keras.optimizers.SGD(global_clipnorm=1.0).apply_gradients):
        fault = fault_of(lambda apply=apply: train(linear, table(r20=1e21), mode, apply))
        check(fault, code="FF0601", kind="inf", step=2, phase="clip", op="clip_by_global_norm", sample=20)
        assert "made every gradient NaN" in fault["cause"]


@eager_and_traced
def test_a_clip_of_each_tensor_under_adam(mode):
    fault = fault_of(lambda: train(linear, table(r20=1e21), mode, keras.optimizers.Adam(clipnorm=1.0).apply_gradients))
    check(fault, code="FF0601", kind="silent", step=2, phase="clip")


@eager_and_traced
def test_gradients_of_zero_are_no_overflow(mode):
    unharmed(
        lambda: train(squared_error(tf.nn.relu), table(**{f"r{n}": -1.0 for n in range(16, 32)}), mode, clipped_by_hand)
    )


@eager_and_traced
def test_a_norm_that_is_only_logged_may_overflow(mode):
    def logged(pairs):
        norm = tf.linalg.global_norm([pair[0] for pair in pairs])
        by_hand((tf.sign(gradient), variable) for gradient, variable in pairs)
        return 1 / norm

    unharmed(lambda: train(linear, table(r20=1e21), mode, logged))


@in_every_mode
def test_a_second_moment_that_overflows(mode):
    fault = fault_of(lambda: train(linear, table(r20=1e22), mode, keras.optimizers.Adam(name="adam").apply_gradients))
    check(fault, code="FF0602", kind="silent", step=2, phase="optimizer", sample=20)
    assert fault["tensor"].endswith("velocity")


def with_sums(divides):
    sums = [tf.Variable(tf.ones_like(weight), trainable=False) for weight in weights()]

    def apply(pairs):
        for total, (gradient, variable) in zip(sums, pairs, strict=True):
            total.assign_add(gradient**2)
            variable.assign_sub(0.01 * gradient / tf.sqrt(total) if divides else 0.01 * tf.sign(gradient))

    return apply


@in_every_mode
def test_a_hand_written_optimizers_state_that_freezes_a_weight(mode):
    fault = fault_of(lambda: train(linear, table(r20=1e22), mode, with_sums(divides=True)))
    check(fault, code="FF0602", kind="silent", step=2, line="gradient**2", sample=20)


@eager_and_traced
def test_a_sum_that_no_update_uses_may_overflow(mode):
    unharmed(lambda: train(linear, table(r20=1e22), mode, with_sums(divides=False)))


def test_plain_tensors_that_are_ruined_after_watched_steps_are_not_healthy():
    def program(data):
        params = [tf.constant(weight) for weight in train(squared_error(), table())]
        with tf.GradientTape() as tape:
            tape.watch(params)
            loss = squared_error()(params, *batches(*data)[0])
        return params[0] - tape.gradient(loss, params)[0]

    assert outcome(lambda: program(table(r3=np.nan)))[1]["verdict"] == "unwatched"
    unharmed(lambda: program(table()))


def normalized(mode, data, variance=1.0):
    model = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization(name="norm")], name="net")
    model.layers[0].moving_variance.value.assign([variance] * 4)
    loss = lambda _, x, y: tf.reduce_mean(model(x, training=True) ** 2)  # noqa: E731
    train(loss, data, mode, keras.optimizers.SGD().apply_gradients, model.trainable_weights)


@eager_and_traced
def test_a_negative_moving_variance(mode):
    fault = fault_of(lambda: normalized(mode, table(), -1.0))
    check(fault, kind="silent", step=0, phase="state", tensor="net/norm/moving_variance")


@eager_and_traced
def test_a_moving_variance_that_overflows(mode):
    fault = fault_of(lambda: normalized(mode, table(r13=4e19)))
    check(fault, kind="silent", step=1, tensor="net/norm/moving_variance", sample=13)


@eager_and_traced
def test_a_loss_scaler_may_skip_a_few_steps(mode):
    _, report = outcome(lambda: scaled(mode, in_half, table(), epochs=2, scale=2.0**20))
    assert (report["verdict"], report["warnings"]) == ("healthy", [])
    assert 0 < report["coverage"]["steps"] < 12


@eager_and_traced
def test_a_loss_scaler_may_not_skip_them_all(mode):
    x, y = table()
    x[:, 0] = 0
    fault = fault_of(lambda: scaled(mode, tf.sqrt, (x, y), epochs=5))
    check(fault, code="FF0605", kind="silent", step=0, op="sqrt")


def test_a_guard_that_drops_every_step_gets_a_warning():
    def guarded(pairs):
        if tf.reduce_all(tf.math.is_finite(pairs[0][0])):
            by_hand(pairs)

    x, y = (np.concatenate([column] * 17) for column in table())
    x[:, 0] = 0
    _, report = outcome(lambda: train(squared_error(tf.sqrt), (x, y), "function", guarded))
    assert report["fault"] is None
    assert [warning["code"] for warning in report["warnings"]] == ["FF0301"]
