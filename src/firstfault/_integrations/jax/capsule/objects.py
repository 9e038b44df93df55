"""Packs and unpacks JAX's arrays, keys, devices and jitted functions."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from firstfault._diagnosis.capsule import closures
from firstfault._integrations.jax import arrays, compat
from firstfault._integrations.jax.jitted import Jitted

# Those that change what a step computes.
_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
)


def facts() -> dict[str, Any]:
    """Return the manifest's fields for JAX."""
    settings = {name: getattr(jax.config, name) for name in _SETTINGS}
    plain = {name: getattr(value, "value", value) for name, value in settings.items()}
    return {"settings": plain, "platform": jax.default_backend(), "devices": jax.device_count()}


def configure(manifest: dict[str, Any]) -> None:
    """Apply the run's settings. This must come before any array is made."""
    for name, value in manifest["settings"].items():
        jax.config.update(name, value)
    if manifest["devices"] > 1:
        jax.config.update("jax_num_cpu_devices", manifest["devices"])


def static_options(function: Any) -> dict[str, Any]:
    """Return the options of `jit` that matter. Donation and the shardings of arguments change no value."""
    return {name: getattr(function._jit_info, name) for name in ("static_argnums", "static_argnames")}


class Packer(closures.Packer):
    """Adds JAX's objects to a capsule."""

    def reference(self, value: Any) -> tuple[Any, ...] | None:
        """Prune also an NNX module's plain attributes, which its tree's structure holds as (name, `Static`)."""
        if type(value) is tuple and len(value) == 2 and self.selection and _is_nnx(static := value[1], "Static"):
            return ("static", value[0], type(static), self.selection.attribute(value[0], static.value))
        if _is_nnx(value, "GraphDef") and (fields := compat.joined_nnx_graph(value)):
            return ("graph", type(value), fields)
        return super().reference(value)

    def _reference(self, value: Any, kind: type) -> tuple[Any, ...] | None:
        if issubclass(kind, jax.core.Tracer):
            return ("absent", "a value that was left over from tracing")
        if isinstance(value, jax.Array):
            return ("absent", "a donated array") if value.is_deleted() else self._share(value, self._array)
        if issubclass(kind, jax.Device):
            return ("device", value.id)
        found = super()._reference(value, kind)
        if found is None and (kind is Jitted or kind.__name__ == "PjitFunction") and hasattr(value, "_jit_info"):
            return ("jit", value._fun, static_options(value))
        return found

    def _array(self, array: Any) -> dict[str, Any]:
        is_key = arrays.is_opaque(array.dtype)
        sharding = array.sharding if isinstance(array.sharding, jax.NamedSharding) else None
        return {
            "sort": "array",
            "part": self._part(jax.random.key_data(array) if is_key else array),
            "key": str(jax.random.key_impl(array)) if is_key else None,
            "weak": not is_key and array.weak_type,
            "sharding": self.pack(sharding),
        }


def _is_nnx(value: Any, name: str) -> bool:
    return type(value).__name__ == name and type(value).__module__.startswith("flax.nnx")


class Unpacker(closures.Unpacker):
    """Makes JAX's objects again."""

    def _resolve(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case ("jit", function, options):
                return jax.jit(function, **options)
            case ("static", name, kind, value):
                return name, kind(value)
            case ("graph", kind, fields):
                return kind(**fields)
            case ("device", number):
                return (jax.devices() if number < jax.device_count() else jax.devices("cpu"))[number]
        return super()._resolve(reference)

    def _array(self, number: int, entry: dict[str, Any]) -> None:
        values = self._arrays.get(entry["part"])
        array = jnp.asarray(values.item() if entry["weak"] and not values.ndim else values)
        if entry["key"] is not None:
            array = jax.random.wrap_key_data(array, impl=entry["key"])
        sharding = self.unpack(entry["sharding"])
        self.made[number] = array if sharding is None else jax.device_put(array, sharding)
