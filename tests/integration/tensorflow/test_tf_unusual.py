"""Programs with threads, nested tapes and unusual tensors are unharmed, and their faults are still found."""

import concurrent.futures
import contextlib
import gc
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from tf_programs import MODES, batches, bits, eager_and_traced, make_step, squared_error, train, unharmed, weights
from verdicts import check, fault_of, outcome, table

from firstfault import _native
from firstfault._integrations.tensorflow import compat, integration, tensors, variables
from firstfault._integrations.tensorflow.tape import Tape


def through_ragged(x):
    rows = tf.RaggedTensor.from_tensor(x, lengths=[4, 3, 2, 1, 4, 4, 4, 4])
    return x + tf.reduce_mean(rows * 2, axis=1)[:, None]


def through_sparse(x):
    return tf.sparse.sparse_dense_matmul(tf.sparse.eye(8), x)


def through_strings(x):
    words = tf.strings.split(tf.constant(["a bb ccc dddd"])).to_tensor()
    return x * tf.cast(tf.strings.length(words), tf.float32)


def through_an_array(x):
    array = tf.TensorArray(tf.float32, 8)
    for row in range(8):
        array = array.write(row, x[row])
    return array.stack()


def through_complex(x):
    return tf.math.real(tf.signal.ifft(tf.signal.fft(tf.complex(x, x))))


def through_an_inner_tape(x):
    with tf.GradientTape(persistent=True) as inner:
        inner.watch(x)
        bent = tf.tanh(x)
    return inner.gradient(bent, x) + inner.gradient(bent, x)


def through_a_jacobian(x):
    with tf.GradientTape() as inner:
        inner.watch(x)
        squared = x * x
    return tf.linalg.diag_part(inner.batch_jacobian(squared, x))


def through_forward_mode(x):
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as forward:
        squared = x * x
    return forward.jvp(squared)


def through_recomputation(x):
    return tf.recompute_grad(tf.square)(x)


def through_a_caught_error(x):
    with contextlib.suppress(tf.errors.InvalidArgumentError, ValueError):
        tf.matmul(x, x)
    return x


DETOURS = [through_ragged, through_sparse, through_strings, through_an_array, through_complex, through_an_inner_tape]
DETOURS += [through_a_jacobian, through_forward_mode, through_recomputation, through_a_caught_error]


@eager_and_traced
@pytest.mark.parametrize("detour", DETOURS)
def test_a_detour_is_harmless_and_hides_no_origin(mode, detour):
    loss = squared_error(lambda x: 0.1 * detour(tf.math.log(x)))
    unharmed(lambda: train(loss, table(), mode))
    check(fault_of(lambda: train(loss, table(r13=-1.0), mode)), code="FF0102", step=1, op="log")


@eager_and_traced
def test_variables_of_every_kind_are_put_back(mode):
    def program(without=()):
        text, flag, empty = tf.Variable("a"), tf.Variable(True), tf.Variable(tf.zeros([0, 3]))
        count, wave = tf.Variable(np.uint32(0)), tf.Variable(1j)
        growing = tf.Variable([1.0], shape=tf.TensorShape(None))
        halves = [tf.Variable(tf.ones([3], dtype)) for dtype in (tf.float16, tf.bfloat16)]

        def loss(params, x, y):
            text.assign(text + "a")
            flag.assign(~flag)
            growing.assign(tf.concat([growing, [1.0]], 0))
            for variable in (empty, count, wave, *halves):
                variable.assign(variable + tf.ones_like(variable))
            return squared_error(tf.math.log)(params, x, y)

        params = train(loss, table(r13=-1.0), mode, without=without)
        return params, [variable.numpy() for variable in (text, flag, empty, count, wave, growing, *halves)]

    result, report = outcome(program, on_fault="skip")
    check(report["fault"], step=1, op="log")
    assert bits(result) == bits(program(without=[1]))


@eager_and_traced
def test_threads_train_their_own_models(mode):
    def program():
        def work(_):
            return train(squared_error(tf.math.log), table(), mode, keras.optimizers.Adam().apply_gradients)

        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            return list(pool.map(work, range(3)))

    unharmed(program, steps=18)


def test_a_thread_that_stops_training_does_not_deafen_another():
    def other():
        train(squared_error(), table(), "eager")
        train(squared_error(), table(), "function")

    def features(x):
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
        return tf.raw_ops.Log(x=[[x[row, column] for column in range(4)] for row in range(8)])  # not the fast path

    fault = fault_of(lambda: train(squared_error(features), table(r5=-1.0), "eager"))
    check(fault, code="FF0102", confidence="reproduced")


@eager_and_traced
def test_threads_that_share_a_table_leave_its_copy_true(mode):
    def program():
        shared = tf.Variable(tf.ones([1 << 16, 8]))

        @MODES[mode]
        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.gather(shared, ids) ** 2)
            shared.scatter_sub(tape.gradient(loss, shared))

        def work(count):
            for number in range(count):
                step(tf.range(number % 3, 64))

        work(4)
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            list(pool.map(work, [60] * 3))
        kept = variables.notice(shared).keep_table()
        return kept.tensor(), shared.numpy()

    (kept, actual), report = outcome(program)
    assert report["verdict"] == "healthy"
    assert bits(kept) == bits(actual)


@eager_and_traced
def test_asynchronous_execution(mode):
    with tf.experimental.async_scope():
        unharmed(lambda: train(squared_error(tf.math.log), table(), mode))
        check(fault_of(lambda: train(squared_error(tf.math.log), table(r13=-1.0), mode)), step=1, op="log")


@eager_and_traced
def test_a_long_run_keeps_no_more_than_a_short_one(mode):
    def alive():
        gc.collect()
        return sum(isinstance(found, Tape) for found in gc.get_objects()), len(variables.known)

    def program():
        data, counts = batches(*table()), []
        for _ in range(2):
            for _ in range(5):
                step = MODES[mode](make_step(squared_error(), weights()))
                for batch in data * 10:
                    step(*batch)
            counts.append(alive())
        return counts

    early, late = outcome(program)[0]
    assert late <= early


def test_the_tape_ends_when_the_program_only_predicts():
    def program():
        params = weights()
        train(squared_error(), table(), "eager", params=params)
        for _ in range(3000):
            params[0] * 2.0
        return integration.watcher.thread.tape, list(compat.context.context().op_callbacks)

    assert outcome(program)[0] == (None, [])


@eager_and_traced
def test_without_the_c_api_python_reads_the_tensors(mode):
    def program(without=()):
        optimizer = keras.optimizers.Adam(clipnorm=1.0)
        return train(squared_error(tf.math.log), table(r13=-1.0), mode, optimizer.apply_gradients, without=without)

    outcome(weights)
    assert _native.has_tensorflow_api()
    _native.load_tensorflow("no such library", compat.context, tensors)
    try:
        result, report = outcome(program, on_fault="skip")
        assert not _native.has_tensorflow_api()
    finally:
        _native.load_tensorflow(compat.LIBRARY, compat.context, tensors)
    check(report["fault"], code="FF0102", step=1, op="log")
    assert (report["coverage"]["steps"], report["coverage"]["unwatched"]) == (5, [])
    assert bits(result) == bits(program(without=[1]))
