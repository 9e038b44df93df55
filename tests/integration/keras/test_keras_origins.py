"""Where a fault began, however the step is run."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras_models import BACKEND, IS_OLDER_ON_TORCH, Log, Root, fitted, network, outcome, table
from verdicts import check, fault_of

NEGATIVE_LOG = {"kind": "nan", "phase": "forward", "op": "log", "module": "net/scaled", "line": "ops.log("}


def test_forward_fault():
    def program():
        for fold in ("a", "b"):
            fitted(network(Log), table(r27=-1.0) if fold == "b" else table())

    fault = fault_of(program, on_fault="stop")
    check(fault, **NEGATIVE_LOG, step=9, sample=27, context={"fold": "b"}, confidence="reproduced", weights_intact=True)
    assert not any("site-packages/keras" in frame["file"] for frame in fault["stack"])


def test_eagerly():
    check(fault_of(lambda: fitted(network(Log, run_eagerly=True), table(r11=-1.0))), **NEGATIVE_LOG, step=1, sample=11)


def test_compiled_the_other_way(request):
    """PyTorch's compiler is slow to start, so it is given its plainest backend."""
    if BACKEND == "torch":
        import torch

        torch.compiler.set_stance(force_backend="eager")
        request.addfinalizer(torch.compiler.set_stance)
    fault = fault_of(lambda: fitted(network(Log, jit_compile=BACKEND != "jax"), table(r11=-1.0)))
    check(fault, **NEGATIVE_LOG, step=1, sample=11)


def test_several_steps_in_a_call():
    for row, step in ((19, 2), (44, 5)):  # in a whole call, and in the remainder
        fault = fault_of(lambda row=row: fitted(network(Log, steps_per_execution=4), table(**{f"r{row}": -1.0})))
        check(fault, **NEGATIVE_LOG, step=step, sample=row)


def test_batch_by_batch():
    x, y = table(r20=-1.0)

    def program():
        model = network(Log)
        for start in range(0, len(x), 8):
            model.train_on_batch(x[start : start + 8], y[start : start + 8])

    check(fault_of(program), **NEGATIVE_LOG, step=2, sample=20, context={"start": 16})


def test_bad_sample_through_shuffling():
    x, y = table()
    x[33, 2] = np.nan
    fault = fault_of(lambda: fitted(network(lambda: layers.Dropout(0.1)), (x, y), shuffle=True, validation_split=0.1))
    check(fault, code="FF0501", kind="nan", phase="input", sample=33, module=None, line="model.fit(")


@pytest.mark.any_backend
def test_bad_label_in_a_dataset():
    class Rows(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.x, self.y = table()
            self.y[21] = np.nan

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return self.x[8 * index : 8 * index + 8], self.y[8 * index : 8 * index + 8]

    fault = fault_of(lambda: network().fit(Rows(), shuffle=False, verbose=0))
    check(fault, code="FF0501", phase="input", step=2, sample=21)


def test_bad_input_to_a_cross_entropy():
    """PyTorch's raises an exception of its own."""

    def program():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid")])
        model.compile("sgd", "binary_crossentropy")
        x, y = table(r27=np.nan)
        fitted(model, (x, (y > 3).astype("float32")))

    check(fault_of(program), code="FF0501", phase="input", step=3, sample=27)


@pytest.mark.any_backend
def test_data_that_numpy_spoiled():
    def program():
        x, y = table(r27=0.0)
        shares = x / x.sum(1, keepdims=True)
        fitted(network(), (shares, y))

    check(fault_of(program), kind="nan", phase="input", op="div", step=3, sample=27, line="shares = x /")


def test_distance_between_twins():
    class Distance(layers.Layer):
        def call(self, one, other):
            return ops.sqrt(ops.sum(ops.square(one - other), axis=1, keepdims=True))

    def program(distance):
        x, _ = table()
        others = x[::-1].copy()
        others[35] = x[35]
        tower, pair = layers.Dense(3), [keras.Input((4,)), keras.Input((4,))]
        model = keras.Model(pair, Distance(name="apart")(*map(tower, pair)))
        model.compile("rmsprop", "mse")
        fitted(model, ([x, others], np.full((48, 1), distance, "float32")))

    expected = {"code": "FF0301", "phase": "backward", "op": "sqrt", "module": "apart", "line": "ops.sqrt("}
    check(fault_of(lambda: program(1.0)), **expected, kind="inf", step=4, sample=35)
    if BACKEND == "tensorflow":  # where the gradient that comes back is 0, its sqrt gives 0 and not 0 / 0
        assert outcome(lambda: program(0.0))[1]["verdict"] == "healthy"
    else:
        check(fault_of(lambda: program(0.0)), **expected, kind="nan", step=4, sample=35)


def test_slope_in_the_first_step():
    fault = fault_of(lambda: fitted(network(Root, optimizer=keras.optimizers.Adam()), table(r3=0.0)))
    check(fault, code="FF0301", phase="backward", op="sqrt", module="net/scaled", step=0, sample=3)
    assert "ops.maximum(" in fault["fix"]


def test_model_that_the_first_step_builds():
    def program():
        model = keras.Sequential([Log(), layers.Dense(1)], name="net")
        model.compile("adagrad", "mse")
        fitted(model, table(r3=-1.0))

    check(fault_of(program), **NEGATIVE_LOG, step=0, sample=3)


def test_loss_of_the_programs_own():
    def relative_error(y, predicted):
        return ops.abs(predicted - y) / y

    x, y = table()
    y[30] = 0
    fault = fault_of(lambda: fitted(network(loss=relative_error), (x, y)))
    check(fault, kind="inf", phase="forward", op="div", module=None, step=3, sample=30, line="predicted - y) / y")


def test_infinite_loss_with_finite_gradients():
    def penalised(y, predicted):
        return ops.square(predicted - y) - ops.log(y)

    x, y = table()
    y[30] = 0
    fault = fault_of(lambda: fitted(network(loss=penalised), (x, y)), on_fault="stop")
    check(fault, kind="inf", phase="forward", op="log", step=3, sample=30)


def test_accumulated_gradients():
    optimizer = keras.optimizers.Adam(gradient_accumulation_steps=2)
    check(fault_of(lambda: fitted(network(Log, optimizer=optimizer), table(r44=-1.0))), **NEGATIVE_LOG, step=2)


def test_overflowing_global_clip():
    x, y = table(r27=1e12)
    fault = fault_of(lambda: fitted(network(optimizer=keras.optimizers.SGD(global_clipnorm=1.0)), (x, y)))
    check(fault, code="FF0601", kind="inf", phase="clip", op="clip_by_global_norm", step=3, sample=27)
    assert "net/head/kernel" in fault["cause"] and "firstfault.keras.clip_safely" in fault["fix"]


def test_overflowing_clip_of_one_tensor():
    fault = fault_of(lambda: fitted(network(optimizer=keras.optimizers.SGD(clipnorm=1.0)), table(r27=1e12)))
    check(fault, code="FF0601", kind="silent", phase="clip", step=3, sample=27)


def test_frozen_second_moment():
    fault = fault_of(lambda: fitted(network(optimizer=keras.optimizers.Adam(name="adam")), table(r27=1e12)))
    check(fault, code="FF0602", kind="silent", phase="optimizer", step=3, sample=27)
    assert fault["tensor"] == "adam/net_head_kernel_velocity"


def test_statistics_that_overflow():
    fault = fault_of(lambda: fitted(network(lambda: layers.BatchNormalization(name="norm")), table(r29=1e25)))
    check(fault, op="moments", step=3, sample=29)
    if IS_OLDER_ON_TORCH:  # its variance is a difference of squares, so the loss is NaN too
        check(fault, code="FF0204", kind="inf")
    else:
        check(fault, code="FF0603", kind="silent", tensor="net/norm/moving_variance")


def test_epsilon_of_zero():
    x, y = table()
    x[:, 0] = 0
    fault = fault_of(lambda: fitted(network(optimizer=keras.optimizers.Adam(epsilon=0.0)), (x, y)))
    check(fault, code="FF0401", kind="nan", phase="optimizer", step=0, tensor="net/head/kernel", sample=None)


def test_weights_that_start_bad():
    def hidden():
        return layers.Dense(4, bias_initializer=keras.initializers.Constant(np.nan), name="hidden")

    fault = fault_of(lambda: fitted(network(hidden), table()))
    check(fault, code="FF0503", phase="state", step=0, tensor="net/hidden/bias", sample=None)


def test_divergence():
    def hasten(epoch, rate):
        return 0.01 if epoch < 5 else 1.0

    callbacks = [keras.callbacks.LearningRateScheduler(hasten)]
    fault = fault_of(lambda: fitted(network(), table(), epochs=20, callbacks=callbacks))
    check(fault, kind="divergence", phase="optimizer", line="model.fit(", sample=None)
    assert 30 <= fault["step"] <= 32 and "learning rate" in fault["cause"], fault
