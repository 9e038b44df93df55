"""Replays a capsule from PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from firstfault._diagnosis.capsule import store
from firstfault._diagnosis.capsule.replayer import Replayer
from firstfault._integrations.torch.capsule import objects, steps
from firstfault._integrations.torch.capsule.arrays import available
from firstfault._integrations.torch.capsule.rebuild import Rebuild


def open_capsule(folder: Path, manifest: store.Manifest) -> Replayer:
    """Load a capsule, on the devices that it had or the nearest that this machine has."""
    if any(available(view["device"]).type == "cuda" for view in manifest["tensors"]):
        torch.cuda.init()
    return _TorchReplayer(folder, manifest)


class _TorchReplayer(Replayer):
    """Replays the calls of a step, a clip or an update."""

    title, unpacker, layers = "PyTorch", objects.Unpacker, (torch.nn.Module,)
    rebuilder, reloads_local_functions = Rebuild, False

    def decode(self, main: Any) -> steps.TorchStep:
        step = steps.decode(self._manifest["scene"], main["scene"])
        step.names = steps.StoredNames(main["names"])
        return step

    def _notes(self) -> list[str]:
        devices = {view["device"].partition(":")[0] for view in self._manifest["tensors"]}
        moved = [f"The step ran on {kind}, and here on the CPU." for kind in devices if available(kind).type != kind]
        return [*super()._notes(), *moved]
