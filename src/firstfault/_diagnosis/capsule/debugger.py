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

from firstfault._base import source
from firstfault._base.findings import Finding, Frame
from firstfault._base.terminal import say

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


def values_of(operands: Sequence[Any], made: Sequence[Any]) -> dict[str, Any]:
    """For an operation whose operands have no names."""
    return {"operands": dict(zip("xyzw", operands, strict=False)), "produced": made[0] if len(made) == 1 else made}


def are_alike(operands: Sequence[Any], recorded: Sequence[Any]) -> bool:
    """A line may run many times. The right run is the one with the faulty operation's operands."""
    import numpy as np

    def is_close(one: Any, other: Any) -> bool:
        try:
            one, other = np.asarray(one).astype(np.complex128), np.asarray(other).astype(np.complex128)
        except Exception:  # such as a random key, or a variable's handle
            return True
        return bool(one.shape == other.shape and np.allclose(one, other, rtol=1e-3, atol=1e-6, equal_nan=True))

    return len(operands) == len(recorded) and all(map(is_close, operands, recorded))


def scopes_at(finding: Finding, frame: FrameType | None, outer: CodeType) -> list[Scope]:
    """The user's frames from this one out to a call of `outer`, if the fault's line is among them."""
    found = []
    while frame is not None and frame.f_code is not outer:
        if source.is_users(frame.f_code.co_filename):
            found.append(Scope(source.frame_at(frame.f_code, frame.f_lasti), frame.f_globals, dict(frame.f_locals)))
        frame = frame.f_back
    lines = [(each.frame.file, each.frame.line) for each in found]
    return found if finding.location and (finding.location.file, finding.location.line) in lines else []


def _prompt(frame: FrameType) -> None:
    debugger = pdb.Pdb(nosigint=True)
    debugger.reset()
    try:
        debugger.interaction(frame, None)
    finally:
        sys.settrace(None)
