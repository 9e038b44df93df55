"""Finds the file of a sample that raises. It runs in an isolated child, which it leaves unfit for other work."""

from __future__ import annotations

import errno
import functools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from firstfault import _native
from firstfault._base.opened_files import files_opened_by, redirected
from firstfault._diagnosis.crashes.trials import data_files

Opened = Callable[[Callable[[], object]], list[str]]  # returns the files that an action opens

_NAMED = re.compile(r"""name = '([^']+)'|No such file(?: or directory)?:? ['"]([^'"]+)['"]|^(\S+) not found""")
_OF_THE_PATH = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP)


@dataclass(frozen=True)
class SampleFile:
    """Names the file that a sample comes from."""

    path: str
    is_own: bool = True  # the samples that load do not open it
    usual_size: int | None = None  # of the same file of one of those
    line: int | None = None  # of a stream's record, from 1


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an exception, and then those that it was raised from."""
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def unopened_file(error: BaseException) -> str | None:
    """Return the path that the exception says could not be opened."""
    if isinstance(error, OSError) and error.errno in _OF_THE_PATH and isinstance(error.filename, str | os.PathLike):
        return os.path.abspath(error.filename)
    if isinstance(error, FileNotFoundError) and (named := _NAMED.search(str(error))):
        return os.path.abspath(named[named.lastindex or 0])
    return None


def file_of(
    error: Exception, key: Any, control: Any, test: Callable[[Any], Exception | None], opened: Opened = files_opened_by
) -> SampleFile | None:
    """Return the file that makes this sample fail `test`, which the `control` sample passes."""
    if path := unopened_file(error):
        return SampleFile(path)
    files, others = ([*map(os.path.abspath, data_files(opened(functools.partial(test, it))))] for it in (key, control))
    counterparts = dict(zip(files, others, strict=False))
    own = [path for path in files if path not in others]
    if not own:
        if path := next(filter(None, map(unopened_file, causes_of(error))), None):
            return SampleFile(path)
        return SampleFile(files[0], is_own=False) if len(files) == 1 else None
    if len(own) > 1:
        named = [path for path in own if os.path.basename(path) in str(error)]
        cured = (path for path in own if path in counterparts and _passes_with(path, counterparts[path], test, key))
        own = named if len(named) == 1 else list(cured)
    if len(own) != 1:
        return None
    return SampleFile(own[0], usual_size=os.path.getsize(counterparts[own[0]]) if own[0] in counterparts else None)


def trace_native_opens() -> Opened | None:
    """Return a function that also sees the files that native code opens. The tracing cannot be ended."""
    log = os.memfd_create("opened")

    def opened(action: Callable[[], object]) -> list[str]:
        start = os.fstat(log).st_size
        action()
        return [os.fsdecode(path) for path in os.pread(log, 1 << 20, start).split(b"\0")]

    return opened if _native.trace_opens(log, b"", b"") else None


def _passes_with(path: str, substitute: str, test: Callable[[Any], Exception | None], key: Any) -> bool:
    with redirected(lambda file: substitute if os.path.abspath(file) == path else file):
        return test(key) is None
