"""Makes `fit` leave out the rows of its arrays that `run --quarantine` lists."""

from __future__ import annotations

import inspect
from typing import Any

import keras

from firstfault._diagnosis.quarantine import applied, listing, matching, rows
from firstfault._diagnosis.quarantine.identity import ROWS
from firstfault._runtime.patch import Function, patch

_ARRAYS = ("x", "y", "sample_weight")


def install(names: list[str], folder: str) -> None:
    """Patch `fit`. `folder` is the attempt's, where the launcher has put a copy of each file."""
    copies = [(name, applied.copy_in(folder, position)) for position, name in enumerate(names)]
    lists = [(name, copy, listing.read_whole(copy)) for name, copy in copies]
    if not (lists := [entry for entry in lists if entry[2].identity.source == ROWS]):
        return

    def filtering(fit: Function) -> Function:
        signature = inspect.signature(fit)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            left_out: set[int] = set()
            if (given := rows.Rows.of_fit(call.arguments.get("x"), call.arguments.get("y"))) is not None:
                for name, copy, listed in lists:
                    if found := matching.rows(listed, given):
                        applied.announce(copy, name, len(found))
                        left_out |= found
            for name in _ARRAYS if left_out else ():
                call.arguments[name] = keras.tree.map_structure(
                    lambda array: None if array is None else rows.without(array, left_out), call.arguments.get(name)
                )
            return fit(*call.args, **call.kwargs)

        return wrapper

    patch(keras.Model, "fit", filtering)
