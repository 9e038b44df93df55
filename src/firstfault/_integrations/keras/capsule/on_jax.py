"""Adapts Keras's capsule to the JAX backend."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from firstfault._integrations.jax.capsule import objects
from firstfault._integrations.jax.capsule.debugger import at_operation as debug
from firstfault._integrations.jax.capsule.objects import Unpacker, configure, facts

__all__ = ["Packer", "Unpacker", "configure", "debug", "facts"]


class Packer(objects.Packer):
    """Packs a model whose variables hold nothing, as during `fit`."""

    def standing_for(self, held: Any, values: np.ndarray) -> Any:
        return jnp.asarray(values)
