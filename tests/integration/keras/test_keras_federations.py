"""Hand-written federations, and other weights that are set or loaded."""

import os
import runpy
import tempfile

import keras
import numpy as np
import pytest
from keras import layers
from keras_models import bits, fitted, network, outcome, table, unharmed
from support import script
from verdicts import check, fault_of


def federate(model, *, empty_round=None, spoiled_client=None):
    global_weights = model.get_weights()
    for round_number in range(3):
        updates, counts = [], []
        for client in range(2):
            x, y = table(r9=np.nan) if (round_number, client) == spoiled_client else table()
            model.set_weights(global_weights)
            model.fit(x[:16], y[:16], batch_size=8, shuffle=False, verbose=0)
            updates.append(model.get_weights())
            counts.append(0 if round_number == empty_round else 16)
        shares = np.array(counts) / np.sum(counts)
        global_weights = [shares[0] * one + shares[1] * other for one, other in zip(*updates, strict=True)]
    model.set_weights(global_weights)
    return model


def test_healthy():
    unharmed(lambda: federate(network()), steps=12)


@pytest.mark.any_backend
def test_client_with_bad_data():
    fault = fault_of(lambda: federate(network(), spoiled_client=(1, 1)))
    check(fault, phase="input", step=7, round=1, client="1", sample=9, context={"round_number": 1, "client": 1})


@pytest.mark.any_backend
def test_shares_of_nothing():
    model = network()
    fault = fault_of(lambda: federate(model, empty_round=1))
    check(fault, kind="nan", phase="aggregate", op="div", step=8, round=1, client=None, line="shares = np.array")
    check(fault, tensor="net/head/kernel", context={"round_number": 1})
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@pytest.mark.any_backend
def test_bad_average_is_left_out():
    model, report = outcome(lambda: federate(network(), empty_round=2), on_fault="skip")
    assert [skip["round"] for skip in report["skips"]] == [2]
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@pytest.mark.any_backend
def test_server_momentum_over_a_variance():
    def program():
        model = network(lambda: layers.BatchNormalization(momentum=0.0, name="norm"))
        global_weights = model.get_weights()
        for round_number in range(3):  # noqa: B007
            updates = []
            for client in range(2):  # noqa: B007
                model.set_weights(global_weights)
                updates.append(fitted(model, table()).get_weights())
            average = [np.mean(copies, axis=0) for copies in zip(*updates, strict=True)]
            global_weights = [old + 1.9 * (new - old) for old, new in zip(global_weights, average, strict=True)]

    fault = fault_of(program)
    check(fault, code="FF0604", kind="silent", phase="aggregate", tensor="net/norm/moving_variance", line="1.9 *")
    check(fault, round=0, client=None)


@pytest.mark.any_backend
def test_divergence_that_each_client_starts_again():
    def program():
        model = network()
        global_weights = model.get_weights()
        for round_number in range(30):
            model.optimizer.learning_rate = 0.01 if round_number < 4 else 1.0
            updates = []
            for client in range(3):  # noqa: B007
                model.set_weights(global_weights)
                updates.append(fitted(model, [array[:32] for array in table()]).get_weights())
            global_weights = [np.mean(copies, axis=0) for copies in zip(*updates, strict=True)]

    fault = fault_of(program)
    check(fault, kind="divergence", round=4, client=None)
    assert 48 <= fault["step"] <= 49, fault["step"]
    assert "No change" not in fault["cause"], fault["cause"]


def test_damaged_checkpoints():
    damaged = network()
    damaged.set_weights([weight * np.nan for weight in damaged.get_weights()])
    with tempfile.TemporaryDirectory() as folder:
        weights, whole = os.path.join(folder, "a.weights.h5"), os.path.join(folder, "a.keras")
        damaged.save_weights(weights)
        damaged.save(whole)
        expected = {"code": "FF0603", "kind": "nan", "phase": "state", "tensor": "net/head/kernel", "step": 0}
        check(fault_of(lambda: network().load_weights(weights)), **expected, line="load_weights(")
        expected["tensor"] = keras.saving.load_model(whole).weights[0].path  # an older Keras loses the model's name
        check(fault_of(lambda: keras.saving.load_model(whole)), **expected, line="load_model(")


def test_sound_checkpoint():
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "a.keras")

        def program():
            (model := fitted(network(layers.BatchNormalization, optimizer="adam"), table())).save(path)
            return model, keras.saving.load_model(path)

        (model, loaded), report = outcome(program)
    assert report["verdict"] == "healthy" and bits(model) == bits(loaded)


SUMMED = """
import keras
import numpy as np
keras.utils.set_random_seed(0)
x = np.random.normal(size=(3, 32, 6)).astype("float32")
dense = keras.layers.Dense
model = keras.Sequential([keras.Input((6,)), dense(16, "relu"), dense(16, "relu"), dense(1)])
model.compile(keras.optimizers.SGD(0.02), "mse")
shared = model.get_weights()
for rnd in range(20):
    updates = []
    for client in range(3):
        model.set_weights(shared)
        model.fit(x[client], np.sin(x[client].sum(1)), batch_size=4, verbose=0)
        updates.append(model.get_weights())
    shared = [sum(layers) for layers in zip(*updates)]  # here
"""


@pytest.mark.any_backend
def test_a_sum_in_place_of_a_mean(tmp_path):
    fault = fault_of(lambda: runpy.run_path(str(tmp_path / script(SUMMED, tmp_path))))
    check(fault, code="FF1111", phase="aggregate", round=0, client=None, line="# here")
