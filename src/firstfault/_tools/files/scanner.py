"""Checks every file of a scan, the checkpoints of a series in their order."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from firstfault._base.progress import progress_bar
from firstfault._base.terminal import printable
from firstfault._tools.files import distributed, formats, series, shards, walk
from firstfault._tools.files.job import History, Job
from firstfault._tools.files.region import OnRead, opened
from firstfault._tools.files.results import FileResult, describe

UNKNOWN = "not checked: it is part of a checkpoint, and in no format that scan reads"


@dataclass
class Scan:
    """Holds the results of every file and series."""

    files: list[FileResult]
    series: list[series.Series]
    skipped: int


def scan_paths(
    paths: list[str],
    on_file: Callable[[FileResult], None] = lambda result: None,
    *,
    as_series: bool = False,
    delimiter: str | None = None,
) -> Scan:
    """Check the files under these paths, and call `on_file` with each result as soon as it is known."""
    listing = walk.list_files(paths)
    group = series.as_given if as_series else series.find
    found = group(listing.targets)
    if unread := series.in_checkpoints(listing.unknown, found):
        listing.targets += [walk.Target(target.path, target.origin, UNKNOWN) for target in unread]
        found = group(listing.targets)
    scan = Scan([], found, listing.skipped - len(unread))
    in_series = {target.path for run in found for checkpoint in run.checkpoints for target in checkpoint.targets}

    def check(target: walk.Target, history: History) -> FileResult:
        with _shown(bar, target.path) as on_read:
            scan.files.append(result := _check_file(target, history, delimiter, on_read))
        on_file(result)
        return result

    with progress_bar(sum(_size(target.path) for target in listing.targets), unit="B", unit_scale=True) as bar:
        for target in listing.targets:
            if target.path not in in_series:
                check(target, {})
        for run in found:
            histories: dict[str, History] = defaultdict(dict)
            for checkpoint in run.checkpoints:
                for target in checkpoint.targets:
                    # A tensor may move to another shard between two saves.
                    part = shards.NUMBERED.sub("", os.path.relpath(target.path, checkpoint.path))
                    checkpoint.results.append(check(target, histories[part]))
    return scan


@contextmanager
def _shown(bar: Any, path: str) -> Iterator[OnRead]:
    """Yield the function that moves the bar while this file is read, which may be more than once over."""
    if bar is None:
        yield lambda count: None
        return
    end = bar.n + _size(path)
    bar.set_postfix_str(printable(os.path.basename(path)))
    yield lambda count: bar.update(min(count, end - bar.n))
    bar.n = end
    bar.clear()


def _size(path: str) -> int:
    try:
        is_metadata = formats.METADATA.fullmatch(os.path.basename(path))
        return sum(map(os.path.getsize, distributed.shard_paths(os.path.dirname(path)) if is_metadata else [path]))
    except OSError:
        return 0


def _check_file(target: walk.Target, history: History, delimiter: str | None, on_read: OnRead) -> FileResult:
    result = FileResult(target.path)
    if target.error:
        result.errors.append(target.error)
        return result
    try:
        with opened(target.path, on_read) as file:
            result.format = formats.identify(target.path, file)
            formats.reader(result.format)(Job(result, file, history, delimiter))
    except Exception as error:  # on damaged bytes, the formats' libraries raise nearly anything
        result.errors.append(describe(error))
    return result
