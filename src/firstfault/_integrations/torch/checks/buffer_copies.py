"""Copies the buffers that the engine cannot read. Small ones on a device are kept on the host, in pinned memory."""

from __future__ import annotations

import torch
from torch import Tensor

from firstfault import _native
from firstfault._integrations.torch import compat
from firstfault._numeric.device import cuda, measure

_SMALL = _native.Buffers.SMALL
_MOST_JOINED = 128  # so the device needs at most 16 MB, and that only until the copy has been queued


class BufferCopies:
    """Holds the values that the small buffers had when it was made, and with `large` those of the others."""

    def __init__(self, buffers: dict[int, Tensor], large: bool) -> None:
        small = {at: buffer for at, buffer in buffers.items() if buffer.numel() <= _SMALL}
        positions, sent = (list(small), list(small.values())) if measure.are_on_device([*small.values()]) else ([], [])
        rest = (buffers if large else small).keys() - positions
        self._clones = {at: buffers[at].clone() for at in rest if not buffers[at].is_meta}
        self._downloads: list[tuple[cuda.Download, torch.device, dict[int, torch.Size]]] = []
        for alike in measure.alike(sent):
            for start in range(0, len(alike), _MOST_JOINED):
                group = alike[start : start + _MOST_JOINED]
                joined = compat.flatten_dense_tensors([sent[at] for at in group])
                shapes = {positions[at]: sent[at].shape for at in group}
                self._downloads.append((cuda.Download(joined), joined.device, shapes))

    def values(self) -> dict[int, Tensor]:
        """Return the copies by position, each on its buffer's device."""
        found = dict(self._clones)
        with measure.unobserved():
            for download, device, shapes in self._downloads:
                parts = download.wait().to(device, copy=True).split([shape.numel() for shape in shapes.values()])
                found |= {at: part.view(shape) for (at, shape), part in zip(shapes.items(), parts, strict=True)}
        return found
