"""Reads a range of bytes in an open file.

Files are read, not mapped: a mapping counts as the process's memory, and kills it with SIGBUS if a training run
rewrites the checkpoint meanwhile.
"""

import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from firstfault._tools.files.results import Unreadable

OnRead = Callable[[int], object]  # given the count of bytes


class Region(io.RawIOBase):
    """Presents a range of a file or of bytes as a raw stream, and calls `on_read` with the size of each read."""

    def __init__(self, source: int | bytes, start: int, size: int, on_read: OnRead) -> None:
        self._source = source
        self._start = start
        self._position = 0
        self.on_read = on_read
        self.size = size

    @classmethod
    def of(cls, data: bytes) -> "Region":
        """Return a region over bytes that are already in memory."""
        return cls(data, 0, len(data), lambda count: None)

    def part(self, start: int, size: int | None = None) -> "Region":
        """Return a range inside this one, which runs to the end if no size is given."""
        size = max(self.size - start, 0) if size is None else size
        self.expect(start + size)
        return Region(self._source, self._start + start, size, self.on_read)

    def observed(self, on_read: OnRead) -> "Region":
        """Return the same bytes, with another function to call at each read."""
        return Region(self._source, self._start, self.size, on_read)

    def expect(self, size: int) -> None:
        """Raise `Unreadable` if the range is shorter than this."""
        if size > self.size:
            raise Unreadable(f"truncated: it has {self.size:,} bytes of the {size:,} that it should have")

    def fill(self, buffer: memoryview, offset: int) -> None:
        """Fill a buffer from an offset. The position does not move, so threads may call it at once."""
        self.expect(offset + len(buffer))
        if not isinstance(self._source, int):
            buffer[:] = memoryview(self._source)[self._start + offset :][: len(buffer)]
            return
        while buffer:
            count = os.preadv(self._source, [buffer], self._start + offset)
            if count == 0:
                raise Unreadable("it became shorter while it was being read")
            self.on_read(count)
            buffer, offset = buffer[count:], offset + count

    def head(self, size: int) -> bytes:
        """Return the first bytes, without moving the position."""
        if not isinstance(self._source, int):
            return self._source[self._start : self._start + min(size, self.size)]
        return os.pread(self._source, min(size, self.size), self._start)

    def readinto(self, buffer: Any) -> int:
        """Read from the current position, and return the count of bytes."""
        view = memoryview(buffer).cast("B")[: max(self.size - self._position, 0)]
        if view:
            self.fill(view, self._position)
        self._position += len(view)
        return len(view)

    def read(self, size: int | None = -1) -> bytes:
        """Read bytes, never allocating more than is there, whatever size a damaged header asks for."""
        left = max(self.size - self._position, 0)
        return super().read(left if size is None or size < 0 else min(size, left)) or b""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move the position, and return it."""
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readable(self) -> bool:
        """Return True."""
        return True

    def seekable(self) -> bool:
        """Return True."""
        return True


@contextmanager
def opened(path: str, on_read: OnRead = lambda count: None) -> Iterator[Region]:
    """Open a regular file as a region."""
    if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for a writer
        raise Unreadable("not a regular file")
    with open(path, "rb", buffering=0) as file:
        yield Region(file.fileno(), 0, os.fstat(file.fileno()).st_size, on_read)
