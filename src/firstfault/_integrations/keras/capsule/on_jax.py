"""A capsule's part for the JAX backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from firstfault._base.findings import Finding
from firstfault._integrations.jax.capsule import objects
from firstfault._integrations.jax.capsule.objects import Unpacker, configure, facts

__all__ = ["Packer", "Unpacker", "configure", "debug", "facts", "is_bookkeeping"]


def is_bookkeeping(attribute: str) -> bool:
    return False


class Packer(objects.Packer):
    def _standing_for(self, held: Any, values: np.ndarray) -> Any:
        """During `fit` a variable holds nothing."""
        return jnp.asarray(values)


def debug(step: Callable[[], object], evidence: Any, finding: Finding) -> None:
    from firstfault._integrations.jax.capsule import debugger

    debugger.at_operation(step, [evidence], finding)
