"""Runs the checks in Keras 3's layers and optimizer."""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any, ClassVar

import keras

from firstfault._tools.doctor.cases import Case
from firstfault._tools.doctor.references import ADAM_EPS, BETA1, BETA2, NORM_EPS, RATE, STEP, Array

_BACKEND = keras.backend.backend()

if TYPE_CHECKING:
    from firstfault._tools.doctor.drivers import Base as BackendDriver
else:
    BackendDriver = importlib.import_module(f"{__package__}.{_BACKEND}").Driver


class Driver(BackendDriver):
    """Builds Keras's layers, which the driver of its backend places and differentiates."""

    version = keras.__version__
    ops: ClassVar = {  # those that need no layer
        "max_pool": lambda x: keras.ops.max_pool(x, 2, 2),
        "avg_pool": lambda x: keras.ops.average_pool(x, 2, 2),
        "matmul": keras.ops.matmul,
        "softmax": keras.ops.softmax,
    }

    def run(self, case: Case) -> list[Array]:
        if case.precision == "float64":
            raise NotImplementedError("Keras narrows float64 to float32 in some operations")
        # On PyTorch, Keras moves every tensor to a device of its own choice.
        with keras.device(self.device) if _BACKEND == "torch" else contextlib.nullcontext():
            if (layer := self._layer(case)) is None:
                return super().run(case)
            layer.build(case.operands[0].shape)
            state = [variable.value for variable in layer.non_trainable_variables]
            options = {"training": True} if case.op == "batch_norm" else {}

            def call(x: Any, *weights: Any) -> Any:
                return layer.stateless_call(weights, state, x, **options)[0]

            return self.differentiate(call, case)

    def _layer(self, case: Case) -> Any:
        layers, size = keras.layers, case.gradient.shape[-1]
        # Random weights would only be replaced, and JAX takes long to compile their generator.
        common = {"dtype": case.precision, "kernel_initializer": "zeros"}
        if case.op == "convolution":
            return layers.Conv2D(size, 3, padding="same", use_bias=False, **common)
        if case.op == "lstm":
            return layers.LSTM(size, return_sequences=True, recurrent_initializer="zeros", **common)
        if case.op == "batch_norm":
            return layers.BatchNormalization(epsilon=NORM_EPS, dtype=case.precision)
        if case.op == "layer_norm":
            return layers.LayerNormalization(epsilon=NORM_EPS, dtype=case.precision)
        return None

    def adam(self, case: Case) -> list[Array]:
        gradient, start, *moments = self.tensors(case)
        weights = keras.Variable(start, dtype=case.precision)
        optimizer = keras.optimizers.Adam(RATE, BETA1, BETA2, ADAM_EPS)
        optimizer.build([weights])
        optimizer.iterations.assign(STEP - 1)
        state = optimizer.variables[-2:]
        for variable, values in zip(state, moments, strict=True):
            variable.assign(values)
        optimizer.apply([gradient], [weights])
        return self.arrays(*(variable.value for variable in (weights, *state)))
