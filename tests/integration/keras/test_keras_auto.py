"""The default policy: `fit` is stopped only where going on is useless."""

import math
import tempfile

import keras
import pytest
from keras import layers
from keras_models import Log, bits, fitted, network, table
from verdicts import check, fault_of, findings_of

import firstfault


def noisy():
    return network(Log, lambda: layers.Dropout(0.2), optimizer=keras.optimizers.Adam(0.01))


def test_one_trial_of_a_grid_may_fail():
    def program():
        return [fitted(noisy(), data, epochs=2) for data in (table(), table(r27=-1.0))]

    (finding,) = findings_of(lambda models: [bits(model) for model in models], program)
    check(finding, op="log", step=15)


def test_a_rollback_goes_on_with_the_last_good_weights_saved():
    def program():
        model = network(Log)
        saved = model.get_weights()
        for data in (table(r27=-1.0), table()):
            if math.isnan(fitted(model, data).history.history["loss"][-1]):
                model.set_weights(saved)
        return model

    with tempfile.TemporaryDirectory() as out:
        with firstfault.watch(out=out) as watched:
            result = bits(program())
        (saved,) = [file for file in watched.report["saved"] if file["kind"] == "checkpoint"]
        exec(saved["lines"][0], {"model": (model := network(Log))})
    assert (watched.report["verdict"], result) == ("suspect", bits(program()))
    assert bits(model)[:3] == bits(fitted(network(Log), [array[:24] for array in table()]))[:3]


@pytest.mark.any_backend
def test_damage_that_is_left_or_averaged_is_a_fault():
    def left():
        print(math.isnan(fitted(network(Log), table(r27=-1.0)).history.history["loss"][-1]))

    def averaged():
        server = network(Log)
        for _ in range(2):
            updates = [fitted(network(Log), data).get_weights() for data in (table(r27=-1.0), table())]
            server.set_weights([(one + other) / 2 for one, other in zip(*updates, strict=True)])

    faults = [fault_of(left), fault_of(averaged)]
    for fault, ending in zip(faults, ("no sound model", "reached another model"), strict=True):
        check(fault, op="log", step=3, weights_intact=False)
        assert ending in fault["notes"][-1], fault["notes"]


def test_a_bad_loss_that_harms_nothing_is_a_finding():
    def loss(y, out):
        return keras.ops.mean(keras.ops.square(out - y), axis=-1) + keras.ops.log(y[:, 0] + 1)

    (finding,) = findings_of(bits, lambda: fitted(network(loss=loss), (table()[0], table()[1] - 9)))
    check(finding, op="log", step=0)
