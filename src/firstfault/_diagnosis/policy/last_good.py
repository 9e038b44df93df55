"""Saves the last good weights in the run folder."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from firstfault._base import namespaces
from firstfault._base.catalogue import Message

if TYPE_CHECKING:
    from firstfault._runtime.session import Session


def save(session: Session, suffix: str, write: Callable[[Path, str], list[str]]) -> None:
    """Have `write` save the weights, and list the file in the report. A failure is only a warning.

    `write` gets the path, and the same as the user should type it. It returns the lines of Python that load the
    file, or none if there was nothing to save.
    """
    path = session.folder / f"last-good-{namespaces.own_tag()}{suffix}"
    try:
        lines = write(path, str(path).removeprefix(os.path.join(os.getcwd(), "")))
    except Exception as error:
        with contextlib.suppress(OSError):
            path.unlink()
        warning = Message("runtime.weights_not_saved", error=str(error))
        session.warn(warning.code, warning.cause)
    else:
        if lines:
            session.saved("checkpoint", path, lines)


def save_arrays(session: Session, named: Iterable[tuple[str, Any]]) -> None:
    """Save the arrays in this order, for `numpy.load`. This is for a framework that has no format of its own."""
    import numpy as np

    def write(path: Path, shown: str) -> list[str]:
        arrays: dict[str, Any] = {}
        seen: collections.Counter[str] = collections.Counter()
        for name, value in named:
            seen[name] += 1
            array = np.asarray(value)
            is_foreign = array.dtype.kind == "V"  # such as bfloat16, which the format would not give back
            arrays[name if seen[name] == 1 else f"{name}#{seen[name]}"] = array.astype("f4") if is_foreign else array
        if arrays:
            np.savez(path, **arrays)
        return [f"saved = numpy.load({shown!r})  # each array has its variable's name"] if arrays else []

    save(session, ".npz", write)
