"""What is blamed, and what is not: samples under transforms, exceptions, and short runs with a loss scaler."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras_models import Log, bits, fitted, network, outcome, table
from verdicts import check, fault_of


class Changed(keras.utils.PyDataset):
    def __init__(self, change, **poison):
        super().__init__()
        self.x, self.y = table(**poison)
        self.change, self.random = change, np.random.default_rng(5)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        rows = slice(8 * index, 8 * index + 8)
        return self.change(self, self.x[rows]).astype("float32"), self.y[rows]


def fault_in(data):
    return fault_of(lambda: network(Log).fit(data, shuffle=False, verbose=0, epochs=9), capsule_limit=0)


@pytest.mark.any_backend
def test_sample_that_drew_a_bad_partner():
    fault = fault_in(Changed(lambda data, x: (x + data.x[data.random.integers(48, size=8)]) / 2, r44=np.nan))
    check(fault, code="FF0501", sample=None)


@pytest.mark.any_backend
def test_sample_that_drew_an_unlucky_transform():
    check(fault_in(Changed(lambda data, x: x * (data.random.random((8, 1)) > 0.04))), op="log", sample=None)


def test_bad_sample_under_a_harmless_transform():
    check(fault_in(Changed(lambda data, x: x * (1 + data.random.random()), r21=-1.0)), op="log", sample=21)


@pytest.mark.any_backend
def test_sample_that_a_fixed_transform_spoils():
    check(fault_in(Changed(lambda _, x: x - 0.9, r21=0.5)), op="log", sample=21)


@pytest.mark.any_backend
def test_the_lowest_of_several_samples_is_named_whatever_their_order_in_the_batch():
    def program():
        x, y = table(r9=-1.0, r12=-2.0)
        network(Log).train_on_batch(x[23:7:-1].copy(), y[23:7:-1].copy())

    fault = fault_of(program)
    check(fault, op="log", sample=9)
    assert fault["sample_test"].startswith("9, 12 of x, which is rows 14, 11 of the batch"), fault["sample_test"]


@pytest.mark.backend("torch")  # only it refuses an index that is out of range
def test_exception_that_does_not_name_its_nan():
    def looked_up(index_of):
        def lookup(x):
            return x + x.gather(1, index_of(x))

        return network(Log, lambda: layers.Lambda(lookup, output_shape=(4,)))

    fault = fault_of(lambda: fitted(looked_up(lambda x: ops.sigmoid(x).long()), table(r21=-1.0)))
    check(fault, op="log", step=2, sample=21)

    def mistaken():
        try:
            fitted(looked_up(lambda x: x.isnan().long() + 7), table(r3=-1.0))
        except RuntimeError as error:
            return str(error)

    message, report = outcome(mistaken)
    assert "out of bounds" in message and report["fault"] is None, report


def scaled(layer, data, scale):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), initial_scale=scale)
    return fitted(network(layer, optimizer=optimizer), [array[:16] for array in data], validation_data=table())


def test_short_fit_that_no_loss_scale_would_cure():
    class Root(layers.Dense):
        def call(self, x):
            return ops.sqrt(ops.abs(x * self.kernel[0]))

    x, y = table()
    x[:, 0] = 0
    check(fault_of(lambda: scaled(lambda: Root(4), (x, y), 2.0**15)), code="FF0605", op="sqrt", step=0)


def test_short_fit_that_ends_while_the_loss_scale_is_being_found():
    def program():
        return scaled(lambda: layers.Dense(4, dtype="mixed_float16"), table(), 2.0**30)

    model, report = outcome(program)
    assert (report["fault"], [warning["code"] for warning in report["warnings"]]) == (None, ["FF0605"]), report
    assert bits(model) == bits(program())


@pytest.mark.any_backend
def test_a_constant_column_that_pandas_standardises():
    pd = pytest.importorskip("pandas")

    def program():
        frame = pd.DataFrame(table()[0], columns=list("abcd")).assign(c=2.0)
        frame = (frame - frame.mean()) / frame.std()
        network().fit(frame, table()[1], batch_size=8, verbose=0)

    fault = fault_of(program)
    check(fault, code="FF0506", line="/ frame.std()", sample=None)
    assert fault["cause"].startswith("Column 'c' of frame is NaN in every row")
