"""Records a replayed tape: its batches, the forward operation of each gradient, and the norms of a clip."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf

from firstfault._diagnosis.search.recording import FINITE, Cell, Framework, Input, Key, Op, Recorder, bad_values
from firstfault._integrations.tensorflow import tensors
from firstfault._integrations.tensorflow.diagnose.sites import TapeSite
from firstfault._native import Source

_MOVES = """BroadcastTo Cast ConcatV2 EnsureShape ExpandDims Fill GatherNd GatherV2 Pack Pad PadV2 Reshape
    ResourceGather ReverseV2 Slice Split SplitV Squeeze StridedSlice TensorListFromTensor TensorListGetItem
    TensorListStack Tile TensorScatterUpdate TopKV2 Transpose Unpack MatrixBandPart"""
_KEEPS_MASKS = "Select SelectV2 Add AddV2 AddN BiasAdd Sub Neg Abs Maximum Minimum Max Min MaxPool ClipByValue"
_DIVIDES = ("RealDiv", "Div", "DivNoNan", "Reciprocal", "Inv", "Rsqrt")
_MOST_HELD, _MOST_SERIALS = 8, 32


def _sanitize(tensor: Any) -> Any:
    array = tensors.on_host(tensor)
    return tensors.tensor_of(np.where(np.isfinite(array), array, np.asarray(FINITE, array.dtype)), tensor.dtype)


class TapeRecorder(Recorder):
    """Records one replay of a tape."""

    framework = Framework(
        "tensorflow",
        is_array=tensors.is_tensor,
        stats_of=tensors.stats_of,
        to_numpy=lambda tensor: tensors.on_host(tensor) if tensors.is_numeric(tensor) else np.zeros(0),
        sanitize=_sanitize,
        moves=set(_MOVES.split()),
        selects=("Select", "SelectV2", "GatherV2", "GatherNd", "Slice", "StridedSlice", "TensorScatterUpdate"),
        products=("Mul", "RealDiv"),
        keeps_masks=set(_KEEPS_MASKS.split()),
        has_scratch=("FusedBatchNorm", "CudnnRNN"),
    )

    def __init__(self, sanitized: Collection[Key], kept: Collection[object], deadline: float) -> None:
        super().__init__(sanitized, kept, deadline)
        self.batches: list[Input] = []
        self.in_model = self.has_backward = False  # since the last update
        self.lost_gradient: Cell | None = None  # the first bad one that no operation took
        self.latest: Cell | None = None  # the last bad value
        self.running: tuple[TapeSite, list[Cell]] | None = None  # the last operation that began, and its operands
        self._users: dict[int, list[Op]] = {}  # by serial, the operations that made or read a value

    def arrive(self, key: Key, tensor: Any, source: Source, site: TapeSite, name: str = "") -> Cell:
        """Record a tensor from outside, which the operation at `site` is about to read."""
        given = Input(key, source, tensor, name, site, self.updates, self.has_backward)
        cell = self.add_input(given, from_state=source is Source.parameter)
        if source is Source.batch:
            cell.batches = 1 << len(self.batches)
            self.batches.append(given)
        return cell

    def _index(self, op: Op, inputs: list[Cell], outputs: list[Cell]) -> None:
        self.in_model = op.in_model = self.in_model or op.in_model
        self.has_backward |= op.site.backward
        for cell in outputs:
            self.latest = cell if self.is_suspect(cell) else self.latest
            cell.held = tuple(bad_values(inputs)[:_MOST_HELD]) if cell.array.dtype == tf.variant else ()
        op.serials = frozenset(cell.serial for cell in (*inputs, *outputs) if not cell.literal)
        if op.site.backward:  # so that its later parts lead to the same forward operation
            op.serials |= _serials_of_earlier_parts(op, inputs)
        else:
            for serial in op.serials:
                self._users.setdefault(serial, []).append(op)

    def _forward_of(self, op: Op, inputs: list[Cell]) -> Op | None:
        """Choose the operation of the right kind that shares the most values with this part of its gradient."""
        own = {cell.serial for cell in inputs}
        near = own | _serials_of_earlier_parts(op, inputs)
        runs = {
            run for serial in near for run in self._users.get(serial, ()) if run.site.kind in op.site.differentiates
        }
        return max(runs, key=lambda run: (len(run.serials & own), len(run.serials & near), run.id), default=None)

    def _follow_gradient(self, op: Op, inputs: list[Cell], outputs: list[Cell]) -> None:
        leaving = (cell for cell in inputs if cell.maker and cell.maker.site.backward and self.is_suspect(cell))
        self.bad_gradient, kind, last = next(leaving, self.bad_gradient), op.site.kind, inputs[-1]
        divisor = next((cell.divisor for cell in inputs if cell.divisor is not None), None)
        for cell in outputs:
            cell.divisor = divisor or (last if kind in _DIVIDES and self._is_infinite_norm(last) else None)
        squares = kind in ("Square", "L2Loss") or (kind == "Pow" and last.literal)
        squares |= kind == "Mul" and inputs[0].norm == last.norm
        if outputs:
            merges = outputs[0].array.shape.num_elements() == 1 or kind in ("Pack", "ConcatV2", "Cast")
            self._follow_squares(inputs, outputs[0], squares=squares, merges=merges)


def _serials_of_earlier_parts(op: Op, inputs: list[Cell]) -> set[int]:
    """Return the values around the operations of the same gradient function that made these inputs."""
    makers = [cell.maker for cell in inputs if cell.maker is not None and cell.maker.site.backward]
    parts = [maker for maker in makers if maker.site.differentiates == op.site.differentiates]
    return {serial for part in parts if len(part.serials) < _MOST_SERIALS for serial in part.serials}
