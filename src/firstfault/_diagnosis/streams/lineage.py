"""Notes which rows each table of Hugging Face's `datasets` was made from.

`map` writes a new table, often without the column of ids, and the old one is freed. So its ids and its order are copied
as the new one is made: a column may hold on to the whole table, or to its file. Nothing runs when a sample is read.
"""

from __future__ import annotations

import functools
import sys
import weakref
from types import ModuleType
from typing import Any, NamedTuple

from firstfault._base.debug import tolerate
from firstfault._diagnosis.streams.identity import id_column
from firstfault._runtime.patch import Function, patch

_KEEP_ROWS = "map remove_columns select_columns rename_column rename_columns add_column cast_column flatten"
_MOST_BYTES = 32 << 20  # of ids, and of an order
_known: dict[int, Lineage] = {}  # by the id of an Arrow table, for as long as that lives


class Lineage(NamedTuple):
    """Leads from a row of one table to a row of the table that the program began with."""

    column: str | None  # the name of that table's ids
    ids: Any
    rows: Any = 0  # an array of the original rows, or the row at which a slice began, or None if they are too many

    @classmethod
    def of_new(cls, table: Any) -> Lineage:
        """Return the lineage of a table that was made from no other. It refers to that table's memory."""
        column = id_column(field.name for field in table.schema if not field.type.num_fields)
        return cls(column, column and table.column(column))

    def trace(self, row: int) -> tuple[int | None, tuple[str, Any] | None]:
        """Return the original row, with the name and the value of its id."""
        if self.rows is None:
            return None, None
        row = row + self.rows if isinstance(self.rows, int) else int(self.rows[row])
        return row, None if self.column is None else (self.column, self.ids[row].as_py())

    def copied(self) -> Lineage:
        """Return it with a copy of the ids, or without them if they are too large."""
        if self.column is None or self.ids.nbytes > _MOST_BYTES:
            return Lineage(None, None)
        return self._replace(ids=self.ids.take(sys.modules["numpy"].arange(len(self.ids))))

    def sliced(self, start: int) -> Lineage:
        """Return the lineage of this table's rows from `start` on."""
        if self.rows is None:
            return self
        return self._replace(rows=self.rows + start if isinstance(self.rows, int) else self.rows[start:])

    def taken(self, indices: Any) -> Lineage:
        """Return the lineage of those rows of this table that an Arrow column lists."""
        if self.rows is None or indices.nbytes > _MOST_BYTES:
            return Lineage(None, None, None)
        order = indices.to_numpy().astype(int)
        return self._replace(rows=order + self.rows if isinstance(self.rows, int) else self.rows[order])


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
    if id(old) not in _known:
        _keep(old, Lineage.of_new(old).copied())
    lineage = of(old)
    if made._indices is None and start is not None:
        lineage = lineage.sliced(start)
    elif made._indices is None and dataset._indices is not None:
        lineage = lineage.taken(dataset._indices.column(0))
    _keep(new, lineage)


def _keep(table: Any, lineage: Lineage) -> None:
    if id(table) not in _known:
        weakref.finalize(table, _known.pop, id(table), None).atexit = False
    _known[id(table)] = lineage
