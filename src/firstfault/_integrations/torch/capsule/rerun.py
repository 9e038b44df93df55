"""The replay of a capsule from PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Module

from firstfault._diagnosis.capsule import replayer, store
from firstfault._diagnosis.capsule.program import Program
from firstfault._diagnosis.capsule.stored_step import Outcome
from firstfault._integrations.torch.capsule import steps
from firstfault._integrations.torch.capsule.arrays import Arrays, available
from firstfault._integrations.torch.capsule.rebuild import Rebuild
from firstfault._integrations.torch.capsule.unpacking import Unpacker


class _Named:
    def __init__(self, scene: steps.Scene, named: list[tuple[Any, str]]) -> None:
        self.places, self.after_edit, self.debug = scene.places, scene.after_edit, scene.debug
        self._scene, self._named = scene, named

    def play(self) -> Outcome:
        return self._scene.run(steps.StoredNames(self._named))


class Rerun(replayer.Rerun):
    def answer(self) -> replayer.Answer:
        if any(available(each["device"]).type == "cuda" for each in self._manifest["tensors"]):
            torch.cuda.init()
        return super().answer()

    def _unpacker(self, program: Program) -> Unpacker:
        arrays = Arrays(self._folder / store.TENSORS, self._manifest["tensors"])
        return Unpacker(self._objects["shared"], arrays, program.find)

    def _scene(self, main: Any) -> _Named:
        return _Named(steps.DECODERS[self._manifest["scene"]](main["scene"]), main["names"])

    def _rebuild(self, old: Program) -> Rebuild:
        rebuild = Rebuild(old, self._now.program, self._objects["constructors"], self._edits)
        rebuild.run()
        return rebuild

    def _live_classes(self) -> list[type]:
        return [type(each) for each in self._now.program.unpacker.made.values() if isinstance(each, Module)]

    def _circumstances(self) -> list[str]:
        devices = {each["device"].partition(":")[0] for each in self._manifest["tensors"]}
        moved = [f"The step ran on {each}, and here on the CPU." for each in devices if available(each).type != each]
        return [*super()._circumstances(), *moved, *self._release("torch", "PyTorch", torch.__version__)]
