"""Runs the checks in JAX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from firstfault._tools.doctor.cases import Case
from firstfault._tools.doctor.drivers import Base
from firstfault._tools.doctor.environment import Cuda, cuda_version, cudnn_version, version_of
from firstfault._tools.doctor.references import ADAM_EPS, BETA1, BETA2, NORM_EPS, RATE, STEP, Array

_WINDOW = (1, 2, 2, 1)
_config: Any = jax.config  # whose options are not annotated


def _devices() -> dict[str, Any]:
    return {f"{device.platform}:{device.id}": device for device in jax.local_devices() if device.platform != "cpu"}


def _normalized(x: Any, scale: Any, shift: Any, axes: tuple[int, ...]) -> Any:
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + NORM_EPS) * scale + shift


class Driver(Base):
    """Compiles each operation and its gradients with XLA."""

    version = jax.__version__

    def devices(self) -> dict[str, str | None]:
        return {"cpu": None} | {name: device.device_kind for name, device in _devices().items()}

    def cuda(self) -> Cuda | None:
        from firstfault._integrations.jax.compat import lib

        if (versions := getattr(lib, "cuda_versions", None)) is None:
            return None
        return Cuda(
            cuda_version(versions.cuda_runtime_build_version()),
            cudnn_built=cudnn_version(versions.cudnn_build_version()),
            capability=version_of(getattr(_devices().get(self.device), "compute_capability", "")),
        )

    def use(self, device: str) -> None:
        super().use(device)
        _config.update("jax_default_device", jax.devices("cpu")[0] if device == "cpu" else _devices()[device])

    def products(self) -> str:
        asked = _config.jax_default_matmul_precision
        return super().products() if asked in (None, "highest", "float32") else "bfloat16"

    def tensor(self, values: Array, precision: str) -> Any:
        """Copy values to the device, in this precision."""
        if precision == "float64" and self.device.startswith("tpu"):
            raise NotImplementedError("a TPU only emulates float64")
        _config.update("jax_enable_x64", precision == "float64")
        return jax.device_put(values.astype(getattr(jnp, precision)))

    def array(self, tensor: Any) -> Array:
        """Copy a result back, as float64."""
        return np.asarray(tensor).astype(np.float64)

    def _compiled(self, function: Callable[..., Any], case: Case) -> list[Array]:
        tensors = [self.tensor(values, case.precision) for values in (case.gradient, *case.operands)]
        return [self.array(tensor) for tensor in jax.jit(function)(*tensors)]

    def differentiate(self, function: Callable[..., Any], case: Case) -> list[Array]:
        def both_passes(gradient: Any, *operands: Any) -> Any:
            result, backward = jax.vjp(function, *operands)
            return result, *backward(gradient.astype(result.dtype))

        return self._compiled(both_passes, case)

    def adam(self, case: Case) -> list[Array]:
        def step(gradient: Any, weights: Any, mean: Any, square: Any) -> Any:
            mean = BETA1 * mean + (1 - BETA1) * gradient
            square = BETA2 * square + (1 - BETA2) * gradient**2
            change = RATE * mean / (1 - BETA1**STEP) / (jnp.sqrt(square / (1 - BETA2**STEP)) + ADAM_EPS)
            return weights - change, mean, square

        return self._compiled(step, case)

    def convolution(self, x: Any, w: Any) -> Any:
        """Convolve NHWC images with HWIO filters, keeping their size."""
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def max_pool(self, x: Any) -> Any:
        """Take the maximum of each 2 by 2 window."""
        return lax.reduce_window(x, -np.inf, lax.max, _WINDOW, _WINDOW, "VALID")

    def avg_pool(self, x: Any) -> Any:
        """Take the mean of each 2 by 2 window."""
        return lax.reduce_window(x, 0.0, lax.add, _WINDOW, _WINDOW, "VALID") / 4

    def matmul(self, a: Any, b: Any) -> Any:
        """Multiply two matrices."""
        return a @ b

    def batch_norm(self, x: Any, scale: Any, shift: Any) -> Any:
        """Normalize each channel over the batch."""
        return _normalized(x, scale, shift, (0, 1, 2))

    def layer_norm(self, x: Any, scale: Any, shift: Any) -> Any:
        """Normalize each row."""
        return _normalized(x, scale, shift, (-1,))

    def softmax(self, x: Any) -> Any:
        """Take the softmax of each row."""
        return jax.nn.softmax(x)

    def lstm(self, x: Any, w: Any, u: Any, bias: Any) -> Any:
        """Run an LSTM cell over time, as a scan."""

        def cell(state: Any, now: Any) -> Any:
            gates = now + state[0] @ u
            i, f, _, o = jnp.split(jax.nn.sigmoid(gates), 4, axis=1)
            c = f * state[1] + i * jnp.tanh(jnp.split(gates, 4, axis=1)[2])
            h = o * jnp.tanh(c)
            return (h, c), h

        zeros = jnp.zeros((len(x), len(u)), x.dtype)
        return lax.scan(cell, (zeros, zeros), x.swapaxes(0, 1) @ w + bias)[1].swapaxes(0, 1)
