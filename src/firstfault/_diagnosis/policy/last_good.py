"""Saves the last good weights of a framework that has no format of its own for them."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from firstfault._runtime.session import Session


def save_arrays(session: Session, named: Iterable[tuple[str, Any]]) -> None:
    """Write the arrays in this order, for `numpy.load`. A failure is only a warning."""
    import numpy as np

    path = session.folder / f"last-good-{os.getpid()}.npz"
    try:
        arrays: dict[str, Any] = {}
        seen: collections.Counter[str] = collections.Counter()
        for name, value in named:
            seen[name] += 1
            array = np.asarray(value)
            is_foreign = array.dtype.kind == "V"  # such as bfloat16, which the format would not give back
            arrays[name if seen[name] == 1 else f"{name}#{seen[name]}"] = array.astype("f4") if is_foreign else array
        if not arrays:
            return
        np.savez(path, **arrays)
    except Exception as error:
        with contextlib.suppress(OSError):
            path.unlink()
        session.warn("FF0003", f"The last good weights could not be saved: {error}")
    else:
        shown = str(path).removeprefix(os.path.join(os.getcwd(), ""))
        session.saved("checkpoint", path, [f"saved = numpy.load({shown!r})  # each array has its variable's name"])
