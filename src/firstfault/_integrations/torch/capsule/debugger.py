"""Stops in pdb just after the faulty operation, while the frames that led to it are alive."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from firstfault import _native
from firstfault._base import source
from firstfault._base.findings import Finding
from firstfault._diagnosis.capsule import debugger
from firstfault._integrations.torch import compat, tensors
from firstfault._integrations.torch.diagnose.investigation import Investigation
from firstfault._integrations.torch.diagnose.kernels import Kernel, kernel_of
from firstfault._integrations.torch.diagnose.recorder import Op
from firstfault._integrations.torch.diagnose.replay import Replay, invoke
from firstfault._integrations.torch.diagnose.sandbox import GuardedRecorder


def at_operation(investigation: Investigation, finding: Finding) -> None:
    """For a fault in the backward pass it stops at the forward operation, which is the one that has frames."""
    explainer = investigation.explainer
    op = explainer.op.forward or explainer.op
    values = _values_of(op)
    if explainer.bad_input is not None:
        values = {"operands": {"value": explainer.bad_input.tensor}}
    elif op is not explainer.op:
        values["backward_operands"] = _values_of(explainer.op).get("operands", {})

    class Stopping(GuardedRecorder):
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


def at_first_bad_value(action: Callable[[], object], finding: Finding) -> None:
    class Stopping(compat.TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            bound = kernel_of(func).bind(args, kwargs or {})
            given = {name: each.clone() if hasattr(each, "clone") else each for name, each in bound.items()}
            was_finite = not tensors.any_bad(_native.tensors_in(bound))
            result = func(*args, **(kwargs or {}))
            if was_finite and _is_in_update() and tensors.any_bad(_native.tensors_in([result, bound])):
                interact(finding, {"operands": given, "produced": args[0] if result is None else result})
                raise debugger.Stopped
            return result

    with contextlib.suppress(debugger.Stopped), Stopping():  # type: ignore[no-untyped-call]
        action()
        interact(finding, {})


def interact(finding: Finding, values: dict[str, Any]) -> None:
    """An operation that was recorded outside any module has no frame of the user's."""
    frame = next((each for each in _replayed_frames() if source.is_users(each.f_code.co_filename)), None)
    with compat.disable_current_modes():
        debugger.interact(finding, values, frame)


def _replayed_frames() -> list[FrameType]:
    """Innermost first. None at all outside a replayed call."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not invoke.__code__:
        frames.append(frame)
        frame = frame.f_back
    return [] if frame is None else frames


def _is_in_update() -> bool:
    return bool(_replayed_frames())


def _values_of(op: Op) -> dict[str, Any]:
    if op.operands is None:
        return {}
    grouped: dict[str, list[Any]] = {}
    for name, value, _ in op.operands.inputs:
        grouped.setdefault(name, []).append(value)
    operands = {name: each[0] if len(each) == 1 else each for name, each in grouped.items()}
    outputs = op.operands.outputs
    return {"operands": operands, "produced": outputs[0] if len(outputs) == 1 else outputs}
