"""Opens a pdb prompt at the faulty operation, in a live frame of the user's or in reconstructed frames."""

from __future__ import annotations

import builtins
import contextlib
import functools
import itertools
import pdb
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np

from firstfault._base import debug, source
from firstfault._base.findings import Finding, Frame
from firstfault._base.terminal import say
from firstfault._diagnosis.search.origin import Origin
from firstfault._diagnosis.search.recording import Op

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


# Takes an operation's kind and operands. It returns the user's frames, once the faulty operation has been reached.
OnOperation = Callable[[str, Sequence[Any]], list[Scope]]


def interact(
    finding: Finding, values: dict[str, Any], frame: FrameType | None = None, scopes: Sequence[Scope] = ()
) -> None:
    """Open the prompt. The values go among the builtins, where they hide no name. `scopes` run outwards."""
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


def at_origin(finding: Finding, origin: Origin | None, run_watching: Callable[[OnOperation], object]) -> None:
    """Open the prompt at the origin in a traced step. `run_watching` runs it eagerly, and reports each operation."""
    values: dict[str, Any] = {}
    scopes: list[Scope] = []
    if origin and origin.bad_input is not None:
        values = {"operands": {"value": origin.bad_input.array}}
    elif origin and origin.op and (op := origin.forward or origin.op):
        made = [cell.array for cell in op.outputs]
        if op.inputs is not None:
            values = {"operands": _operands(op), "produced": made[0] if len(made) == 1 else made}
        if origin.backward:
            values["backward_operands"] = _operands(origin.op)

        def on_operation(kind: str, operands: Sequence[Any]) -> list[Scope]:
            recorded = [cell.array for cell in op.inputs or ()]
            if not scopes and kind == op.site.kind and _are_alike(operands, recorded):
                scopes.extend(_scopes_at(finding))
            return scopes

        with contextlib.suppress(Stopped), debug.tolerate():
            run_watching(on_operation)
    interact(finding, values, scopes=scopes)


def _operands(op: Op) -> dict[str, Any]:
    return {name: cell.array for name, cell in zip("xyzw", op.inputs or (), strict=False)}


def _are_alike(operands: Sequence[Any], recorded: Sequence[Any]) -> bool:
    """Return whether these are the faulty operation's operands. Its line may run many times."""

    def is_close(one: Any, other: Any) -> bool:
        with debug.tolerate():  # a random key or a variable's handle has no numbers
            one, other = np.asarray(one).astype(np.complex128), np.asarray(other).astype(np.complex128)
            return bool(one.shape == other.shape and np.allclose(one, other, rtol=1e-3, atol=1e-6, equal_nan=True))
        return True

    return len(operands) == len(recorded) and all(map(is_close, operands, recorded))


def _scopes_at(finding: Finding) -> list[Scope]:
    """Return the user's frames in the step that is running, if the fault's line is among them."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    inside = itertools.takewhile(lambda frame: frame.f_code is not at_origin.__code__, stack)
    frames = [frame for frame in inside if source.is_users(frame.f_code.co_filename)]
    found = [Scope(source.frame_at(at.f_code, at.f_lasti), at.f_globals, dict(at.f_locals)) for at in frames]
    lines = [(scope.frame.file, scope.frame.line) for scope in found]
    return found if finding.location and (finding.location.file, finding.location.line) in lines else []


def _prompt(frame: FrameType) -> None:
    debugger = pdb.Pdb(nosigint=True)
    debugger.reset()
    try:
        debugger.interaction(frame, None)
    finally:
        sys.settrace(None)
