"""Finds where a stream's record came from, in files or in a table."""

from __future__ import annotations

import collections
import itertools
from typing import Any

from firstfault._base.opened_files import files_opened_by
from firstfault._diagnosis.streams.files import source_in_files
from firstfault._diagnosis.streams.huggingface import source_in_tables
from firstfault._diagnosis.streams.identity import id_in
from firstfault._diagnosis.streams.tracking import Source, Stream, Tracker


def source_of(stream: Stream, record: Any, position: int) -> Source:
    """Return the source of the record that comes at this position. Only for an isolated child."""
    tracker = Tracker(stream, record, position)

    def read() -> None:
        with stream.opened() as found:
            collections.deque(itertools.islice(found, position + 1), 0)

    source = source_in_files(tracker, tracker.run(lambda: files_opened_by(read, every_thread=True)) or [])
    if source.line is None and (row := source_in_tables(tracker, position)).narrowing is not None:
        source = Source(source.file, None, row.identity, row.narrowing)
    source.identity = source.identity or id_in(record)
    return source
