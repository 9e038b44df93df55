"""Runs the checks in TensorFlow."""

from collections.abc import Callable
from typing import Any, ClassVar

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


def _batch_norm(x: Any, scale: Any, shift: Any) -> Any:
    if x.dtype == tf.float64:  # which the fused kernel does not take
        return _normalized(x, scale, shift, [0, 1, 2])
    scale, shift = tf.cast(scale, tf.float32), tf.cast(shift, tf.float32)
    return tf.compat.v1.nn.fused_batch_norm(x, scale, shift, epsilon=NORM_EPS)[0]


def _lstm(x: Any, w: Any, u: Any, bias: Any) -> Any:
    h = c = tf.zeros((len(x), len(u)), x.dtype)
    outputs = []
    for now in tf.unstack(x, axis=1):
        i, f, g, o = tf.split(now @ w + h @ u + bias, 4, axis=1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
        h = tf.sigmoid(o) * tf.tanh(c)
        outputs.append(h)
    return tf.stack(outputs, axis=1)


class Driver(Base):
    """Runs each operation eagerly, so that it reaches TensorFlow's own kernels."""

    version = tf.__version__
    ops: ClassVar = {
        "convolution": lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"),
        "max_pool": lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID"),
        "avg_pool": lambda x: tf.nn.avg_pool2d(x, 2, 2, "VALID"),
        "matmul": tf.matmul,
        "batch_norm": _batch_norm,
        "layer_norm": lambda x, scale, shift: _normalized(x, scale, shift, [1]),
        "softmax": tf.nn.softmax,
        "lstm": _lstm,
    }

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
        return tf.constant(values.astype(tf.as_dtype(precision).as_numpy_dtype))

    def differentiate(self, function: Callable[..., Any], case: Case) -> list[Array]:
        operands = self.tensors(case)[1:]
        with tf.GradientTape() as tape:
            tape.watch(operands)
            result = function(*operands)
        gradients = tape.gradient(result, operands, self.tensor(case.gradient, result.dtype.name))
        return self.arrays(result, *gradients)

    def adam(self, case: Case) -> list[Array]:
        weights, mean, square = map(tf.Variable, self.tensors(case)[1:])
        settings = {"beta1_power": BETA1**STEP, "beta2_power": BETA2**STEP, "beta1": BETA1, "beta2": BETA2}
        settings |= {"lr": RATE, "epsilon": ADAM_EPS}
        tf.raw_ops.ResourceApplyAdam(
            var=weights.handle,
            m=mean.handle,
            v=square.handle,
            grad=self.tensor(case.gradient, case.precision),
            **{name: self.tensor(np.array(value), case.precision) for name, value in settings.items()},
        )
        return self.arrays(weights, mean, square)
