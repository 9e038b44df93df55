"""A healthy run is the same watched as unwatched, and the policies do what they say."""

import gc
import mmap
import traceback
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from planting import survives_our_failures
from tf_programs import (
    MODES,
    batches,
    bits,
    by_hand,
    eager_and_traced,
    in_every_mode,
    make_step,
    squared_error,
    train,
    unharmed,
    weights,
)
from verdicts import check, fault_of, outcome, table

from firstfault._integrations.tensorflow import functions, tensors


@in_every_mode
def test_masks_and_guards_are_quiet(mode):
    def features(x):
        scores = tf.nn.softmax(tf.where([True, True, False, True], x, float("-inf")))
        return scores * x + tf.where(x > 0, tf.math.log(tf.stop_gradient(x)), 0.0)

    unharmed(lambda: train(squared_error(features), table(r13=-1.0), mode))


@eager_and_traced
def test_random_streams_are_the_same(mode):
    def program():
        tf.random.set_seed(1)
        generator = tf.random.Generator.from_seed(2)
        noisy = squared_error(lambda x: tf.nn.dropout(x, 0.3) + 0.1 * generator.normal(x.shape))
        return train(noisy, table(), mode, keras.optimizers.AdamW(clipnorm=1.0).apply_gradients), tf.random.normal([3])

    unharmed(program)


@eager_and_traced
def test_metrics_may_be_nan(mode):
    def program():
        total, ratios = tf.Variable(0.0), tf.Variable([0.0, 0.0])

        def loss(params, x, y):
            total.assign_add(tf.math.log(-y[0]))
            ratios.assign(ratios / 0)
            return squared_error()(params, x, y)

        return train(loss, table(), mode)

    unharmed(program)


@eager_and_traced
def test_a_program_may_drop_a_bad_step_itself(mode):
    def guarded(pairs):
        if tf.reduce_all(tf.math.is_finite(pairs[0][0])):
            by_hand(pairs)

    unharmed(lambda: train(squared_error(tf.math.log), table(r13=np.nan), mode, guarded), steps=5)


@eager_and_traced
def test_weights_may_hold_infinity_on_purpose(mode):
    def program():
        params = [tf.Variable([0.5, -np.inf, 0.7, 0.8]), tf.Variable([0.0])]
        return train(lambda p, x, y: squared_error()([tf.nn.softmax(p[0]), p[1]], x, y), table(), mode, params=params)

    unharmed(program)


def test_a_function_is_traced_no_more_often_and_can_be_exported(tmp_path):
    def program():
        module = tf.Module()
        module.params = weights()
        module.step = tf.function(make_step(squared_error(), list(module.params)))
        for batch in batches(*table()):
            module.step(*batch)
        tf.saved_model.save(module, tmp_path)
        return module.step.experimental_get_tracing_count(), list(module.params)

    unharmed(program)


def test_gradients_that_train_nothing_are_not_training():
    def program():
        x, params = tf.constant([1.0, 0.0]), weights()
        for _ in range(3):
            with tf.GradientTape() as tape:
                tape.watch(x)
                value = tf.sqrt(x) * params[1]
            x -= 0.1 * tape.gradient(value, x)

    assert outcome(program)[1]["verdict"] == "unwatched"


@eager_and_traced
def test_errors_read_the_same(mode):
    def program():
        try:
            train(squared_error(lambda x: tf.gather(x, tf.cast(x[:, 0], tf.int32) + 100)), table(), mode)
        except tf.errors.InvalidArgumentError as error:
            return "".join(traceback.format_exception(error))

    assert "firstfault/_integrations" not in outcome(program)[0]


@eager_and_traced
def test_what_the_program_deletes_is_freed(mode):
    def program():
        params = weights()
        gone = weakref.ref(params[0])
        train(squared_error(), table(), mode, params=params)
        del params
        gc.collect()
        return gone()

    assert outcome(program)[0] is None


@in_every_mode
def test_stop_leaves_the_last_good_weights_and_writes_no_checkpoint(mode, tmp_path):
    params, data = weights(), table(r29=-1.0)

    def program():
        step = MODES[mode](make_step(squared_error(tf.math.log), params))
        for number, batch in enumerate(batches(*data)):
            step(*batch)
            tf.train.Checkpoint(params=params).write(tmp_path / str(number))

    fault_of(program)
    assert sorted(path.stem for path in tmp_path.glob("*.index")) == ["0", "1", "2"]
    assert bits(params) == bits(train(squared_error(tf.math.log), data, mode, without=(3, 4, 5)))


@eager_and_traced
def test_warn_changes_nothing(mode):
    def program():
        tf.random.set_seed(1)
        loss = squared_error(lambda x: tf.nn.dropout(tf.math.log(x), 0.1))
        return train(loss, table(r13=-1.0), mode), tf.random.normal([3])

    result, report = outcome(program, on_fault="warn")
    check(report["fault"], step=1, op="log")
    assert report["coverage"]["steps"] == 6
    assert bits(result) == bits(program())


@in_every_mode
def test_skip_is_as_if_the_batch_had_never_come(mode):
    def program(without=()):
        optimizer, data = keras.optimizers.Adam(), table(r13=-1.0, r29=-1.0)
        params = train(squared_error(tf.math.log), data, mode, optimizer.apply_gradients, without=without)
        return params, [variable.numpy() for variable in optimizer.variables]

    result, report = outcome(program, on_fault="skip")
    assert (report["fault"]["step"], report["coverage"]["steps"]) == (1, 4)
    assert bits(result) == bits(program(without=(1, 3)))


@eager_and_traced
def test_skip_at_the_first_step_and_then_too_often(mode):
    def program():
        return train(
            squared_error(tf.math.log), table(r1=-1.0, r29=-1.0), mode, keras.optimizers.Adam().apply_gradients
        )

    result, report = outcome(program, on_fault="skip")
    assert np.isfinite(result[0]).all() and report["coverage"]["steps"] == 4
    check(fault_of(program, on_fault="skip", max_skips=1), step=0)


def test_skip_keeps_what_the_program_wrote_between_two_steps():
    def program():
        params = weights()
        step, data = tf.function(make_step(squared_error(tf.math.log), params)), batches(*table(r20=-1.0))
        for batch in data[:2]:
            step(*batch)
        params[1].assign([7.0])
        step(*data[2])
        return params[1].numpy()

    assert outcome(program, on_fault="skip")[0] == [7.0]


def test_without_room_for_a_copy_the_fault_is_still_seen(monkeypatch):
    monkeypatch.setattr(functions, "_SMALL", 0)
    monkeypatch.setattr(functions, "available_bytes", lambda: 0)
    fault = fault_of(lambda: train(squared_error(tf.math.log), table(r13=-1.0)), on_fault="skip")
    check(fault, code="FF0002", step=1, op=None, weights_intact=None)
    assert "no room" in fault["notes"][0]


def test_an_ignored_fault_is_not_called_healthy_in_silence():
    _, report = outcome(lambda: train(squared_error(tf.math.log), table(r13=-1.0)), ignore="FF0102")
    assert report["fault"] is None
    assert any("an ignored fault reached the weights" in line for line in report["coverage"]["unwatched"])


@pytest.mark.parametrize("values", [[1.0, -2.0], [1.0, np.nan], [np.inf, 0.0], [3e30, 1.0]])
def test_the_summary_on_an_accelerator_agrees_with_the_scan(values):
    tensor = tf.constant(values)
    expected, (found,) = tensors.stats_of(tensor), tensors.stats_on_device([tensor])
    assert (found.nan, found.inf, found.min, found.max) == (expected.nan, expected.inf, expected.min, expected.max)
    assert found.norm == pytest.approx(expected.norm)


@eager_and_traced
def test_an_exception_in_any_check_changes_nothing(mode):
    params, optimizer = weights(), keras.optimizers.SGD(0.01, clipnorm=1.0)
    step, data = MODES[mode](make_step(squared_error(), params, optimizer.apply_gradients)), batches(*table())[:2]

    def program():
        for param, start in zip(params, weights(), strict=True):
            param.assign(start)
        for batch in data:
            step(*batch)
        return bits(params)

    survives_our_failures(program, "wrapper call push_tape gradients", at_least=30)


def test_memory_that_a_tensor_borrows_can_be_closed():
    def program():
        mapping, w = mmap.mmap(-1, 128), tf.Variable(tf.ones([4, 1]))

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(x @ w)
            w.assign_sub(tape.gradient(loss, w))

        step(tf.experimental.dlpack.from_dlpack(np.frombuffer(mapping, np.float32).reshape(8, 4).__dlpack__()))
        mapping.close()
        return mapping.closed

    assert outcome(program)[0] is True
