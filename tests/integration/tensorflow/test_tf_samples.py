"""The sample and the last good weights of a `GradientTape` loop, for a NaN and for an exception."""

import os
import runpy
import tempfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import script
from tf_programs import MODES, eager_and_traced
from verdicts import check, fault_of, report_after, table


def cross_entropy(logits, y):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))


def train(batches, mode="eager", loss=cross_entropy, features=lambda x: x):
    w = tf.Variable(np.eye(4, 3, dtype=np.float32), name="w")

    @MODES[mode]
    def step(x, y):
        with tf.GradientTape() as tape:
            value = loss(features(x) @ w, y)
        w.assign_sub(0.1 * tape.gradient(value, w))

    for x, y in batches:
        step(x, y)
    return w.numpy()


def labels(**changes):
    y = np.arange(48) % 3
    for row, label in changes.items():
        y[int(row[1:])] = label
    return y


def sliced(x, y):
    return ((x[start : start + 8], y[start : start + 8]) for start in range(0, len(x), 8))


@eager_and_traced
def test_a_label_out_of_range_in_slices_of_arrays(mode, tmp_path):
    x, y = table()[0], labels(r29=3)
    fault = report_after(lambda: train(sliced(x, y), mode), tmp_path)["fault"]
    check(fault, code="FF1301", step=3, sample=29, line="sparse_softmax", label="label 3 is not in 0 to 2")
    assert fault["exception_type"] == "InvalidArgumentError"
    assert (np.load(next(tmp_path.rglob("last-good-*")))["w"] == train(sliced(x[:24], y[:24]))).all()


@eager_and_traced
def test_an_id_out_of_range_from_a_pipeline(mode):
    def dataset():
        ids = np.random.default_rng(0).integers(0, 20, (48, 6))
        ids[21, 4] = 25
        return tf.data.Dataset.from_tensor_slices((ids, labels())).shuffle(8, seed=0).batch(8)

    def program():
        words, batches = keras.layers.Embedding(20, 4, name="words"), dataset()
        words.build()
        train(batches, mode, features=lambda ids: tf.reduce_mean(words(ids), 1))

    check(report_after(program)["fault"], code="FF1301", sample=21, label="id 25 is not in 0 to 19", line="words(ids)")


def test_the_programs_own_assertion():
    def checked(x):
        assert tf.reduce_max(x) < 5, "too large"
        return x

    x, y = table(r13=9.0)[0], labels()
    fault = report_after(lambda: train(sliced(x, y), features=checked))["fault"]
    check(fault, code="FF1301", step=1, sample=13, line="too large", exception_type="AssertionError")


@eager_and_traced
def test_an_error_of_every_row_stays_an_error(mode):
    x, y = table()[0], labels() + 3
    report = report_after(lambda: train(sliced(x, y), mode))
    assert (report["verdict"], report["fault"]) == ("error", None)


def noisy(x, y):
    return x * tf.random.uniform([], 1, 2), y


PIPELINES = {
    "mapped": lambda data: data.map(lambda x, y: (x / 2, y)).shuffle(48, seed=0).batch(8).prefetch(1),
    "mapped in batches": lambda data: data.shuffle(48, seed=0).batch(8).map(lambda x, y: (x / 2, y)),
    "random": lambda data: data.map(noisy).batch(8),
    "zipped": lambda data: tf.data.Dataset.zip(data.map(lambda x, _: x + x), data.map(lambda _, y: y)).batch(8),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_nan_from_a_pipeline(pipeline):
    def program():
        batches = PIPELINES[pipeline](tf.data.Dataset.from_tensor_slices((table(r21=np.nan)[0], labels())))
        train(batches, "function")

    fault = fault_of(program)
    assert (fault["sample"], fault["sample_test"].split(",")[0]) == (21, "21 of batches")


def test_a_line_of_a_file_that_cannot_be_parsed(tmp_path):
    paths = [str(tmp_path / f"{part}.csv") for part in range(2)]
    for part, path in enumerate(paths):
        lines = [f"1,2,3,{'n/a' if (part, row) == (1, 5) else row},1\n" for row in range(24)]
        (tmp_path / path).write_text("".join(lines))

    def parse(line):
        *features, label = tf.io.decode_csv(line, [0.0, 0.0, 0.0, 0.0, 0])
        return tf.stack(features), label

    fault = report_after(lambda: train(tf.data.TextLineDataset(paths).map(parse).batch(8)), tmp_path / "out")["fault"]
    check(fault, code="FF1302", step=3, sample=29, data_file=paths[1], line="decode_csv")
    assert os.path.getsize(next(tmp_path.rglob("last-good-*")))


def test_a_python_loader_behind_a_filter():
    texts = ["1.5"] * 48
    texts[3] = texts[29] = "n/a"

    def number(text):
        return np.full(4, float(text.decode()), np.float32)

    def load(text, label, _):
        return tf.numpy_function(number, [text], tf.float32), label

    dataset = tf.data.Dataset.from_tensor_slices((texts, labels(), np.arange(48))).filter(lambda *row: row[2] != 3)
    fault = report_after(lambda: train(dataset.map(load).batch(8)))["fault"]
    check(fault, code="FF1302", sample=29, line="float(text", cause="The text 'n/a' is not a number.")


FEDERATION = """
    import keras
    import numpy as np
    import tensorflow as tf

    def build():
        return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])

    class Client:
        def __init__(self, x, y):
            self.dataset = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(16, seed=1).batch(8)
            self.model, self.optimizer = build(), keras.optimizers.SGD(0.1)

        def train(self, round):
            for i, (x, y) in enumerate(self.dataset):
                with tf.GradientTape() as tape:
                    logits = self.model(x / tf.reduce_max(x, 1, keepdims=True))
                    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
                weights = self.model.trainable_variables
                self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
            return self.model.get_weights()

    def shard(number):
        x = np.random.default_rng(number).random((16, 4), np.float32)
        x[13] *= number != 2
        return x, np.arange(16) % 3

    n = 4
    clients, shared = [Client(*shard(number)) for number in range(n)], build().get_weights()
    for round in range(2):
        updates = []
        for i in range(n):
            clients[i].model.set_weights(shared)
            updates.append(clients[i].train(round))
        shared = [np.mean(parts, 0) for parts in zip(*updates)]
        for i, layer in enumerate(shared):
            if np.isnan(layer).any():
                print(f"Layer {i} is NaN!")
"""


def test_a_federation_of_client_objects(tmp_path):
    path = tmp_path / script(FEDERATION, tmp_path)
    fault = fault_of(lambda: runpy.run_path(str(path)))
    check(fault, op="div", round=0, client="2", sample=13)
    assert fault["sample_test"].startswith("13 of self.dataset")


def test_a_value_that_pandas_made_gets_its_row_its_column_and_its_line():
    pd = pytest.importorskip("pandas")

    def program():
        frame = pd.DataFrame(table()[0], columns=list("abcd"))
        frame["d"] = frame["a"].diff(-1)
        train(sliced(frame.to_numpy(), labels()))

    fault = fault_of(program)
    check(fault, op="diff", line="diff(-1)", sample=47)
    assert fault["cause"].startswith("Column 'd' of frame is NaN in 1 of 48 rows.")


@eager_and_traced
@pytest.mark.parametrize("size", [1, 5])
def test_the_size_of_the_last_batch(mode, size, tmp_path):
    def features(x):
        return tf.reshape(x, [8, 4])

    x, y = table()[0][: 40 + size], labels()[: 40 + size]
    fault = report_after(lambda: train(sliced(x, y), mode, features=features), tmp_path)["fault"]
    check(fault, code="FF1304", step=5, sample=None, line="[8, 4]")
    assert "fills a batch of 8" in fault["cause"] and "in user code" not in fault["cause"]
    assert "drop_remainder" in fault["fix"]
    assert (np.load(next(tmp_path.rglob("last-good-*")))["w"] == train(sliced(x[:40], y[:40]))).all()


@eager_and_traced
def test_a_small_batch_is_not_blamed_for_another_error(mode):
    def batches():
        yield from sliced(x[:40], y[:40])
        widths.append(5)
        yield x[40:45], y[40:45]

    x, y, widths = table()[0], labels(r42=3), [4]
    check(report_after(lambda: train(sliced(x[:45], y[:45]), mode))["fault"], code="FF1301", sample=42)
    report = report_after(lambda: train(batches(), mode, features=lambda x: tf.reshape(x, [-1, widths[-1]])))
    assert (report["verdict"], report["fault"]) == ("error", None)


def test_a_file_that_a_with_block_is_about_to_delete(tmp_path):
    def load(path, label):
        return tf.io.decode_raw(tf.io.read_file(path), tf.float32), label

    def program():
        with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
            paths = [f"{folder}/{number}" for number in range(48)]
            for path, row in zip(paths, table()[0], strict=True):
                row.tofile(path)
            os.remove(paths[29])
            dataset = tf.data.Dataset.from_tensor_slices((paths, labels())).map(load).batch(8)
            train(dataset)

    check(report_after(program)["fault"], code="FF1302", step=3, sample=29)
