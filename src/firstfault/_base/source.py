"""Tells whose code a frame is, where in its file it stands, and which loops enclose it."""

from __future__ import annotations

import contextlib
import contextvars
import dis
import functools
import glob
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType, TracebackType

from firstfault import _native
from firstfault._base import ipython, notes
from firstfault._base.findings import Context, Frame
from firstfault._base.import_hook import FRAMEWORKS

StackFrame = tuple[CodeType, int, dict[str, object]]  # code, offset, loop variables

_FRAMEWORKS = ("firstfault", *(package for _, packages in FRAMEWORKS.values() for package in packages))
_GENERATED = ("<frozen", "<__array_function__")  # the second is in NumPy before 1.25
_GLOBAL = -1
_OUTER = "outer."


@functools.cache
def is_internal(file: str) -> bool:
    """Return whether this file is a framework's, Python's or ours, which a report leaves out of its stack."""
    homes = [getattr(sys.modules.get(name), "__file__", None) for name in _FRAMEWORKS]
    if file.startswith((*_GENERATED, *(os.path.dirname(home) + os.sep for home in homes if home))):
        return True
    return not _is_installed(file) and file.startswith(os.path.dirname(os.__file__) + os.sep)


@functools.cache
def is_hidden(file: str) -> bool:
    """Return whether a `Place` omits this file's frames. Keras's stay until its integration has read them."""
    home = getattr(sys.modules.get("keras"), "__file__", None)
    return is_internal(file) and not (home and file.startswith(os.path.join(os.path.dirname(home), "src", "")))


@functools.cache
def is_users(file: str) -> bool:
    """Return whether the user wrote this file: it is not installed, and is neither Python's nor a framework's."""
    return not _is_installed(file) and not is_internal(file) and not file.startswith(_scripts())


@functools.cache
def _scripts() -> str:
    return sysconfig.get_path("scripts") + os.sep


def users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frames of the user's code, from this frame outwards."""
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


_earlier: contextvars.ContextVar[Sequence[FrameType]] = contextvars.ContextVar("earlier", default=())


@contextlib.contextmanager
def as_called_from(frames: Iterable[FrameType]) -> Iterator[None]:
    """Add these frames, innermost first, to `program_frames`: those that an exception has left, or another thread's."""
    token = _earlier.set([frame for frame in frames if is_users(frame.f_code.co_filename)])
    try:
        yield
    finally:
        _earlier.reset(token)


def program_frames() -> list[FrameType]:
    """Return the frames of the user's code in which to look for its variables, innermost first."""
    return list(dict.fromkeys([*_earlier.get(), *users_frames(sys._getframe())]))


def _is_installed(file: str) -> bool:
    """Return whether a package manager put the file there: in its usual folder, or with `pip install --target`."""
    if not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep)):
        return True
    try:
        roots = [os.path.join(os.path.abspath(entry), "") for entry in sys.path if isinstance(entry, str)]
        path = os.path.abspath(file)
    except FileNotFoundError:  # the working directory has been deleted
        return False
    return any(path.startswith(root) and path.removeprefix(root) in _installed_in(root) for root in roots)


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """Return the relative paths of the files that the distributions in this folder list as theirs."""
    paths: set[str] = set()
    for listing in glob.glob("*.dist-info/RECORD", root_dir=folder):
        with contextlib.suppress(OSError), open(os.path.join(folder, listing), errors="replace") as file:
            paths.update(line.rsplit(",", 2)[0].strip('"') for line in file)
    return frozenset(paths)


def frame_at(code: CodeType, offset: int) -> Frame:
    """Return the line and the columns of the instruction at this offset."""
    line = column = end_column = None
    if sys.version_info >= (3, 11):
        positions = itertools.islice(code.co_positions(), max(offset, 0) // 2, None)
        line, end_line, column, end_column = next(positions, (None,) * 4)
        end_column = end_column if end_line == line else None
    else:
        line = next((number for start, end, number in code.co_lines() if start <= offset < end), None)
    return Frame(code.co_name, code.co_filename, line or code.co_firstlineno, column, end_column)


def _passes_call_on(code: CodeType, offset: int) -> bool:
    """Return whether the frame is an override of PyTorch's functions that is making the call it was given."""
    is_override = code.co_name in ("__torch_function__", "__torch_dispatch__")
    return is_override and dis.opname[code.co_code[offset]] == "CALL_FUNCTION_EX"


def loop_variables(code: CodeType, offset: int) -> list[tuple[str, int]]:
    """Return the targets of the user's `for` loops around this instruction, with their indices as locals."""
    if not is_users(code.co_filename):
        return []
    return [target for start, end, targets in _loops(code) if start <= offset < end for target in targets]


@functools.lru_cache(maxsize=256)
def _loops(code: CodeType) -> list[tuple[int, int, list[tuple[str, int]]]]:
    """Return the range of each `for` loop's body, with its targets. In the iterator, those still hold their last
    values.
    """
    instructions = [
        instruction
        for instruction in dis.get_instructions(code)
        if instruction.opname not in ("EXTENDED_ARG", "NOT_TAKEN")
    ]
    loops = []
    for position, head in enumerate(instructions):
        if head.opname != "FOR_ITER":
            continue
        targets: list[tuple[str, int]] = []
        unbound = 1
        for instruction in instructions[position + 1 :]:
            if unbound > 0 and instruction.opname == "UNPACK_SEQUENCE":
                unbound += instruction.argval - 1
            elif unbound > 0 and (stored := _stored(code, instruction)):
                targets += stored[:unbound]
                unbound -= len(stored)
            else:
                loops.append((instruction.offset, head.argval, [target for target in targets if target[0].strip("_")]))
                break
    return loops


def _stored(code: CodeType, instruction: dis.Instruction) -> list[tuple[str, int]]:
    name, index = instruction.argval, instruction.arg or 0
    match instruction.opname:
        case "STORE_NAME" | "STORE_GLOBAL":
            return [(name, _GLOBAL)]
        case "STORE_FAST":
            return [(name, index)]
        case "STORE_DEREF":
            return [(name, index + (code.co_nlocals if sys.version_info < (3, 11) else 0))]
        case "STORE_FAST_LOAD_FAST":
            return [(name[0], index >> 4)]
        case "STORE_FAST_STORE_FAST":
            return [(name[0], index >> 4), (name[1], index & 15)]
    return []


_as_here: contextvars.ContextVar[Place | None] = contextvars.ContextVar("as_here", default=None)


@dataclass
class Place:
    """Says where something happened: the frames, innermost first and without a framework's, and the loop variables."""

    stack: list[Frame] = field(default_factory=list)
    context: Context = field(default_factory=dict)

    @classmethod
    def of(cls, frames: Iterable[StackFrame], noted: Context | None = None) -> Place:
        """Build a place from captured frames, and from the values that the program has noted."""
        place = cls()
        for code, offset, variables in reversed(list(frames)):
            if not is_hidden(code.co_filename) and not _passes_call_on(code, offset):
                place.stack.insert(0, frame_at(code, offset))
                place.context = nested(place.context, _numbers(variables))
        place.context.update(noted or {})
        return place

    @classmethod
    def here(cls) -> Place:
        """Return the place that this thread is at."""
        return _as_here.get() or cls.of(_native.Stack.capture(loop_variables).frames(), notes.current)

    @contextlib.contextmanager
    def as_here(self) -> Iterator[None]:
        """Make `here` return this place, for a check that is made after the program has moved on from it."""
        token = _as_here.set(self)
        try:
            yield
        finally:
            _as_here.reset(token)

    @classmethod
    def of_traceback(cls, entry: TracebackType | None) -> Place:
        """Return the place at which an exception was raised."""
        frames: list[StackFrame] = []
        while entry is not None:
            code, values = entry.tb_frame.f_code, entry.tb_frame.f_locals
            loops = {name: values.get(name) for name, _ in loop_variables(code, entry.tb_lasti)}
            frames.append((code, entry.tb_lasti, {name: value for name, value in loops.items() if type(value) is int}))
            entry = entry.tb_next
        return cls.of(reversed(frames), notes.current)

    @property
    def location(self) -> Frame | None:
        """Return the innermost line of the user's own code, or of a library's if the user has none."""
        return next((frame for frame in self.stack if is_users(frame.file)), self.stack[0] if self.stack else None)

    def inside(self, outer: Place) -> Place:
        """Return this place as if it had been called from `outer`."""
        return Place([*self.stack, *outer.stack], nested(outer.context, self.context))

    def __str__(self) -> str:
        here = self.location
        return f"{os.path.basename(ipython.name_of(here.file))}:{here.line}" if here else ""


def nested(outer: Context, inner: Context) -> Context:
    """Join the loop variables of a caller and of what it calls. If both have an `i`, the caller's becomes `outer.i`."""
    counts = depths(inner)
    return {_OUTER * counts.get(key.replace(_OUTER, ""), 0) + key: value for key, value in outer.items()} | inner


def levels(context: Context) -> dict[tuple[str, int], str]:
    """Return each key of a context by its variable's name and the number of callers that have that name too."""
    counts = depths(context)
    return {(name := key.replace(_OUTER, ""), counts[name] - 1 - key.count(_OUTER)): key for key in context}


def depths(context: Context) -> dict[str, int]:
    """Return for each name how many functions had a loop variable of that name."""
    return {key.replace(_OUTER, ""): key.count(_OUTER) + 1 for key in sorted(context, key=len)}


def _numbers(variables: Mapping[str, object]) -> Context:
    return {name: notes.plain_value(value) for name, value in variables.items()}
