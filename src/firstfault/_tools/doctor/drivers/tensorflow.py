"""Runs the checks in TensorFlow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from firstfault._tools.doctor.cases import Case
from firstfault._tools.doctor.drivers import Base
from firstfault._tools.doctor.environment import Cuda, version_of
from firstfault._tools.doctor.references import ADAM_EPS, BETA1, BETA2, NORM_EPS, RATE, STEP, Array


def _gpus() -> dict[str, dict[str, Any]]:
    found = tf.config.list_physical_devices("GPU")
    return {f"gpu:{index}": tf.config.experimental.get_device_details(gpu) for index, gpu in enumerate(found)}


def _normalized(x: Any, scale: Any, shift: Any, axes: list[int]) -> Any:
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, axes, keepdims=True), shift, scale, NORM_EPS)


class Driver(Base):
    """Runs each operation eagerly, so that it reaches TensorFlow's own kernels."""

    version = tf.__version__

    def devices(self) -> dict[str, str | None]:
        return {"cpu": None} | {name: details.get("device_name") for name, details in _gpus().items()}

    def cuda(self) -> Cuda | None:
        build = tf.sysconfig.get_build_info()
        if not build.get("is_cuda_build"):
            return None
        return Cuda(
            version_of(build["cuda_version"]),
            cudnn_built=version_of(build["cudnn_version"]),
            architectures=list(build["cuda_compute_capabilities"]),
            capability=_gpus().get(self.device, {}).get("compute_capability") or (),
        )

    def use(self, device: str) -> None:
        super().use(device)
        tf.config.set_soft_device_placement(False)  # or the CPU would stand in for a kernel that a GPU lacks
        self._scope = tf.device("cpu:0" if device == "cpu" else device)
        self._scope.__enter__()

    def tensor(self, values: Array, precision: str) -> Any:
        """Copy values to the device, in this precision."""
        return tf.constant(values.astype(tf.as_dtype(precision).as_numpy_dtype))

    def array(self, tensor: Any) -> Array:
        """Copy a result back, as float64."""
        return np.asarray(tensor.numpy()).astype(np.float64)

    def differentiate(self, function: Callable[..., Any], case: Case) -> list[Array]:
        operands = [self.tensor(values, case.precision) for values in case.operands]
        with tf.GradientTape() as tape:
            tape.watch(operands)
            result = function(*operands)
        gradients = tape.gradient(result, operands, self.tensor(case.gradient, result.dtype.name))
        return [self.array(tensor) for tensor in (result, *gradients)]

    def adam(self, case: Case) -> list[Array]:
        weights, mean, square = (tf.Variable(self.tensor(values, case.precision)) for values in case.operands)
        settings = {"beta1_power": BETA1**STEP, "beta2_power": BETA2**STEP, "beta1": BETA1, "beta2": BETA2}
        settings |= {"lr": RATE, "epsilon": ADAM_EPS}
        tf.raw_ops.ResourceApplyAdam(
            var=weights.handle,
            m=mean.handle,
            v=square.handle,
            grad=self.tensor(case.gradient, case.precision),
            **{name: self.tensor(np.array(value), case.precision) for name, value in settings.items()},
        )
        return [self.array(variable) for variable in (weights, mean, square)]

    def convolution(self, x: Any, w: Any) -> Any:
        """Convolve NHWC images with HWIO filters, keeping their size."""
        return tf.nn.conv2d(x, w, 1, "SAME")

    def max_pool(self, x: Any) -> Any:
        """Take the maximum of each 2 by 2 window."""
        return tf.nn.max_pool2d(x, 2, 2, "VALID")

    def avg_pool(self, x: Any) -> Any:
        """Take the mean of each 2 by 2 window."""
        return tf.nn.avg_pool2d(x, 2, 2, "VALID")

    def matmul(self, a: Any, b: Any) -> Any:
        """Multiply two matrices."""
        return tf.matmul(a, b)

    def batch_norm(self, x: Any, scale: Any, shift: Any) -> Any:
        """Normalize each channel over the batch, with the fused kernel."""
        if x.dtype == tf.float64:  # which the fused kernel does not take
            return _normalized(x, scale, shift, [0, 1, 2])
        scale, shift = tf.cast(scale, tf.float32), tf.cast(shift, tf.float32)
        return tf.compat.v1.nn.fused_batch_norm(x, scale, shift, epsilon=NORM_EPS)[0]

    def layer_norm(self, x: Any, scale: Any, shift: Any) -> Any:
        """Normalize each row."""
        return _normalized(x, scale, shift, [1])

    def softmax(self, x: Any) -> Any:
        """Take the softmax of each row."""
        return tf.nn.softmax(x)

    def lstm(self, x: Any, w: Any, u: Any, bias: Any) -> Any:
        """Run an LSTM cell over time, one step after another."""
        h = c = tf.zeros((len(x), len(u)), x.dtype)
        outputs = []
        for now in tf.unstack(x, axis=1):
            i, f, g, o = tf.split(now @ w + h @ u + bias, 4, axis=1)
            c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
            h = tf.sigmoid(o) * tf.tanh(c)
            outputs.append(h)
        return tf.stack(outputs, axis=1)
