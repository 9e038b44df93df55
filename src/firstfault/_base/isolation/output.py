"""Drops what a replay prints and logs, while the program's other threads go on printing and logging."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


class _Mute:
    """A stream that drops what a replay writes, and passes on the rest."""

    def __init__(self, stream: Any, is_replaying: Callable[[], bool]) -> None:
        self._stream, self._is_replaying = stream, is_replaying

    def write(self, text: str) -> int:
        return len(text) if self._is_replaying() else int(self._stream.write(text) or 0)

    def writelines(self, lines: Any) -> None:
        if not self._is_replaying():
            self._stream.writelines(lines)

    def flush(self) -> None:
        if not self._is_replaying():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._stream, name)
        return _Mute(value, self._is_replaying) if name == "buffer" else value


@contextlib.contextmanager
def silenced(is_replaying: Callable[[], bool]) -> Iterator[None]:
    """Mute the standard streams and `logging` on the threads for which `is_replaying` is true."""
    with contextlib.ExitStack() as stack:
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is not None:
                stack.enter_context(_replaced(sys, name, _Mute(stream, is_replaying)))
        if (logging := sys.modules.get("logging")) is not None:
            handle = logging.Logger.handle
            stack.enter_context(
                _replaced(logging.Logger, "handle", lambda *given: None if is_replaying() else handle(*given))
            )
        yield


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if getattr(owner, name) is value:  # else another thread has set its own meanwhile
            setattr(owner, name, original)
