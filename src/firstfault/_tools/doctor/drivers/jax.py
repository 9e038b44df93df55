"""Runs the checks in JAX."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from firstfault._tools.doctor import references
from firstfault._tools.doctor.cases import Case
from firstfault._tools.doctor.drivers import Base
from firstfault._tools.doctor.environment import Cuda, cuda_version, cudnn_version, version_of
from firstfault._tools.doctor.references import NORM_EPS, Array

_WINDOW, _LAYOUTS = (1, 2, 2, 1), ("NHWC", "HWIO", "NHWC")
_config: Any = jax.config  # whose options are not annotated


def _devices() -> dict[str, Any]:
    return {f"{device.platform}:{device.id}": device for device in jax.local_devices() if device.platform != "cpu"}


def _normalized(axes: tuple[int, ...], x: Any, scale: Any, shift: Any) -> Any:
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + NORM_EPS) * scale + shift


def _lstm(x: Any, w: Any, u: Any, bias: Any) -> Any:
    def cell(state: Any, now: Any) -> Any:
        gates = now + state[0] @ u
        i, f, _, o = jnp.split(jax.nn.sigmoid(gates), 4, axis=1)
        c = f * state[1] + i * jnp.tanh(jnp.split(gates, 4, axis=1)[2])
        h = o * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((len(x), len(u)), x.dtype)
    return lax.scan(cell, (zeros, zeros), x.swapaxes(0, 1) @ w + bias)[1].swapaxes(0, 1)


class Driver(Base):
    """Compiles each operation and its gradients with XLA."""

    version = jax.__version__
    ops: ClassVar = {
        "convolution": lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=_LAYOUTS),
        "max_pool": lambda x: lax.reduce_window(x, -np.inf, lax.max, _WINDOW, _WINDOW, "VALID"),
        "avg_pool": lambda x: lax.reduce_window(x, 0.0, lax.add, _WINDOW, _WINDOW, "VALID") / 4,
        "matmul": jnp.matmul,
        "batch_norm": lambda *operands: _normalized((0, 1, 2), *operands),
        "layer_norm": lambda *operands: _normalized((-1,), *operands),
        "softmax": jax.nn.softmax,
        "lstm": _lstm,
    }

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
        if precision == "float64" and self.device.startswith("tpu"):
            raise NotImplementedError("a TPU only emulates float64")
        _config.update("jax_enable_x64", precision == "float64")
        return jax.device_put(values.astype(getattr(jnp, precision)))

    def differentiate(self, function: Callable[..., Any], case: Case) -> list[Array]:
        def both_passes(gradient: Any, *operands: Any) -> Any:
            result, backward = jax.vjp(function, *operands)
            return result, *backward(gradient.astype(result.dtype))

        return self.arrays(*jax.jit(both_passes)(*self.tensors(case)))

    def adam(self, case: Case) -> list[Array]:
        return self.arrays(*jax.jit(references.adam)(*self.tensors(case)))
