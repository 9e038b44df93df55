"""Keeps the batches that a traced function takes from an iterator, which are otherwise gone when it returns."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from firstfault._integrations.tensorflow import tensors
from firstfault._integrations.tensorflow.compat import gen_data_flow_ops

ELEMENT = ":element"
_MOST_BATCHES, _MOST_BYTES = 1024, 512 << 20
_USUAL_LENGTH = 64  # of an axis that is not known until the function runs
_numbers = itertools.count()

_taps: weakref.WeakKeyDictionary[Any, dict[str, Tap]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Tap:
    """Names a store of batches. TensorFlow finds it by name, so the function captures nothing and can be exported."""

    name: str
    dtypes: tuple[int, ...]
    room: int  # for so many batches

    def clear(self) -> None:
        """Empty the store."""
        self._run("MapClear", [], 0)

    def batches(self) -> list[list[Any]]:
        """Return the batches since it was last cleared, as far as there was room."""
        parts = tensors.tensor_of(list(range(len(self.dtypes))), tf.int32)
        keys = range(int(tensors.number_in(self._run("MapSize", [], 1)[0])))
        return [self._run("MapPeek", [tensors.tensor_of(key, tf.int64), parts], len(self.dtypes)) for key in keys]

    def _run(self, kind: str, inputs: list[Any], count: int) -> list[Any]:
        return tensors.run_on_host(kind, inputs, ("dtypes", self.dtypes, "shared_name", self.name), count)


def attach(outputs: list[Any]) -> None:
    """Tap the outputs of an operation that reads an iterator, while its function is traced."""
    op = outputs[0].op
    types, shapes = op.get_attr("output_types"), map(tf.TensorShape, op.get_attr("output_shapes"))
    _attach(op.name, outputs, zip(types, shapes, strict=True))


def attach_to_loop(element: Any) -> None:
    """Tap the element of `for element in dataset`, while the loop's body is traced."""
    parts = tf.nest.flatten(element)
    if all(isinstance(part, tf.Tensor) for part in parts):
        _attach(ELEMENT, parts, ((part.dtype, part.shape) for part in parts))


def _attach(name: str, outputs: list[Any], forms: Iterable[tuple[Any, Any]]) -> None:
    op = outputs[0].op
    size = sum(
        (dtype.size or 8) * math.prod(length or _USUAL_LENGTH for length in (shape if shape.rank else ()))
        for dtype, shape in forms
    )
    room = min(_MOST_BATCHES, _MOST_BYTES // max(size, 1) + 1)
    tap = Tap(f"firstfault_{next(_numbers)}", tuple(output.dtype.as_datatype_enum for output in outputs), room)
    store = {"dtypes": [output.dtype for output in outputs], "shared_name": tap.name}
    apart = op.graph.colocate_with(None, ignore_existing=True)
    with apart, tf.name_scope("firstfault"), tf.device("CPU:0"), tf.control_dependencies([op]):
        # The store leaves a key as it is once it has a value, so this bounds it.
        key = tf.cast(tf.minimum(gen_data_flow_ops.map_size(**store), room - 1), tf.int64)
        gen_data_flow_ops.map_stage(key, list(range(len(outputs))), outputs, **store)
    _taps.setdefault(op.graph, {})[name] = tap


def of(graph: Any) -> dict[str, Tap]:
    """Return a graph's taps, by ELEMENT or the name of the operation that reads the iterator."""
    return _taps.get(graph, {})
