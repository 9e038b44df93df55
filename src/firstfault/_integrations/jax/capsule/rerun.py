"""The replay of a capsule from JAX."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jax

from firstfault._diagnosis.capsule import replayer, store
from firstfault._diagnosis.capsule.arrays import Arrays
from firstfault._diagnosis.capsule.program import Program
from firstfault._integrations.jax.capsule import objects
from firstfault._integrations.jax.capsule.replay import Scene


class Rerun(replayer.Rerun):
    reloads_local_functions = True

    def __init__(self, folder: Path, manifest: store.Manifest) -> None:
        self._stored = objects.chosen("keras" in manifest)
        self._stored.configure(manifest)
        super().__init__(folder, manifest)

    def _unpacker(self, program: Program) -> Any:
        arrays = Arrays(self._folder / store.TENSORS, self._manifest["tensors"])
        return self._stored.Unpacker(self._objects["shared"], arrays, program)

    def _scene(self, main: Any) -> Scene:
        return Scene(main)

    def _circumstances(self) -> list[str]:
        then, now = self._manifest["platform"], jax.default_backend()
        moved = [] if then == now else [f"The step ran on {then}, and here on {now}."]
        return [*super()._circumstances(), *moved, *self._release("jax", "JAX", jax.__version__)]
