"""Reads the Python and native stacks from a crash log, in the form that a report gives them."""

from __future__ import annotations

import os
import re
from typing import Any

from firstfault import _native
from firstfault._base import source
from firstfault._base.findings import Frame, Phase

_FIELDS = 5
_ALLOCATOR = re.compile(r"(.*_)?(malloc|calloc|realloc|c?free|memalign)(_.*)?|_Py(Object|Mem)_\w*(alloc|Free)")
# The innermost of these that is on the stack says what the framework was doing.
_PHASES: dict[str, Phase] = {
    "/torch/utils/data/": "input",
    "/torch/autograd/": "backward",
    "/torch/nn/utils/clip_grad": "clip",
    "/torch/optim/": "optimizer",
    "/torch/nn/modules/": "forward",
}


class Stacks:
    """Holds both stacks of one thread, innermost frame first."""

    def __init__(self, python: bytes = b"", native: list[dict[str, Any]] | None = None) -> None:
        self.native = _without_interpreter(native or [])
        self.frames = _parse(python)
        outside = [frame for frame in self.frames if not source.is_internal(frame.file)]
        self.place = source.Place([frame for frame in outside if "-packages/torch/" not in frame.file])

    @classmethod
    def of(cls, evidence: _native.Evidence | None) -> Stacks:
        """Read the stacks from the engine's evidence, if there is any."""
        return cls(evidence.python_stack, evidence.native_stack()) if evidence else cls()

    @property
    def own(self) -> dict[str, Any] | None:
        """Return the innermost native frame outside the C and C++ runtimes."""
        return next((frame for frame in self.native if not frame["runtime"]), None)

    @property
    def in_interpreter(self) -> bool:
        """Return whether the thread is in Python itself, and not in an extension or a library."""
        return self.own is None or _is_interpreter(self.own)

    @property
    def in_allocator(self) -> bool:
        """Return whether the thread is inside the C runtime's or Python's allocator."""
        inner = (frame for frame in self.native if frame["runtime"] or _is_interpreter(frame))
        return any(_ALLOCATOR.fullmatch(frame["function"] or "") for frame in inner)

    @property
    def phase(self) -> Phase | None:
        """Return the phase of training that the Python stack shows."""
        return next((phase for frame in self.frames for part, phase in _PHASES.items() if part in frame.file), None)

    def waits_in(self, *files: str) -> bool:
        """Return whether one of these files of Python's or the framework's is further in than any of the program's."""
        innermost = self.frames.index(self.place.stack[0]) if self.place.stack else len(self.frames)
        return any(frame.file.endswith(files) for frame in self.frames[:innermost])


def _parse(python: bytes) -> list[Frame]:
    frames = []
    try:
        fields = python.decode(errors="surrogatepass").split("\0")
        for start in range(0, len(fields) - _FIELDS, _FIELDS):
            line, column, end = map(int, fields[start + 2 : start + _FIELDS])
            columns = (number if number >= 0 else None for number in (column, end))
            frames.append(Frame(fields[start], fields[start + 1], line, *columns))
    except ValueError:  # the crash damaged it
        pass
    return frames


def _is_interpreter(frame: dict[str, Any]) -> bool:
    module = frame["module"] or ""
    return os.path.basename(module).startswith(("python", "libpython")) or "/lib-dynload/" in module


def _without_interpreter(native: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Drop the native frames beyond the innermost Python frame, which the Python stack gives better."""
    ends = (position for position, frame in enumerate(native) if frame["function"] == "_PyEval_EvalFrameDefault")
    return native[: next(ends, len(native)) + 1]
