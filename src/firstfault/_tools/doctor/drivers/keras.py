"""Runs the checks in Keras 3's layers and optimizer."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import keras

from firstfault._tools.doctor.cases import Case
from firstfault._tools.doctor.drivers import Base
from firstfault._tools.doctor.environment import Cuda
from firstfault._tools.doctor.references import ADAM_EPS, BETA1, BETA2, NORM_EPS, RATE, STEP, Array


class Driver(Base):
    """Builds Keras's layers, which the driver of its backend places and differentiates."""

    version = keras.__version__

    def __init__(self) -> None:
        self._name = keras.backend.backend()
        self._backend = importlib.import_module(f"{__package__}.{self._name}").Driver()

    def devices(self) -> dict[str, str | None]:
        return dict(self._backend.devices())

    def cuda(self) -> Cuda | None:
        cuda: Cuda | None = self._backend.cuda()
        return cuda

    def use(self, device: str) -> None:
        super().use(device)
        self._backend.use(device)

    def products(self) -> str:
        return str(self._backend.products())

    def run(self, case: Case) -> list[Array]:
        if case.precision == "float64":
            raise NotImplementedError("Keras narrows float64 to float32 in some operations")
        # On PyTorch, Keras moves every tensor to a device of its own choice.
        with keras.device(self.device) if self._name == "torch" else contextlib.nullcontext():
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

    def differentiate(self, function: Callable[..., Any], case: Case) -> list[Array]:
        return list(self._backend.differentiate(function, case))

    def adam(self, case: Case) -> list[Array]:
        gradient, start, *moments = (
            self._backend.tensor(values, case.precision) for values in (case.gradient, *case.operands)
        )
        weights = keras.Variable(start, dtype=case.precision)
        optimizer = keras.optimizers.Adam(RATE, BETA1, BETA2, ADAM_EPS)
        optimizer.build([weights])
        optimizer.iterations.assign(STEP - 1)
        state = optimizer.variables[-2:]
        for variable, values in zip(state, moments, strict=True):
            variable.assign(values)
        optimizer.apply([gradient], [weights])
        return [self._backend.array(variable.value) for variable in (weights, *state)]

    def max_pool(self, x: Any) -> Any:
        """Take the maximum of each 2 by 2 window."""
        return keras.ops.max_pool(x, 2, 2)

    def avg_pool(self, x: Any) -> Any:
        """Take the mean of each 2 by 2 window."""
        return keras.ops.average_pool(x, 2, 2)

    def matmul(self, a: Any, b: Any) -> Any:
        """Multiply two matrices."""
        return keras.ops.matmul(a, b)

    def softmax(self, x: Any) -> Any:
        """Take the softmax of each row."""
        return keras.ops.softmax(x)
