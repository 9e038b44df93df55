"""Checks Parquet files through pyarrow, a few megabytes of one column at a time."""

from collections.abc import Callable, Iterator
from typing import Any

from firstfault._base.catalogue import Message
from firstfault._tools.files.columns import MISSING, NON_FINITE, Tally
from firstfault._tools.files.job import Job, require
from firstfault._tools.files.region import Region
from firstfault._tools.files.results import Unreadable

MAGIC = b"PAR1"
BATCH_VALUES = 1 << 18
MAX_FOOTER_BYTES = 100_000_000

RowOf = Callable[[int], int]


def check(job: Job) -> None:
    """Check each column that holds numbers."""
    arrow, parquet = require("pyarrow"), require("pyarrow.parquet")
    tail = job.file.part(max(job.file.size - 8, 0)).head(8)
    if not tail.endswith((MAGIC, b"PARE")) or len(tail) < 8:
        raise Unreadable("truncated or not Parquet: the footer that should end the file is not there")
    if (size := int.from_bytes(tail[:4], "little")) > MAX_FOOTER_BYTES:
        raise Unreadable(f"its footer claims {size:,} bytes, and the limit is {MAX_FOOTER_BYTES:,}")
    try:
        file = parquet.ParquetFile(job.file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    except (arrow.ArrowException, OSError) as error:
        raise Unreadable(f"damaged: {error}") from error
    job.result.rows = file.metadata.num_rows
    if _follows_another_file(job.file, file.metadata, job.file.size - 8 - size):
        raise Unreadable("damaged: it is several Parquet files, joined end to end")
    for field in filter(lambda field: _has_bytes(field.type), file.schema_arrow):
        job.note(f"column {field.name!r} holds raw bytes, which were not read")
    batch_rows = _batch_rows(file.metadata)
    for field in {field.name: field for field in file.schema_arrow if _has_numbers(field.type)}.values():
        found: dict[tuple[str, str], Tally] = {}
        try:
            _read_column(job, file, field.name, batch_rows.get(field.name.partition(".")[0], 1024), found)
        except (arrow.ArrowException, OSError) as error:
            job.error(f"column {field.name!r} is damaged: {error}")
        for (name, key), bad in found.items():
            title = f"column {name!r}"
            message = Message(key, column=title, count=bad.count, first=bad.text, place=f"in row {bad.row}")
            job.report(message, bad.count, column=name, row=bad.row)


def _follows_another_file(file: Region, metadata: Any, footer: int) -> bool:
    """Return whether a file ends between the values and the footer, which would then describe the wrong bytes."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(number) for group in groups for number in range(group.num_columns))
    ends = ((chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size for chunk in chunks)
    starts = range(max(max(ends, default=0) - len(MAGIC), 0), footer, BATCH_VALUES)
    return any(2 * MAGIC in file.part(start).head(min(BATCH_VALUES + 7, footer - start)) for start in starts)


def _has_bytes(kind: Any) -> bool:
    types = require("pyarrow").types
    kind = getattr(kind, "storage_type", kind)
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return True
    return any(_has_bytes(kind.field(child).type) for child in range(kind.num_fields))


def _batch_rows(metadata: Any) -> dict[str, int]:
    """Return how many rows of each column to read at once. A row may hold one number or a whole embedding."""
    rows: dict[str, int] = {}
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            name = chunk.path_in_schema.partition(".")[0]
            values = max(chunk.num_values, chunk.total_uncompressed_size // 8, 1)
            rows[name] = min(rows.get(name, BATCH_VALUES), max(BATCH_VALUES * group.num_rows // values, 1))
    return rows


def _has_numbers(kind: Any) -> bool:
    types = require("pyarrow").types
    kind = getattr(kind, "storage_type", kind)
    if types.is_dictionary(kind):
        return _has_numbers(kind.value_type)
    if types.is_floating(kind) or types.is_integer(kind) or types.is_decimal(kind):
        return True
    return any(_has_numbers(kind.field(child).type) for child in range(kind.num_fields))


def _read_column(job: Job, file: Any, name: str, batch_rows: int, found: dict[tuple[str, str], Tally]) -> None:
    start = 0
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(batch_rows, [group], [name], use_threads=False):
            for column in batch.columns:
                for path, key, bad in _inspect(job, name, column, lambda position: position):
                    found.setdefault((path, key), Tally(row=start + bad.row, text=bad.text)).count += bad.count
            start += batch.num_rows


def _inspect(job: Job, path: str, values: Any, row_of: RowOf) -> Iterator[tuple[str, str, Tally]]:
    arrow, compute = require("pyarrow"), require("pyarrow.compute")
    values = getattr(values, "storage", values)
    if arrow.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    kind = values.type
    if not _has_numbers(kind):
        return
    if arrow.types.is_struct(kind):
        for field, child in zip(kind, values.flatten(), strict=True):
            yield from _inspect(job, f"{path}.{field.name}", child, row_of)
        return
    if values.null_count:
        position = compute.index(values.is_null(), True).as_py()
        yield path, MISSING, Tally(count=values.null_count, row=row_of(position), text="null")
    if kind.num_fields:
        lists = values.cast(arrow.list_(kind.field(0))) if arrow.types.is_map(kind) else values

        def row_of_item(position: int) -> int:
            ends = compute.cumulative_sum(compute.list_value_length(lists).fill_null(0))
            return row_of(compute.index(compute.greater(ends, position), True).as_py())

        yield from _inspect(job, path + "[]", lists.flatten(), row_of_item)
        return
    job.result.values += len(values)
    if arrow.types.is_floating(kind):
        values = values.cast(arrow.float32()) if arrow.types.is_float16(kind) else values
        finite = compute.is_finite(values)
        if count := finite.false_count:
            position = compute.index(finite, False).as_py()
            yield path, NON_FINITE, Tally(count=count, row=row_of(position), text=repr(str(values[position].as_py())))
