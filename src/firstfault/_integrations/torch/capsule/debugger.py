"""Stops in pdb just after the faulty operation, while the frames that led to it are alive."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from firstfault import _native
from firstfault._base import source
from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule import debugger
from firstfault._integrations.torch import compat, tensors
from firstfault._integrations.torch.diagnose.failing import Failure
from firstfault._integrations.torch.diagnose.investigation import Investigation
from firstfault._integrations.torch.diagnose.kernels import Kernel, kernel_of
from firstfault._integrations.torch.diagnose.recorder import Op
from firstfault._integrations.torch.diagnose.replay import Replay, invoke
from firstfault._integrations.torch.diagnose.sandbox import GuardedRecorder


def at_operation(investigation: Investigation, finding: Finding) -> None:
    """Replay up to the fault and stop. For a backward fault it stops at the forward operation, which has frames."""
    explainer = investigation.explainer
    op = explainer.op.forward or explainer.op
    values = _values_of(op)
    if explainer.bad_input is not None:
        values = {"operands": {"value": explainer.bad_input.tensor}}
    elif op is not explainer.op:
        values["backward_operands"] = _values_of(explainer.op).get("operands", {})

    class Stopping(GuardedRecorder):
        """Records a replay, and stops at the origin."""

        def _begin(self, kernel: str) -> Op:
            self.current = super()._begin(kernel)
            return self.current

        def run_kernel(self, func: Any, kernel: Kernel, args: Any, kwargs: Any, targets: Any) -> Any:
            if self.current.key == op.key:
                interact(finding, values)
                raise debugger.Stopped
            return super().run_kernel(func, kernel, args, kwargs, targets)

    with contextlib.suppress(debugger.Stopped):
        Replay(investigation.plan, sanitized=investigation.benign, naming=investigation.naming, recorder=Stopping).run()
        interact(finding, values)  # no kernel reads it


def at_failure(failure: Failure, finding: Finding) -> None:
    """Stop in the user's frames of an exception, which have ended but keep their variables."""
    frames = [frame for frame in reversed(failure.frames) if source.is_users(frame.f_code.co_filename)]
    scopes = [debugger.Scope(source.frame_at(at.f_code, at.f_lasti), at.f_globals, dict(at.f_locals)) for at in frames]
    debugger.interact(finding, {"operands": failure.operands} if failure.operands else {}, scopes=scopes)


def at_first_bad_value(action: Callable[[], object], finding: Finding) -> None:
    """Run an update, and stop at its first kernel that makes a bad value from finite ones."""

    class Stopping(compat.TorchDispatchMode):
        """Stops at the first kernel that makes a bad value."""

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            bound = kernel_of(func).bind(args, kwargs or {})
            given = {name: value.clone() if hasattr(value, "clone") else value for name, value in bound.items()}
            was_finite = not tensors.any_bad(_native.tensors_in(bound))
            result = func(*args, **(kwargs or {}))
            if was_finite and _replayed_frames() and tensors.any_bad(_native.tensors_in([result, bound])):
                interact(finding, {"operands": given, "produced": args[0] if result is None else result})
                raise debugger.Stopped
            return result

    with contextlib.suppress(debugger.Stopped), Stopping():  # type: ignore[no-untyped-call]
        action()
        interact(finding, {})


def interact(finding: Finding, values: dict[str, Any]) -> None:
    """Open the prompt, in the user's innermost frame if the operation has one."""
    frame = next((inner for inner in _replayed_frames() if source.is_users(inner.f_code.co_filename)), None)
    with compat.disable_current_modes():
        debugger.interact(finding, values, frame)


def _replayed_frames() -> list[FrameType]:
    """Return the frames inside the replayed call, innermost first. There are none outside such a call."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return next((frames[:at] for at, frame in enumerate(frames) if frame.f_code is invoke.__code__), [])


def _values_of(op: Op) -> dict[str, Any]:
    if op.operands is None:
        return {}
    grouped: dict[str, list[Any]] = {}
    for name, value, _ in op.operands.inputs:
        grouped.setdefault(name, []).append(value)
    operands = {name: held[0] if len(held) == 1 else held for name, held in grouped.items()}
    outputs = op.operands.outputs
    return {"operands": operands, "produced": outputs[0] if len(outputs) == 1 else outputs}
