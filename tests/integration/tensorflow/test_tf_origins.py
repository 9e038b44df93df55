"""Where a bad value is born, in loops of the program's own."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tf_programs import (
    MODES,
    batches,
    by_hand,
    eager_and_traced,
    in_every_mode,
    make_step,
    squared_error,
    train,
    weights,
)
from verdicts import check, fault_of, outcome, table


def logarithm(x):
    return tf.math.log(x)


@in_every_mode
def test_a_forward_fault_has_its_line_loop_and_sample(mode):
    fault = fault_of(lambda: train(squared_error(logarithm), table(r29=-1.0), mode))
    check(fault, code="FF0102", kind="nan", step=3, phase="forward", op="log", line="tf.math.log(x)", sample=29)
    check(fault, confidence="reproduced", weights_intact=True)
    assert fault["context"]["number"] == 3
    assert [frame["function"] for frame in fault["stack"][:4]] == ["logarithm", "loss", "step", "train"]
    assert (fault["path"][0], fault["path"][-1]) == ("log", "loss")


@in_every_mode
def test_a_backward_fault_names_the_forward_operation(mode):
    def roots(x):
        smooth = tf.sqrt(x + 1)
        return smooth + tf.sqrt(x)

    fault = fault_of(lambda: train(squared_error(roots), table(r13=0.0), mode))
    check(fault, code="FF0301", step=1, phase="backward", op="sqrt", line="smooth + tf.sqrt(x)", sample=13)


@eager_and_traced
def test_an_operation_inside_a_function_has_the_name_that_was_called(mode):
    fault = fault_of(lambda: train(squared_error(lambda x: tf.math.l2_normalize(x, 1, 0.0)), table(r13=0.0), mode))
    check(fault, code="FF0106", phase="forward", op="l2_normalize", line="l2_normalize(", sample=13)


@in_every_mode
def test_a_bad_batch(mode):
    fault = fault_of(lambda: train(squared_error(), table(r41=np.nan), mode))
    check(fault, code="FF0501", kind="nan", step=5, phase="input", op=None, sample=41)


def test_arithmetic_before_the_model_is_the_input():
    def loss(params, x, y):
        scaled = x / tf.reduce_max(x, axis=1, keepdims=True)
        return squared_error()(params, scaled, y)

    check(fault_of(lambda: train(loss, table(r9=0.0))), code="FF0107", phase="input", op="div", line="x / tf", sample=9)


@eager_and_traced
def test_a_where_that_guards_only_the_result(mode):
    def guarded(x):
        return tf.where(x > 0, tf.sqrt(x), 0.0) + tf.where(x > 0, x**0.5, 0.0)

    fault = fault_of(lambda: train(squared_error(guarded), table(r20=-1.0), mode))
    check(fault, code="FF0302", step=2, op="pow", sample=20)


@eager_and_traced
def test_a_row_that_is_all_masked(mode):
    def attention(x):
        scores = tf.where(x > 0, x, float("-inf"))
        return tf.nn.softmax(scores) * x

    fault = fault_of(lambda: train(squared_error(attention), table(r33=0.0), mode))
    check(fault, code="FF0203", step=4, op="softmax", line="softmax", sample=33)
    assert "masked at test_tf_origins.py" in fault["cause"]


@eager_and_traced
def test_a_harmless_nan_beside_the_harmful_one(mode):
    def features(x):
        noise = tf.math.log(-tf.ones_like(x) * [1, -1, -1, -1])
        mixed = noise + tf.math.acos(tf.stop_gradient(x) / 2)
        return x + tf.where([False, True, True, True], mixed, 0.0)

    check(fault_of(lambda: train(squared_error(features), table(r17=4.0), mode)), op="acos", step=2, sample=17)


def in_branch(x):
    if tf.reduce_sum(x) > 0:
        x = tf.sqrt(x)
    return x


def in_loop(x):
    for _ in tf.range(3):
        x = tf.sqrt(x)
    return x


@tf.function
def in_function(x):
    return tf.sqrt(x)


def in_map(x):
    return tf.map_fn(lambda row: tf.sqrt(row), x)


@pytest.mark.parametrize(
    ("features", "mode"),
    [
        *((wrap, "function") for wrap in (in_branch, in_loop, in_function, in_map)),
        (in_loop, "xla"),
        (in_function, "eager"),
    ],
)
@pytest.mark.parametrize(("value", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_through_branches_loops_and_functions(features, mode, value, phase):
    fault = fault_of(lambda: train(squared_error(features), table(r13=value), mode))
    check(fault, step=1, phase=phase, op="sqrt", line="tf.sqrt(", sample=13)
    assert [frame["function"] for frame in fault["stack"]].count(features.__name__) == 1


@tf.custom_gradient
def steep(x):
    def gradient(upstream):
        return upstream / x

    return x + 0, gradient


@eager_and_traced
def test_a_custom_gradient(mode):
    fault = fault_of(lambda: train(squared_error(steep), table(r13=0.0), mode))
    check(fault, code="FF0305", step=1, phase="backward", op="steep", line="upstream / x", sample=13)


@eager_and_traced
def test_a_layer_is_named(mode):
    class Ratio(keras.layers.Layer):
        def call(self, x):
            return x / keras.ops.sum(x, axis=1, keepdims=True)

    def program():
        model = keras.Sequential([keras.Input((4,)), Ratio(name="ratio"), keras.layers.Dense(1)], name="net")
        apply, data = keras.optimizers.Adam().apply_gradients, table(r26=0.0)
        train(lambda _, x, y: tf.reduce_mean((model(x)[:, 0] - y) ** 2), data, mode, apply, model.trainable_weights)

    check(fault_of(program), code="FF0107", step=3, phase="forward", module="net/ratio", op="div", sample=26)


@eager_and_traced
def test_an_optimizer_that_divides_by_zero(mode):
    def program():
        loss = squared_error(lambda x: x * [1, 1, 1, 0])
        train(loss, table(), mode, keras.optimizers.Adam(epsilon=0.0).apply_gradients)

    check(fault_of(program), code="FF0401", step=0, phase="optimizer", op="div")


@eager_and_traced
def test_an_update_by_hand(mode):
    def normalized(pairs):
        for gradient, variable in pairs:
            variable.assign_sub(0.01 * gradient / tf.abs(gradient))

    fault = fault_of(lambda: train(squared_error(lambda x: x * [1, 1, 1, 0]), table(), mode, normalized))
    check(fault, code="FF0107", step=0, phase="optimizer", line="gradient / tf.abs")


@eager_and_traced
def test_weights_that_were_bad_already(mode):
    params = [tf.Variable([np.nan, 0.6, 0.7, 0.8], name="w"), tf.Variable([0.0], name="b")]
    check(fault_of(lambda: train(squared_error(), table(), mode, params=params)), code="FF0503", tensor="w", step=0)


@eager_and_traced
def test_a_loss_that_is_infinite_with_finite_gradients(mode):
    def loss(params, x, y):
        return squared_error()(params, x, y) - tf.reduce_mean(tf.math.log(x))

    check(fault_of(lambda: train(loss, table(r13=0.0), mode), on_fault="stop"), kind="inf", step=1, op="log", sample=13)
    (finding,) = outcome(lambda: train(loss, table(r13=0.0), mode))[1]["findings"]
    check(finding, kind="inf", step=1, op="log", sample=13)


@pytest.mark.parametrize("applies", ["eager", "function"])
def test_gradients_from_one_function_applied_elsewhere(applies):
    def program():
        params, optimizer, (x, y) = weights(), keras.optimizers.SGD(0.01), table(r29=-1.0)

        @tf.function
        def gradients(x, y):
            with tf.GradientTape() as tape:
                value = squared_error(logarithm)(params, x, y)
            return tape.gradient(value, params)

        apply = MODES[applies](lambda found: optimizer.apply(found, params))
        for batch in batches(x, y):
            apply(gradients(*batch))

    check(fault_of(program), step=3, op="log", sample=29)


def test_gradients_that_go_through_numpy():
    def through_numpy(pairs):
        by_hand((gradient.numpy() / 2, variable) for gradient, variable in pairs)

    fault = fault_of(lambda: train(squared_error(tf.sqrt), table(r13=0.0), "eager", through_numpy))
    check(fault, step=1, phase="backward", op="sqrt", sample=13, confidence="inferred")


@eager_and_traced
def test_a_bad_value_that_waits_in_an_accumulator(mode):
    def program():
        params = weights()
        sums = [tf.Variable(tf.zeros_like(param), trainable=False, name="sum") for param in params]

        def late(pairs):
            for (gradient, variable), total in zip(pairs, sums, strict=True):
                variable.assign_sub(0.01 * total)
                total.assign(gradient)

        train(squared_error(tf.sqrt), table(r13=0.0), mode, late, params)

    check(fault_of(program), step=1, phase="backward", op="sqrt", sample=13)


@eager_and_traced
def test_two_optimizers_each_count(mode):
    def program():
        steps = [
            make_step(squared_error(features), weights(), keras.optimizers.SGD(0.01).apply_gradients)
            for features in (tf.abs, logarithm)
        ]
        both = MODES[mode](lambda x, y: [one(x, y) for one in steps])
        for batch in batches(*table(r20=-1.0)):
            both(*batch)

    check(fault_of(program), step=5, op="log")


@pytest.mark.parametrize("source", [iter, lambda dataset: dataset], ids=["iterator", "dataset"])
def test_a_whole_epoch_in_one_function(source):
    def program():
        x, y = table(r29=-1.0)
        step = make_step(squared_error(logarithm), weights(), keras.optimizers.SGD(0.01).apply_gradients)

        @tf.function
        def epoch(data):
            for batch in data:
                step(*batch)

        epoch(source(tf.data.Dataset.from_tensor_slices((x, y)).batch(8)))

    check(fault_of(program), step=3, op="log", sample=29)


def test_a_function_that_was_traced_before_the_block():
    step = tf.function(make_step(squared_error(tf.sqrt), weights()))
    data = batches(*table(r13=0.0))
    step(*data[0])
    check(fault_of(lambda: step(*data[1])), step=0, phase="backward", op="sqrt")


def test_an_embedding_with_sparse_updates():
    def program():
        params = [tf.Variable(np.float32([[1, 2], [3, 4], [0, 0]]), name="table")]
        optimizer = keras.optimizers.SGD(0.01)
        loss = lambda params, ids, _: tf.reduce_sum(tf.sqrt(tf.gather(params[0], ids)))  # noqa: E731
        step = tf.function(make_step(loss, params, optimizer.apply_gradients))
        for ids in ([0, 1], [1, 0], [0, 2]):
            step(tf.constant(ids), None)

    check(fault_of(program), step=2, phase="backward", op="sqrt")


def test_random_numbers_are_drawn_afresh_and_the_report_says_so():
    fault = fault_of(lambda: train(squared_error(lambda x: tf.nn.dropout(logarithm(x), 0.1)), table(r13=-1.0)))
    check(fault, step=1, op="log", sample=13)
    assert any("other random numbers" in note for note in fault["notes"])


def test_what_cannot_be_run_again_blames_nothing():
    calls = []

    def flaky(x):
        calls.append(1)
        return np.float32(np.nan if len(calls) == 3 else 1.0)

    fault = fault_of(lambda: train(squared_error(lambda x: x * tf.numpy_function(flaky, [x], tf.float32)), table()))
    check(fault, code="FF0002", step=2, op=None, confidence="observed", tensor="w")


@eager_and_traced
def test_the_programs_own_check_is_explained(mode):
    def features(x):
        return tf.debugging.check_numerics(2 * logarithm(x), "features")

    check(fault_of(lambda: train(squared_error(features), table(r13=-1.0), mode)), step=1, op="log")


@eager_and_traced
def test_divergence_is_dated_from_its_onset(mode):
    def program():
        params, rate = weights(), tf.Variable(0.01, trainable=False)
        step = MODES[mode](
            make_step(squared_error(), params, lambda pairs: by_hand((g * rate * 100, v) for g, v in pairs))
        )
        for number, batch in enumerate(batches(*table()) * 30):
            rate.assign(0.01 if number < 40 else 0.5)
            step(*batch)

    fault = fault_of(program)
    assert (fault["kind"], fault["phase"]) == ("divergence", "optimizer")
    assert 38 <= fault["step"] <= 43


def test_sqrt_at_zero_is_healthy_where_tensorflow_gives_it_no_gradient():
    """Its kernel, unlike JAX's and PyTorch's, passes on 0 when it is given 0."""
    _, report = outcome(lambda: train(squared_error(lambda x: tf.sqrt(x) ** 2), table(r13=0.0)))
    assert report["verdict"] == "healthy"
