"""What happens to the run, the model and its checkpoints at a fault."""

import os
import tempfile

import keras
import numpy as np
import pytest
from keras import layers
from keras_models import Log, bits, fitted, network, outcome, table
from verdicts import check, fault_of

import firstfault


def noisy(**options):
    parts = (Log, layers.BatchNormalization, lambda: layers.Dropout(0.2))
    return network(*parts, optimizer=keras.optimizers.Adam(0.01), **options)


def without(rows, data):
    return [np.delete(array, rows, axis=0) for array in data]


def test_stop_leaves_the_last_good_weights():
    expected = bits(fitted(noisy(), [array[:24] for array in table()]))
    model = noisy()
    with tempfile.TemporaryDirectory() as out:
        try:
            with firstfault.watch(out=out):
                fitted(model, table(r27=-1.0))
        except firstfault.Fault as fault:
            (saved,) = [file for file in fault.report["saved"] if file["kind"] == "checkpoint"]
            assert fault.report["coverage"]["steps"] == 3
        assert bits(model) == expected
        model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
        exec(saved["lines"][0], {"model": model})
    assert bits(model) == expected


def test_stop_comes_before_a_checkpoint():
    for frequency, expected in (("epoch", []), (2, ["2.weights.h5"])):
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "last.weights.h5" if frequency == "epoch" else "{batch}.weights.h5")
            saving = [keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=frequency)]
            check(fault_of(lambda: fitted(network(Log), table(r27=-1.0), callbacks=saving)), step=3)  # noqa: B023
            assert os.listdir(folder) == expected


@pytest.mark.any_backend
def test_terminate_on_nan_hides_nothing():
    callbacks = [keras.callbacks.TerminateOnNaN()]
    check(fault_of(lambda: fitted(network(Log), table(r27=-1.0), callbacks=callbacks)), op="log", step=3, sample=27)


def test_warn_changes_nothing():
    def program():
        return fitted(noisy(steps_per_execution=2), table(r27=-1.0), epochs=2)

    def numbers(model):
        return [keras.ops.convert_to_numpy(variable) for variable in (*model.variables, *model.optimizer.variables)]

    plain = numbers(program())
    model, report = outcome(program, on_fault="warn")
    check(report["fault"], op="log", step=3, sample=27, weights_intact=False)
    assert report["coverage"]["steps"] == 12
    np.testing.assert_equal(numbers(model), plain)


def test_skip_is_as_if_the_batch_had_never_come():
    data = table(r11=-1.0, r44=np.nan)
    expected = fitted(noisy(), without([*range(8, 16), *range(40, 48)], data))
    model, report = outcome(lambda: fitted(noisy(), data), on_fault="skip")
    assert [(skip["step"], skip["sample"]) for skip in report["skips"]] == [(1, 11), (4, 44)], report
    assert report["coverage"]["steps"] == 4
    assert bits(model) == bits(expected)
    assert model.history.history["loss"] == expected.history.history["loss"]


def test_skip_drops_one_step_of_a_call():
    data = table(r11=-1.0)
    expected = fitted(network(Log), without(range(8, 16), data))
    model, report = outcome(lambda: fitted(network(Log, steps_per_execution=3), data), on_fault="skip")
    assert (len(report["skips"]), report["coverage"]["steps"]) == (1, 5), report
    for found, wanted in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5)


@pytest.mark.any_backend
def test_skips_run_out():
    program = lambda: fitted(network(Log), table(r3=-1.0, r11=-1.0))  # noqa: E731
    check(fault_of(program, on_fault="skip", max_skips=1), step=0, sample=3)


@pytest.mark.any_backend
def test_a_layer_can_be_ignored():
    with tempfile.TemporaryDirectory() as out, firstfault.watch(out=out, ignore="net/scaled") as watch:
        fitted(network(Log), table(r27=-1.0))
    assert (watch.report["fault"], watch.report["ignored"]["count"]) == (None, 1)
    assert watch.report["coverage"]["steps"] == 6
    assert "an ignored fault reached the weights" in watch.report["coverage"]["unwatched"][0]


def test_loss_scaler_that_skips_for_ever():
    x, y = table()
    x[:, 0] = 0

    class Root(layers.Dense):
        def call(self, x):
            return keras.ops.sqrt(x * keras.ops.abs(self.kernel[0]))

    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    fault = fault_of(lambda: fitted(network(lambda: Root(4), optimizer=optimizer), (x, y), epochs=5))
    check(fault, code="FF0605", kind="silent", op="sqrt", phase="backward", step=0)
    assert "LossScaleOptimizer" in fault["cause"]


def test_loss_scaler_that_skips_a_bad_sample():
    def program():
        return fitted(network(optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())), table(r29=np.nan))

    model, report = outcome(program)
    (warning,) = report["warnings"]
    assert (report["verdict"], warning["code"], warning["step"]) == ("suspect", "FF0501", 3), warning
    assert " 29 of the data given to fit" in warning["message"] and bits(model) == bits(program())


@pytest.mark.any_backend
def test_bad_validation_data_is_a_warning():
    _, report = outcome(lambda: fitted(network(), table(), validation_data=table(r5=np.nan)))
    assert (report["verdict"], [warning["code"] for warning in report["warnings"]]) == ("suspect", ["FF0002"])
