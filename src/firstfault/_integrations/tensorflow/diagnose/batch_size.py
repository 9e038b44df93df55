"""Finds out whether a step raises only because its batch is smaller than usual."""

from __future__ import annotations

import traceback
from typing import Any

import numpy as np
import tensorflow as tf

from firstfault._base import debug, isolation
from firstfault._base.findings import Finding, Frame
from firstfault._base.source import Place
from firstfault._diagnosis.exceptions import explaining
from firstfault._diagnosis.search import raising
from firstfault._diagnosis.search.rows import Batch, Trial
from firstfault._integrations.tensorflow import compat, integration, tensors

Shape = tuple[int, ...]
Usual = list[tuple[Shape, Any]]  # the shapes and types of the tensors that steps have passed with


def sizes_behind(arrays: Batch, usual: Usual, raises: Trial) -> tuple[int, int] | None:
    """Return the batch's size and the usual one, if the step passes once its own rows fill it to that."""
    odd = {key: table for key, table in arrays.items() if table.ndim and (table.shape, table.dtype) not in usual}
    pairs = ((len(table), full[0]) for full, _ in usual for table in odd.values() if table.shape[1:] == full[1:])
    for size, full in dict.fromkeys(pair for pair in pairs if 0 < pair[0] < pair[1]):
        filled = {key: table[np.arange(full) % size] for key, table in odd.items() if len(table) == size}
        if raises(arrays | filled) is False:
            return size, full
    return None


def explain_tracing(error: BaseException, usual: Usual, step: int) -> Finding | None:
    """Return the finding if a `tf.function` cannot be traced for this batch, and can for a full one. No step is run."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if (call := next(filter(None, map(compat.call_of_function, frames)), None)) is None:
        return None
    function, arguments = call
    leaves = tf.nest.flatten(arguments)
    is_array = [type(leaf) is np.ndarray or tensors.is_tensor(leaf) for leaf in leaves]
    arrays = {at: np.asarray(leaf) for at, leaf in enumerate(leaves) if is_array[at] and len(leaf.shape)}

    def raises(others: Batch) -> bool | None:
        args, kwargs = tf.nest.pack_sequence_as(arguments, [others.get(at, leaf) for at, leaf in enumerate(leaves)])
        try:
            with integration.paused():
                tf.function(function.python_function, function.input_signature).get_concrete_function(*args, **kwargs)
        except Exception as again:
            return True if type(again).__name__ == type(error).__name__ else None
        return False

    def search() -> tuple[int, int] | None:
        return found if (found := sizes_behind(arrays, usual, raises)) and raises(arrays) else None

    sizes = None
    with debug.tolerate():  # the program's own function is traced
        sizes = isolation.guarded(search)
    if not sizes:
        return None
    quoted, text = compat.quoted_by_autograph(error)
    plain, outer = raising.plain_error(error, Exception(text)), Place.of_traceback(error.__traceback__)
    inner = [Frame(name, file, line) for file, line, name in reversed(quoted)]
    place = Place(
        [*inner, *(frame for frame in outer.stack if "__autograph_generated" not in frame.file)], outer.context
    )
    finding = explaining.raised(plain, place, None, step=step, phase="forward")
    return raising.worded(finding, raising.Cause(sizes=sizes), plain, "tensorflow")
