"""A pdb prompt at the faulty operation, in a live frame of the user's or in frames that are made up."""

from __future__ import annotations

import builtins
import functools
import pdb
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from firstfault import source
from firstfault.findings import Finding, Frame
from firstfault.terminal import say

_MEANINGS = {
    "operands": "what it was given",
    "produced": "what it made",
    "backward_operands": "what its gradient was computed from",
}


class Stopped(BaseException):
    """Leaves the step once the operation has been reached."""


@dataclass
class Scope:
    """A frame that has ended, or that never ran in this process."""

    frame: Frame
    globals: dict[str, Any] = field(default_factory=dict)
    locals: dict[str, Any] = field(default_factory=dict)


def interact(
    finding: Finding, values: dict[str, Any], frame: FrameType | None = None, scopes: Sequence[Scope] = ()
) -> None:
    """The values are put among the builtins, where they hide none of the program's names. Scopes go outwards."""
    vars(builtins).update(values)
    say("stopped at the operation" + "".join(f"; `{name}` is {_MEANINGS[name]}" for name in values))
    if frame is not None or finding.location is None:
        _prompt(frame or sys._getframe())
        return
    enter: Callable[[], object] = lambda: _prompt(sys._getframe(1))  # noqa: E731
    for scope in scopes or [Scope(finding.location)]:
        code = compile("\n" * (scope.frame.line - 1) + "_stop()", scope.frame.file, "exec")
        # One namespace, so that a comprehension typed at the prompt sees the local variables.
        names = {**scope.globals, **scope.locals, "_stop": enter}
        enter = functools.partial(exec, code.replace(co_name=scope.frame.function), names, dict(scope.locals))
    enter()


def frames_within(frame: FrameType | None, outer: CodeType) -> list[FrameType]:
    """The user's, from this one outwards as far as a call of `outer`."""
    found = []
    while frame is not None and frame.f_code is not outer:
        found += [frame] * source.is_users(frame.f_code.co_filename)
        frame = frame.f_back
    return found


def _prompt(frame: FrameType) -> None:
    debugger = pdb.Pdb(nosigint=True)
    debugger.reset()
    try:
        debugger.interaction(frame, None)
    finally:
        sys.settrace(None)
