"""Healthy programs, some of which look otherwise. Each must end with the same bits as when it is not watched."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras_models import bits, fitted, network, outcome, table, unharmed
from planting import survives_our_failures


def test_everything_at_once():
    def program():
        optimizer = keras.optimizers.AdamW(0.01, global_clipnorm=1.0, use_ema=True)
        model = network(layers.BatchNormalization, lambda: layers.Dropout(0.3), optimizer=optimizer, metrics=["mae"])
        callbacks = [keras.callbacks.ReduceLROnPlateau(patience=0), keras.callbacks.TerminateOnNaN()]
        fitted(model, table(), epochs=2, shuffle=True, validation_data=table(), callbacks=callbacks)
        model.set_weights(model.get_weights())
        model.predict(table()[0], verbose=0)
        return model

    assert "keras" in unharmed(program, steps=12)["coverage"]["frameworks"]


def test_several_steps_in_a_call():
    unharmed(lambda: fitted(network(lambda: layers.Dropout(0.3), steps_per_execution=4), table(), epochs=2), steps=12)


def test_accumulated_gradients_are_signed_and_make_one_update():
    def program():
        return fitted(network(optimizer=keras.optimizers.Adam(gradient_accumulation_steps=4)), table(), epochs=3)

    unharmed(program, steps=4)


def test_callback_that_changes_each_step():
    class Warmup(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            self.model.optimizer.learning_rate = 0.001 * (batch + 1)

    unharmed(lambda: fitted(network(), table(), callbacks=[Warmup()]))


def test_masks_and_missing_values():
    class Attend(layers.Layer):
        def build(self, shape):
            mask = np.float32([0, 0, 0, -np.inf])
            self.mask = self.add_weight(shape=(4,), initializer=lambda shape, dtype: mask, trainable=False)

        def call(self, x):
            return ops.softmax(ops.where(ops.isnan(x), 0.0, x) + self.mask)

    def never(y, predicted):
        return ops.sum(y * 0) / ops.sum(y * 0)

    def program():
        model = fitted(network(Attend, metrics=[never]), table(r5=np.nan))
        model.set_weights(model.get_weights())
        return model

    unharmed(program)


def test_loss_scaler_that_finds_its_scale():
    def program():
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), initial_scale=2.0**20)
        model = network(lambda: layers.Dense(4, dtype="mixed_float16"), optimizer=optimizer)
        return fitted(model, table(), epochs=3)

    assert 0 < unharmed(program, steps=None)["coverage"]["steps"] < 18


def test_model_that_was_trained_before_the_block():
    model, twin = fitted(network(), table()), fitted(network(), table(), epochs=3)
    _, report = outcome(lambda: fitted(model, table()))
    assert (report["verdict"], report["coverage"]["steps"]) == ("healthy", 6)
    assert bits(fitted(model, table())) == bits(twin)


@pytest.mark.any_backend
def test_error_of_the_programs_own():
    def program():
        try:
            network().fit(table()[0], table()[1][:5], verbose=0)
        except ValueError as error:
            return str(error)

    message, report = outcome(program)
    assert "cardinality" in message and report["fault"] is None


def test_an_exception_in_any_check(backend):
    """The code that all backends share is tried under PyTorch, which is the fastest."""
    model = network(layers.BatchNormalization, optimizer=keras.optimizers.SGD(0.01, clipnorm=1.0))
    start, data = model.get_weights(), table()

    def program():
        model.set_weights(start)
        fitted(model, data, batch_size=24).train_on_batch(data[0][:24], data[1][:24])
        return [weight.tobytes() for weight in model.get_weights()]

    conduits = """wrapper _checking current _backend_unwatched _check_pending check_pending _check __call__ train _take
        execute step guarded _handle tapped call put is_diagnosing untraced under"""
    within = [""] if backend == "torch" else ["keras/backends/", f"_integrations/{backend}/", "_runtime/traced"]
    survives_our_failures(program, conduits, at_least=30 if backend == "torch" else 15, within=within)
