"""Picks the field that identifies a row of the user's table."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

_ID = re.compile(r"(?i:(^|[_ -])(id|uid|uuid|guid|key|idx))$|[a-z](Id|ID)$")
_NOT_OF_THE_ROW = re.compile(r"label|class|token|categor|target|type", re.IGNORECASE)


def id_column(names: Iterable[Any]) -> str | None:
    """Return the name that looks most like an id's: the shortest, such as id, or else the first, such as ticket_id."""
    found = [name for name in names if isinstance(name, str) and _ID.search(name) and not _NOT_OF_THE_ROW.search(name)]
    return next((name for name in found if _ID.fullmatch(name)), next(iter(found), None))


def id_in_frame(table: Any, position: int) -> str | None:
    """Return a pandas table's id for a row, from a column that is named like one and has no value twice."""
    columns = dict(table.items()) if table.ndim == 2 else {}
    name = id_column(name for name, column in columns.items() if id_column([name]) and _is_unique(column))
    return None if name is None else f"{name}={columns[name].iloc[[position]].tolist()[0]!r}"


def _is_unique(column: Any) -> bool:
    with contextlib.suppress(TypeError):  # it holds lists or arrays
        return bool(column.is_unique)
    return False


def id_in(fields: object) -> str | None:
    """Return the id among a row's fields, as in ticket_id='T-0042'."""
    if not isinstance(fields, Mapping):
        return None
    name = id_column(key for key, value in fields.items() if isinstance(value, str | int))
    return None if name is None else f"{name}={fields[name]!r}"
