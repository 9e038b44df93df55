"""For a backend whose variables keep their tensors: each tensor is stored with the values it had before the step."""

from __future__ import annotations

import types
from collections.abc import Collection
from typing import Any

import numpy as np

from firstfault._diagnosis.capsule import closures


class Packer(closures.Packer):
    def __init__(self, ran: Collection[types.CodeType]) -> None:
        super().__init__(ran)
        self._values: dict[int, np.ndarray] = {}

    def _standing_for(self, held: Any, values: np.ndarray) -> Any:
        self._values[id(held)] = values
        return held
