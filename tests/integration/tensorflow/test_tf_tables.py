"""A large table that is written by rows is followed by rows, and is diagnosed and put back as any other variable is."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_programs import MODES, bits, eager_and_traced, in_every_mode, unharmed
from verdicts import check, fault_of, outcome

from firstfault._integrations.keras.backends.tensorflow import TensorflowBackend
from firstfault._integrations.tensorflow import variables

ROWS, STEPS, BAD = 1 << 16, 12, 9
INDEXINGS = {
    "plain": lambda ids: ids,
    "moved": lambda ids: tf.reshape(tf.concat([ids[4:], ids[:4]], 0), [-1]),
    "from floats": lambda ids: tf.cast(tf.cast(ids, tf.float32) + 0.5, tf.int32),
    "computed": lambda ids: (ids * 7 + 3) % ROWS,
    "in a branch": lambda ids: tf.cond(ids[0] > ROWS // 2, lambda: ids, lambda: ids // 2),
    "random": lambda ids: tf.random.stateless_uniform([8], ids[:2], 0, ROWS, tf.int32),
}


def data(bad=None):
    random = np.random.default_rng(0)
    ids, x = random.integers(0, ROWS, (STEPS, 8), np.int32), random.uniform(1, 2, (STEPS, 8)).astype(np.float32)
    ids[:, 1] = 5  # one row is written in every step, and twice in each
    ids[:, 2] = 5
    if bad is not None:
        x[bad, 3] = -1
    return ids, x


def make_table():
    return tf.Variable(np.linspace(0, 1, ROWS * 8, dtype=np.float32).reshape(ROWS, 8), name="table")


def make_step(table, apply=None, indexing=INDEXINGS["plain"]):
    def step(ids, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.gather(table, indexing(ids)) ** 2 * tf.math.log(x)[:, None])
        gradient = tape.gradient(loss, table)
        if apply is None:
            table.scatter_sub(gradient)
        else:
            apply([(gradient, table)])
        return loss

    return step


def train(table, step, batches, without=(), between=lambda number: None):
    for number, (ids, x) in enumerate(zip(*batches, strict=True)):
        between(number)
        if number not in without:
            step(tf.constant(ids), tf.constant(x))
    return table


def is_followed(table):
    return variables.notice(table).keep_table() is not None


@in_every_mode
@pytest.mark.parametrize("indexing", INDEXINGS)
def test_skip_is_as_if_the_batch_had_never_come(mode, indexing):
    followed = []

    def program(without=()):
        table = make_table()
        step = MODES[mode](make_step(table, indexing=INDEXINGS[indexing]))
        return train(table, step, data(BAD), without, lambda _: followed.append(is_followed(table))).numpy()

    result, report = outcome(program, on_fault="skip")
    check(report["fault"], code="FF0102", step=BAD, op="log")
    assert followed[BAD] == (mode == "eager" or indexing != "in a branch")
    assert bits(result) == bits(program(without=[BAD]))


@eager_and_traced
@pytest.mark.parametrize("kind", [keras.optimizers.SGD, tf_keras.optimizers.legacy.Adagrad, tf_keras.optimizers.Adam])
def test_optimizers_and_their_slots_are_put_back(mode, kind):
    def program(without=()):
        table, optimizer = make_table(), kind(0.1)
        train(table, MODES[mode](make_step(table, optimizer.apply_gradients)), data(BAD), without)
        slots = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
        return [variable.numpy() for variable in (table, *slots)]

    result, report = outcome(program, on_fault="skip")
    check(report["fault"], step=BAD, op="log")
    assert bits(result) == bits(program(without=[BAD]))


WRITES = {
    "assign": lambda table: table.assign(table * 2),
    "scatter": lambda table: table.scatter_nd_update([[77, 1]], [9.0]),
    "slice": lambda table: table[77].assign(tf.ones([8])),
    "function": lambda table: tf.function(lambda: table.assign_add(tf.ones_like(table)))(),
    "function by rows": lambda table: tf.function(lambda at: table.scatter_nd_add(at, [9.0]))(tf.constant([[77, 1]])),
}


@eager_and_traced
@pytest.mark.parametrize("write", WRITES)
def test_what_the_program_writes_between_two_steps_is_kept(mode, write):
    def program(without=()):
        table = make_table()
        between = lambda number: WRITES[write](table) if number == BAD - 1 else None  # noqa: E731
        return train(table, MODES[mode](make_step(table)), data(BAD), without, between).numpy()

    assert bits(outcome(program, on_fault="skip")[0]) == bits(program(without=[BAD]))


@eager_and_traced
def test_a_scatter_that_fails_half_way_is_not_missed(mode):
    def program(without=()):
        table = make_table()
        scatter = MODES[mode](lambda ids: table.scatter_update(tf.IndexedSlices(tf.ones([2, 8]), ids)))

        def between(number):
            if number == BAD - 1:
                with pytest.raises(tf.errors.InvalidArgumentError):
                    scatter(tf.constant([77, ROWS]))

        return train(table, MODES[mode](make_step(table)), data(BAD), without, between).numpy()

    assert bits(outcome(program, on_fault="skip")[0]) == bits(program(without=[BAD]))


@eager_and_traced
def test_looking_rows_up_between_steps_does_not_end_the_following(mode):
    def program():
        table = make_table()
        train(table, MODES[mode](make_step(table)), data(), between=lambda _: tf.nn.embedding_lookup(table, [1, 2]))
        return is_followed(table)

    assert outcome(program)[0]


@eager_and_traced
def test_a_row_that_was_bad_from_the_start_is_named_when_it_is_used(mode):
    ids, x = data()

    def program():
        table = make_table()
        table[int(ids[BAD, 0]), 0].assign(np.nan)
        train(table, MODES[mode](make_step(table)), (ids, x))

    check(fault_of(program), step=BAD, phase="state", tensor="table")


@eager_and_traced
def test_a_healthy_run_is_unchanged(mode):
    def program():
        table = make_table()
        return train(table, MODES[mode](make_step(table, keras.optimizers.SGD(clipnorm=1.0).apply_gradients)), data())

    unharmed(program, steps=STEPS)


@pytest.mark.parametrize(("library", "per_call"), [(tf_keras, 1), (tf_keras, 2), (keras, 1)])
def test_fit_follows_its_table_and_leaves_the_last_good_one(library, per_call):
    ids, x = (part.reshape(-1, 1) for part in data(BAD + 1))
    followed = []

    def fit(model, steps):
        model.fit([ids[: 8 * steps], x[: 8 * steps]], x[: 8 * steps] * 0, batch_size=8, shuffle=False, verbose=0)

    def make_model():
        library.utils.set_random_seed(0)
        inputs = [library.Input((1,), dtype="int32"), library.Input((1,))]
        rows = library.layers.Flatten()(library.layers.Embedding(ROWS, 8)(inputs[0]))
        model = library.Model(inputs, rows * library.layers.Lambda(tf.math.log)(inputs[1]))
        sgd = keras.optimizers.SGD if library is keras else tf_keras.optimizers.legacy.SGD  # its newer one is dense
        model.compile(sgd(), "mse", steps_per_execution=per_call)
        return model

    def program():
        fit(watched, 6)
        table = watched.weights[0]
        followed.append(is_followed(table.value if library is keras else table))
        fit(watched, STEPS)

    watched, plain = make_model(), make_model()
    check(fault_of(program), step=6 + BAD + 1, op="log")
    fit(plain, 6)
    fit(plain, BAD + 1)
    assert followed == [True]
    assert bits(watched.get_weights()) == bits(plain.get_weights())


@pytest.mark.parametrize("clipnorm", [None, 1.0])
def test_fit_of_keras_does_not_read_a_table_that_is_followed(clipnorm, monkeypatch):
    ids, x = (part.reshape(-1, 1) for part in data())
    model = keras.Sequential(
        [keras.Input((1,), dtype="int32"), keras.layers.Embedding(ROWS, 8), keras.layers.Flatten()]
    )
    model.compile(keras.optimizers.SGD(clipnorm=clipnorm), "mse")
    value, shapes = TensorflowBackend.value, set()

    def noting(backend, variable):
        shapes.add(variable.shape)
        return value(backend, variable)

    def program():
        model.fit(ids, x, batch_size=8, verbose=0)
        monkeypatch.setattr(TensorflowBackend, "value", noting)
        model.fit(ids, x, batch_size=8, epochs=2, verbose=0)

    assert outcome(program)[1]["coverage"]["steps"] == 3 * STEPS
    assert shapes == {()}
