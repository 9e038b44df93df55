"""Notes which rows each table of Hugging Face's `datasets` was made from.

`map` writes a new table, often without the column of ids, and the old one is freed. So its ids and its order are kept
as the new one is made. Nothing is copied, and nothing runs when a sample is read.
"""

from __future__ import annotations

import functools
import weakref
from types import ModuleType
from typing import Any, NamedTuple

from firstfault._base.debug import tolerate
from firstfault._diagnosis.streams.identity import id_column
from firstfault._runtime.patch import Function, patch

_KEEP_ROWS = "map remove_columns select_columns rename_column rename_columns add_column cast_column flatten"
_known: dict[int, Lineage] = {}  # by the id of an Arrow table, for as long as that lives


class Lineage(NamedTuple):
    """Leads from a row of one table to a row of the table that the program began with."""

    column: str | None  # the name of that table's ids
    ids: Any
    steps: tuple[Any, ...] = ()  # latest first: a column of the earlier table's rows, or the row at which a slice began

    @classmethod
    def of_new(cls, table: Any) -> Lineage:
        """Return the lineage of a table that was made from no other."""
        column = id_column(table.column_names)
        return cls(column, column and table.column(column))

    def trace(self, row: int) -> tuple[int, tuple[str, Any] | None]:
        """Return the original row, with the name and the value of its id."""
        for step in self.steps:
            row = row + step if isinstance(step, int) else step[row].as_py()
        return row, None if self.column is None else (self.column, self.ids[row].as_py())


def of(table: Any) -> Lineage:
    """Return the lineage of an Arrow table."""
    return _known.get(id(table)) or Lineage.of_new(table)


def install(datasets: ModuleType) -> None:
    """Patch the methods of Dataset that make a new table with one row for each of the old."""
    for name in (*_KEEP_ROWS.split(), "_select_contiguous", "__init__"):
        patch(datasets.Dataset, name, functools.partial(_noting, name), optional=True)


def _noting(name: str, original: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            made = original(self, *args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        with tolerate():  # another version, or a subclass of the program's
            if name != "__init__":
                _note(self, made, int(args[0] if args else kwargs["start"]) if name == "_select_contiguous" else None)
            elif (known := _known.get(id((args[0] if args else kwargs["arrow_table"]).table))) is not None:
                _keep(self.data.table, known)  # it has the same rows under another schema
        return made

    return wrapper


def _note(dataset: Any, made: Any, start: int | None) -> None:
    old, new = dataset.data.table, made.data.table
    if new is old or (start is None and len(made) != len(dataset)):
        return
    step = start if start is not None and made._indices is None else 0
    if start is None and made._indices is None and dataset._indices is not None:
        step = dataset._indices.column(0)
    earlier = of(old)
    _keep(new, earlier._replace(steps=(step, *earlier.steps)))


def _keep(table: Any, lineage: Lineage) -> None:
    if id(table) not in _known:
        weakref.finalize(table, _known.pop, id(table), None).atexit = False
    _known[id(table)] = lineage
