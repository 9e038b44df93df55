"""Uncaught exceptions that end `fit`: which depend on the batch, and on which sample."""

import contextlib
import os
import pathlib
import runpy
import tempfile

import keras
import numpy as np
import pytest
import replaying
import support
from keras import layers, ops
from keras_models import BACKEND, Log, bits, fitted, network, outcome, table
from verdicts import check, fault_of, report_after

from firstfault._cli.main import main

refusing = pytest.mark.backend("tensorflow", "torch")  # JAX takes any label and any index


def fault_after(program, **options):
    return report_after(program, **options)["fault"]


def classifier(*first, width=4, dtype=None):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((width,), dtype=dtype), *first, layers.Dense(3, "softmax")], name="net")
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    return model


def labelled(**labels):
    y = np.arange(48) % 3
    for row, label in labels.items():
        y[int(row[1:])] = label
    return table()[0], y


@refusing
def test_a_label_out_of_range_with_the_last_good_weights_and_show(tmp_path, capsys):
    x, y = labelled(r29=3)
    report = report_after(lambda: fitted(classifier(layers.BatchNormalization()), (x, y)), tmp_path)
    expected = {"code": "FF1301", "kind": "exception", "step": 3, "sample": 29, "line": "model.fit("}
    check(report["fault"], **expected, op="sparse_categorical_crossentropy", label="label 3 is not in 0 to 2")
    restored, good = (fitted(classifier(layers.BatchNormalization()), (x[:end], y[:end])) for end in (8, 24))
    restored.load_weights(next(tmp_path.rglob("last-good-*")))
    assert bits(restored) == bits(good)
    capsys.readouterr()
    assert main(["show", str(tmp_path)]) == 0, capsys.readouterr().err
    assert "29 of the data given to fit" in capsys.readouterr().out


@pytest.mark.any_backend
def test_a_row_of_a_table_in_pandas():
    import pandas as pd

    x, y = labelled(r29=3)
    table = pd.DataFrame(x, index=[f"row-{number}" for number in range(48)])
    check(fault_after(lambda: fitted(classifier(), (table, pd.Series(y)), shuffle=True)), code="FF1301", sample=29)


@refusing
def test_several_ids_out_of_range_in_a_shuffled_epoch():
    ids = np.random.default_rng(0).integers(0, 20, (48, 6))
    ids[[17, 30], 2] = 20
    model = classifier(layers.Embedding(20, 2, name="words"), layers.Flatten(), width=6, dtype="int32")
    fault = fault_after(lambda: fitted(model, (ids, labelled()[1]), shuffle=True, batch_size=48))
    check(fault, code="FF1301", step=0, sample=17, module="net/words", label="id 20 is not in 0 to 19")
    assert fault["sample_test"].startswith("17, 30 of")


@pytest.mark.any_backend
def test_a_target_that_is_no_probability():
    x, y = labelled(r11=5)
    model = network(optimizer="sgd", loss=lambda y, p: keras.losses.binary_crossentropy(y, ops.sigmoid(p)))
    fault = fault_after(lambda: fitted(model, (x, (y / 2)[:, None])))
    check(fault, code="FF1301", sample=11, label="target 2.5 is not in [0, 1]", exception_type="RuntimeError")


class Pairs(layers.Layer):
    def call(self, x):
        return ops.reshape(ops.reshape(x, (4, 2, 4)), (-1, 4))

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.parametrize("steps", [1, 4])
def test_the_size_of_the_last_batch(steps):
    x, y = table()
    fault = fault_after(lambda: fitted(network(Pairs, steps_per_execution=steps), (x[:45], y[:45])))
    check(fault, code="FF1304", step=5, sample=None, line="(4, 2, 4)", label="the batch has 5 samples")
    assert "DataLoader" not in fault["fix"]


REPLAYED = """
    import contextlib

    import firstfault
    import keras
    import numpy as np


    class Pairs(keras.layers.Layer):
        def call(self, x):
            return keras.ops.reshape(keras.ops.reshape(x, (4, 2, 4)), (-1, 4))

        def compute_output_shape(self, shape):
            return shape


    model = keras.Sequential([keras.Input((4,)), Pairs(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with contextlib.suppress(Exception), firstfault.watch(out="out"):
        model.fit(np.ones((14, 4), "float32"), np.ones((14, 1)), batch_size=8, verbose=0)
"""


@pytest.mark.any_backend
def test_a_replay_raises_again_and_tries_an_edit(tmp_path):
    replaying.run_here(REPLAYED, tmp_path)
    faulted = replaying.Faulted(REPLAYED, tmp_path, None)
    faulted.edit(("(4, 2, 4)", "(-1, 2, 4)"))
    result = support.firstfault("replay", "out", cwd=tmp_path)  # which runs the old code too
    assert result.status == 0 and "The fault is gone" in result.stderr, result.stderr


class Checked(layers.Layer):
    def __init__(self, fails):
        super().__init__()
        self.fails = fails

    def call(self, x):
        if self.fails(x):
            raise ValueError("refused")
        return x

    def compute_output_shape(self, shape):
        return shape


def checked(fails):
    model = network(Checked(fails), run_eagerly=True)
    model.build((None, 4))
    return model


@refusing
def test_the_programs_own_check():
    fault = fault_after(lambda: fitted(checked(lambda x: ops.max(x) > 5), table(r19=9.0)))
    check(fault, code="FF1301", step=2, sample=19, line='"refused"', exception_type="ValueError", op="Checked")


@pytest.mark.any_backend
def test_errors_that_do_not_depend_on_the_batch():
    calls = []

    def later(_):
        calls.append(None)
        return len(calls) > 4

    ending = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, _: 1 / (3 - batch))
    for program in (lambda: fitted(checked(later), table()), lambda: fitted(network(), table(), callbacks=[ending])):
        report = report_after(program)
        assert (report["verdict"], report["fault"]) == ("error", None)


def test_a_later_fit_that_never_takes_a_step_is_an_error():
    x, y = table()
    unbuilt = keras.Sequential([layers.Dense(1)])
    for second in (lambda: fitted(network(), (x[:, :3], y)), lambda: fitted(unbuilt, (x, y))):
        report = report_after(lambda: (fitted(network(), (x, y)), second()))  # noqa: B023
        assert (report["verdict"], report["fault"]) == ("error", None)


@refusing
def test_an_exception_that_the_program_catches():
    def program():
        model = classifier()
        try:
            fitted(model, labelled(r29=3))
        except Exception:
            fitted(model, labelled())
        return model

    model, report = outcome(program)
    assert (report["verdict"], bits(model)) == ("healthy", bits(program()))


def saved(folder, **changes):
    """48 files of one sample each. `r13=array` saves that instead, and `r13=b""` those bytes."""
    paths = [str(folder / f"{number}.npy") for number in range(48)]
    for number, (path, row) in enumerate(zip(paths, table()[0], strict=True)):
        content = changes.get(f"r{number}", row)
        (folder / path).write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    return paths


class Files(keras.utils.PyDataset):
    def __init__(self, paths, y, **options):
        super().__init__(**options)
        self.paths, self.y, self.order = paths, list(y), np.random.default_rng(1).permutation(len(paths))

    def __len__(self):
        return 6

    def __getitem__(self, index):
        chosen = self.order[8 * index : 8 * index + 8]
        rows = [np.load(self.paths[at]) for at in chosen]
        return np.stack(rows), np.array([self.y[at] for at in chosen])


def generated(paths, y):
    while True:
        for start in range(0, 48, 8):
            rows = [np.load(path) for path in paths[start : start + 8]]
            yield np.stack(rows), y[start : start + 8]


def loader(paths, y, **options):
    import torch

    class Files(torch.utils.data.Dataset):
        def __len__(self):
            return 48

        def __getitem__(self, index):
            return np.load(paths[index]), y[index]

    return torch.utils.data.DataLoader(Files(), 8, **options)


def pipeline(paths, y):
    import tensorflow as tf

    def load(path, label):
        return tf.io.decode_raw(tf.io.read_file(path), tf.float32)[32:], label

    return tf.data.Dataset.from_tensor_slices((paths, y)).shuffle(8, seed=0).map(load).batch(8).prefetch(1)


SOURCES = {"PyDataset": Files, "generator": generated}
SOURCES |= {"tf.data": pipeline} if BACKEND == "tensorflow" else {"DataLoader": loader}
every_source = pytest.mark.parametrize("source", SOURCES)
each_source_once = pytest.mark.parametrize("source", ["tf.data"] if BACKEND == "tensorflow" else SOURCES)


def fit_on(data, model=None):
    """An earlier call has begun the training, as the bad sample may be in the first batch."""
    model = model or classifier()
    return lambda: fitted(model, labelled()).fit(data, steps_per_epoch=6, verbose=0)


@every_source
def test_a_file_that_is_missing(tmp_path, source):
    os.remove((paths := saved(tmp_path))[35])
    fault = fault_after(fit_on(SOURCES[source](paths, labelled()[1])))
    check(fault, code="FF1302", sample=35, data_file=paths[35], line="read_file" if source == "tf.data" else "np.load")
    assert "does not exist" in fault["cause"]


@refusing
@each_source_once
def test_a_sample_of_another_shape(tmp_path, source):
    paths = saved(tmp_path, r35=np.ones(3, np.float32))
    fault = fault_after(fit_on(SOURCES[source](paths, labelled()[1])))
    check(fault, code="FF1303", sample=35, data_file=paths[35], label="sample[0] is [3], and the others are [4]")


@refusing
@each_source_once
def test_a_bad_label_gets_its_file(tmp_path, source):
    fault = fault_after(fit_on(SOURCES[source](paths := saved(tmp_path), labelled(r35=7)[1])))
    check(fault, code="FF1301", sample=35, data_file=paths[35])


@refusing
@each_source_once
def test_a_nan_gets_its_file(tmp_path, source):
    paths = saved(tmp_path, r35=-np.ones(4, np.float32))
    check(fault_of(fit_on(SOURCES[source](paths, labelled()[1]), classifier(Log()))), sample=35, data_file=paths[35])


@pytest.mark.any_backend
@pytest.mark.parametrize("make", [lambda *data: Files(*data, workers=2), lambda *data: loader(*data, num_workers=1)])
def test_an_empty_file_in_a_worker(tmp_path, make):
    paths = saved(tmp_path, r35=b"")
    fault = fault_after(fit_on(make(paths, labelled()[1])))
    check(fault, code="FF1302", sample=35, data_file=paths[35], exception_type="EOFError")


def test_a_file_of_the_validation_data(tmp_path):
    data = Files(saved(tmp_path, r35=b""), labelled()[1])
    fault = report_after(lambda: fitted(classifier(), labelled(), validation_data=data), tmp_path / "out")["fault"]
    check(fault, code="FF1302", step=6, sample=35, notes=["it is in the validation data"])
    assert list(tmp_path.rglob("last-good-*"))


@refusing
def test_a_label_of_the_validation_data():
    fault = fault_after(lambda: fitted(classifier(), labelled(), validation_data=labelled(r29=3)))
    check(fault, code="FF1301", step=6, sample=29, label="label 3 is not in 0 to 2")
    assert fault["sample_test"].startswith("29 of the validation data")
    fault = fault_after(lambda: fitted(classifier(), labelled(r45=3), validation_split=0.5))
    check(fault, code="FF1301", step=3, sample=45)


@pytest.mark.any_backend
def test_a_generator_is_blamed_only_for_an_error_of_its_data():
    def batches(ending):
        yield from [labelled()] * 4
        ending()

    assert fault_after(lambda: classifier().fit(batches(lambda: float("n/a"))))["code"] == "FF1305"
    assert report_after(lambda: classifier().fit(batches(lambda: 1 / 0)))["verdict"] == "error"


@pytest.mark.any_backend
def test_a_quarantine_does_not_renumber_the_rows(tmp_path):
    source = """
        import keras, numpy as np
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        x, y = np.random.default_rng(0).random((48, 4)), np.zeros(48)
        y[[9, 30]] = 3
        model.fit(x, y, batch_size=8, shuffle=False)
    """
    script = tmp_path / support.script(source, tmp_path)
    assert report_after(lambda: runpy.run_path(str(script)), tmp_path / "first")["fault"]["sample"] == 9
    listed = str(next(tmp_path.rglob("quarantine.txt")))
    options = ("--out", "second", "--capsule-limit", "0", "--quarantine", listed)
    support.firstfault("run", *options, script.name, cwd=tmp_path, env={"KERAS_BACKEND": BACKEND})
    assert support.read_report(tmp_path / "second")["fault"]["sample"] == 30


@pytest.mark.any_backend
def test_a_dataset_that_can_no_longer_load_anything_is_an_error(tmp_path):
    paths = saved(tmp_path)
    wipe = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: list(map(os.remove, paths)))
    report = report_after(lambda: classifier().fit(Files(paths, labelled()[1]), epochs=2, callbacks=[wipe], verbose=0))
    assert (report["verdict"], report["fault"]) == ("error", None)


@pytest.mark.any_backend
def test_a_sequence_past_the_position_table():
    class Texts(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.texts = [[1 + number] * (9 if number == 35 else 2 + number % 5) for number in range(48)]

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return keras.utils.pad_sequences(self.texts[8 * index : 8 * index + 8], padding="post"), np.zeros(8)

    class Positions(layers.Layer):
        def __init__(self):
            super().__init__()
            self.words, self.positions = layers.Embedding(50, 2), layers.Embedding(6, 2)

        def call(self, ids):
            return ops.mean(self.words(ids) + self.positions(ops.arange(ops.shape(ids)[1])), 1)

        def compute_output_shape(self, shape):
            return (shape[0], 2)

    fault = fault_after(lambda: classifier(Positions(), width=None, dtype="int32").fit(Texts(), shuffle=False))
    check(fault, code="FF1301", sample=35, line="self.positions(", label="9 positions, and 6 fit")


@every_source
def test_files_that_a_with_block_is_about_to_delete(tmp_path, source):
    def program():
        with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
            paths = saved(pathlib.Path(folder))
            os.remove(paths[35])
            fit_on(SOURCES[source](paths, labelled()[1]))()

    fault = fault_after(program)
    check(fault, code="FF1302", sample=35)
    assert fault["can_skip_sample"] == (source in ("PyDataset", "DataLoader"))


@pytest.mark.any_backend
def test_an_early_search_does_not_change_a_program_that_catches_the_exception(tmp_path):
    class Noisy(Files):
        def __getitem__(self, index):
            return np.random.rand() and super().__getitem__(index)

    def program():
        model = classifier()
        with contextlib.suppress(EOFError), tempfile.TemporaryDirectory(dir=tmp_path) as folder:
            model.fit(Noisy(saved(pathlib.Path(folder), r35=b""), labelled()[1]), shuffle=False, verbose=0)
        return bits(fitted(model, labelled())), np.random.rand()

    result, report = outcome(program)
    assert (report["verdict"], result) == ("healthy", program())


def test_a_file_of_the_very_first_batch(tmp_path):
    data = Files(saved(tmp_path), labelled()[1])
    os.remove(data.paths[first := data.order[0]])
    check(fault_after(lambda: classifier().fit(data, shuffle=False)), code="FF1302", step=0, sample=first)


@pytest.mark.backend("jax", "torch")  # TensorFlow merges the two reshapes there
def test_the_size_of_the_last_batch_of_the_validation(tmp_path):
    x, y = table()
    report = report_after(lambda: fitted(network(Pairs), (x, y), validation_data=(x[:21], y[:21])), tmp_path)
    check(report["fault"], code="FF1304", step=6, sample=None, line="(4, 2, 4)", label="the batch has 5 samples")
    restored, good = (fitted(network(Pairs), (x[:end], y[:end])) for end in (8, 48))
    restored.load_weights(next(tmp_path.rglob("last-good-*")))
    assert all(map(np.array_equal, restored.get_weights(), good.get_weights()))


def skipping(data, model=None, **options):
    model = model or classifier()
    _, report = outcome(lambda: model.fit(data, epochs=2, verbose=0, **options), on_fault="skip")
    return int(model.optimizer.iterations), report


SKIPPED = {
    "PyDataset": Files,
    "threads": lambda *data: Files(*data, workers=2),
    "processes": lambda *data: Files(*data, workers=1, use_multiprocessing=True),
    "DataLoader": lambda *data: loader(*data, shuffle=True),
    "workers": lambda *data: loader(*data, num_workers=1),
}


@pytest.mark.parametrize("source", SKIPPED if BACKEND == "torch" else ["PyDataset", "DataLoader"])
def test_skip_drops_each_sample_once(tmp_path, source):
    paths = saved(tmp_path, r9=np.ones(3, np.float32), r35=b"")
    steps, report = skipping(SKIPPED[source](paths, labelled()[1]))
    assert (steps, sorted(skip["sample"] for skip in report["skips"])) == (12, [9, 35])


@pytest.mark.any_backend
def test_skip_keeps_the_other_rows_with_their_own_labels(tmp_path):
    paths, seen = saved(tmp_path, r35=b""), set()

    class Numbered(Files):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], self.order[8 * index : 8 * index + 8]

    class Spy(keras.Sequential):
        def train_step(self, data):
            seen.update((bytes(np.asarray(x)), int(y)) for x, y in zip(*data, strict=True))
            return super().train_step(data)

    model = Spy([keras.Input((4,)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    skipping(Numbered(paths, labelled()[1]), model)
    assert seen == {(bytes(row), number) for number, row in enumerate(table()[0]) if number != 35}


@pytest.mark.any_backend
def test_skip_replaces_a_batch_in_which_no_sample_is_found(tmp_path):
    class Shards(keras.utils.PyDataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return np.load(tmp_path / f"{index}.npy")[None], np.zeros(1)

    saved(tmp_path, r4=b"")
    steps, report = skipping(Shards())
    assert (steps, [skip["code"] for skip in report["skips"]]) == (12, ["FF1305"])


@pytest.mark.any_backend
@pytest.mark.parametrize("source", ["PyDataset", "DataLoader"])
def test_skip_ends_at_its_limit(tmp_path, source):
    data = SKIPPED[source](saved(tmp_path, r9=b"", r35=b""), labelled()[1])
    report = report_after(lambda: classifier().fit(data, verbose=0), on_fault="skip", max_skips=1)
    assert {report["stopped_by"]["sample"], *(skip["sample"] for skip in report["skips"])} == {9, 35}


@pytest.mark.any_backend
def test_skip_drops_from_the_validation_and_not_from_a_prediction(tmp_path):
    data, model, refused = Files(saved(tmp_path, r35=b""), labelled()[1]), classifier(), []

    def predict(*_):
        with pytest.raises(EOFError):
            model.predict(data, verbose=0)
        refused.append(True)

    options = {"validation_data": data, "callbacks": [keras.callbacks.LambdaCallback(on_epoch_end=predict)]}
    steps, report = skipping(data, model, **options)
    assert (steps, len(report["skips"]), refused) == (12, 1, [True, True])
