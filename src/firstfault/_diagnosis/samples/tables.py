"""Finds the row of the user's own table from which a dataset makes a sample."""

from __future__ import annotations

import ast
import bisect
import inspect
import numbers
import re
import sys
import textwrap
from collections.abc import Mapping
from typing import Any

from firstfault._base.debug import tolerate
from firstfault._diagnosis.streams.identity import id_in_frame

_PLAIN_IDS = ("id", "uid", "uuid", "guid", "__key__")
# Indexing these runs none of the program's code, which has just failed.
_TABLES = (("builtins", "list"), ("builtins", "tuple"), ("builtins", "dict"), ("numpy", "ndarray"), ("torch", "Tensor"))
_TABLES_OF_PANDAS = (("pandas", "DataFrame"), ("pandas", "Series"))
_SAME_INDEX = ("{0} = {0}.tolist()", "{0} = {0}.item()", "{0} = int({0})")


def rows_of(dataset: object, key: Any) -> tuple[dict[str, Any], str | None]:
    """Return what the dataset's `__getitem__` looks up by its index, by expression, and the id that such a row has."""
    with tolerate():  # a ConcatDataset, and a Subset within it
        if type(dataset).__module__ == "torch.utils.data.dataset" and (inner := _beneath(dataset, key)) is not None:
            return rows_of(*inner)
    rows, identity = {}, None
    for name, accessor in _lookups(type(dataset)):
        with tolerate():
            table = vars(dataset)[name]
            if _is_one_of(table, _TABLES_OF_PANDAS) and (accessor or table.ndim == 1):
                accessor = {"iat": "iloc", "at": "loc", None: "loc"}.get(accessor, accessor)
                position = key if accessor == "iloc" else table.index.get_loc(key)
                # A row of a frame would have one type for all of its columns.
                rows[f"{name}.{accessor}[{key!r}]"] = table.iloc[[position] if table.ndim == 2 else position]
                identity = identity or _identity_in_frame(table, position, key)
            elif accessor is None and _is_one_of(table, _TABLES):
                rows[f"{name}[{key!r}]"] = table[key]
                identity = identity or identity_in(table[key])
    return rows, identity


def adds_to(row: object, sample: object) -> bool:
    """Return whether a row is worth showing beside the sample that was made of it. Plain numbers are not."""
    parts = sample.values() if isinstance(sample, Mapping) else sample if isinstance(sample, tuple | list) else ()
    is_plain = isinstance(row, numbers.Number) or (hasattr(row, "dtype") and not isinstance(row, str))
    return not is_plain and all(row is not part for part in (sample, *parts))


def identity_in(row: object) -> str | None:
    """Return the field of a mapping that is plainly its id, as in "id='T-42'"."""
    fields = row.items() if isinstance(row, Mapping) else ()
    ids = ((name, value) for name, value in fields if str(name).lower() in _PLAIN_IDS)
    return next((f"{name}={value!r}" for name, value in ids if isinstance(value, str | int)), None)


def _beneath(dataset: Any, key: int) -> tuple[object, Any] | None:
    """Return the dataset to which one of PyTorch's wrappers passes an index on, and the index there."""
    if hasattr(dataset, "cumulative_sizes"):
        part = bisect.bisect(dataset.cumulative_sizes, key)
        return dataset.datasets[part], key - [0, *dataset.cumulative_sizes][part]
    return (dataset.dataset, int(dataset.indices[key])) if hasattr(dataset, "indices") else None


def _identity_in_frame(table: Any, position: int, key: Any) -> str | None:
    """Return a column that is named like an id and has no value twice, or else the index if it is not the position."""
    label = table.index[[position]].tolist()[0]
    return id_in_frame(table, position) or (None if label == key else f"{table.index.name or 'index'}={label!r}")


def _lookups(kind: Any) -> list[tuple[str, str | None]]:
    """Return each attribute that `__getitem__` subscripts with its own index, with an accessor such as `iloc`."""
    found: list[tuple[str, str | None]] = []
    with tolerate():  # it may have no source
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(kind.__getitem__))).body[0]
        owner, index = (argument.arg for argument in function.args.args[:2])
        nodes = list(ast.walk(function))
        writes = sum(isinstance(n, ast.Name) and n.id == index and isinstance(n.ctx, ast.Store) for n in nodes)
        harmless = [line.format(index) for line in _SAME_INDEX]
        if writes > sum(isinstance(node, ast.Assign) and ast.unparse(node) in harmless for node in nodes):
            return []
        for node in nodes:
            if isinstance(node, ast.Subscript):
                first = node.slice.elts[0] if isinstance(node.slice, ast.Tuple) and node.slice.elts else node.slice
                table = re.fullmatch(rf"{owner}\.(\w+)(?:\.(iloc|loc|iat|at))?", ast.unparse(node.value))
                found += [(table[1], table[2])] if table and ast.unparse(first) == index else []
    return list(dict.fromkeys(found))


def _is_one_of(value: object, classes: tuple[tuple[str, str], ...]) -> bool:
    return any(type(value) is getattr(sys.modules.get(module), name, None) for module, name in classes)
