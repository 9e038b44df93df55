"""The replay of a capsule from Keras, on the backend that the run had."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from firstfault._base.settings import Settings
from firstfault._diagnosis.capsule import replayer, store
from firstfault._diagnosis.capsule.arrays import Arrays
from firstfault._diagnosis.capsule.program import Program
from firstfault._integrations.keras.capsule import objects
from firstfault._integrations.keras.capsule.rebuild import Rebuild
from firstfault._integrations.keras.capsule.replay import Scene
from firstfault._runtime.session import Session


class Rerun(replayer.Rerun):
    reloads_local_functions = True

    def __init__(self, folder: Path, manifest: store.Manifest) -> None:
        objects.configure(manifest)
        super().__init__(folder, manifest)

    def answer(self) -> replayer.Answer:
        with _hooked(), np.errstate(all="ignore"):
            return super().answer()

    def _unpacker(self, program: Program) -> Any:
        arrays = Arrays(self._folder / store.TENSORS, self._manifest["tensors"])
        return objects.Unpacker(self._objects["shared"], arrays, program)

    def _scene(self, main: Any) -> Scene:
        return Scene(main)

    def _rebuild(self, old: Program) -> Rebuild:
        return Rebuild(old, self._now.program, self._edits)

    def _live_classes(self) -> list[type]:
        return [type(each) for each in self._now.program.unpacker.made.values() if isinstance(each, keras.Layer)]

    def _circumstances(self) -> list[str]:
        return [*super()._circumstances(), *self._release("keras", "Keras", keras.__version__)]


@contextlib.contextmanager
def _hooked() -> Iterator[None]:
    """TensorFlow's diagnosis tapes the step through its adapter's hooks, and those need a session."""
    with tempfile.TemporaryDirectory() as folder:
        session = Session(folder, Settings("warn", capsule_limit=0))
        if keras.backend.backend() == "tensorflow":
            session.integrations.attach("tensorflow")
        try:
            yield
        finally:
            session.integrations.stop()
