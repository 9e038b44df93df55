"""Replays a step as far as its exception, and reads what the operation that raised it was given."""

from __future__ import annotations

import itertools
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.exceptions import explaining
from firstfault._diagnosis.exceptions.explaining import Reason
from firstfault._integrations.torch.diagnose.kernels import Kernel
from firstfault._integrations.torch.diagnose.plan import Call, Input, Plan
from firstfault._integrations.torch.diagnose.replay import Replay, invoke
from firstfault._integrations.torch.diagnose.sandbox import GuardedRecorder
from firstfault._integrations.torch.names import Names
from firstfault._native import Kind, Trait

_NUMBER = re.compile(r"-?\d+")
_LABEL_LOSSES = ("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss")
_ALONG_A_DIMENSION = ("gather", "index_select", "index_add", "index_copy", "index_fill", "select")


@dataclass
class Failure:
    """An exception that a replay ended in."""

    error: Exception
    call: Call
    function: str = ""  # PyTorch's, if one raised it
    kernel: str = ""  # or the function, if it refused its arguments before any kernel ran
    operands: dict[str, Any] = field(default_factory=dict)

    @property
    def frames(self) -> list[FrameType]:
        """The frames inside the replayed call, outermost first."""
        frames = [frame for frame, _ in traceback.walk_tb(self.error.__traceback__)]
        return list(itertools.dropwhile(lambda frame: frame.f_code is not invoke.__code__, frames))[1:]

    def is_like(self, other: Failure) -> bool:
        """Return whether both are the same error in the same place, whatever numbers their messages hold."""
        return self._identity() == other._identity()

    def finding(self, names: Names, reason: Reason | None) -> Finding:
        """Return the finding, which has no sample yet."""
        call, inner = self.call, self.error.__traceback__
        while inner is not None and inner.tb_frame not in self.frames[:1]:
            inner = inner.tb_next
        place = Place.of_traceback(inner).inside(call.place)
        phase = "backward" if call.traits & Trait.BACKWARD else "forward" if call.from_model else "input"
        op = self.function or (call.op if call.kind == Kind.function.name else None)
        module = names.module(running_module(self.frames) or (call.target if call.kind == Kind.module.name else None))
        return explaining.raised(self.error, place, reason, op=op, phase=phase, module=module, step=call.step)

    def reason(self, names: Names) -> Reason | None:
        """Say which of the operands' values the kernel refused, if it is one that checks a range."""
        kernel, given = self.kernel, self.operands
        if kernel in _LABEL_LOSSES and given["self"].dim():
            classes = given["self"].shape[min(1, given["self"].dim() - 1)]
            return explaining.out_of_range("label", _array(given["target"]), classes, ignored=given.get("ignore_index"))
        if kernel == "one_hot" and given.get("num_classes", -1) > 0:
            return explaining.out_of_range("label", _array(given["self"]), given["num_classes"])
        if kernel.startswith("embedding") and {"weight", "indices"} <= given.keys():
            table = names.module(running_module(self.frames))
            return explaining.out_of_range("id", _array(given["indices"]), len(given["weight"]), table=table)
        if kernel == "binary_cross_entropy":
            target = explaining.not_a_probability("target", _array(given["target"]))
            return target or explaining.not_a_probability("input", _array(given["self"]))
        if (kernel in _ALONG_A_DIMENSION or kernel.startswith("scatter")) and given["self"].dim():
            size = given["self"].shape[given["dim"]]
            lowest = -size if kernel in ("select", "index_fill") else 0
            return explaining.out_of_range("index", _array(given["index"]), size, lowest=lowest)
        if kernel in ("index", "index_put", "index_put_impl"):
            return _bad_index(given["self"], given["indices"])
        return None

    def _identity(self) -> tuple[object, ...]:
        lines = [(frame.f_code, line) for frame, line in traceback.walk_tb(self.error.__traceback__)]
        text = _NUMBER.sub("", explaining.text_of(self.error)) if self.function else ""
        return type(self.error), self.call.id, lines[-1], self.function, text


class _RefusalRecorder(GuardedRecorder):
    """Keeps the operands of the last kernel, if it raised."""

    refused: tuple[Exception, str, dict[str, Any]] | None = None

    def run_kernel(self, func: Any, kernel: Kernel, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
        try:
            return super().run_kernel(func, kernel, args, kwargs, targets)
        except Exception as error:
            self.refused = error, kernel.name, kernel.bind(args, kwargs)
            raise


class FailingReplay(Replay):
    """A replay that ends in a `Failure`, or in none. `alter` changes each tensor of data on its way into the model."""

    recorder: _RefusalRecorder

    def __init__(self, plan: Plan, alter: Callable[[Tensor], Tensor] | None = None, **options: Any) -> None:
        super().__init__(plan, places=False, recorder=_RefusalRecorder, **options)
        self.data: list[Tensor] = []  # what went into the model and the loss, before it was altered
        self._alter = alter
        self._calls = {call.id: call for call in plan.calls}
        self._failure: Failure | None = None

    def failure(self) -> Failure | None:
        """Run the plan, and return the exception that it ends in."""
        self.run()
        return self._failure

    def _run_call(self, call: Call, inputs: list[Tensor]) -> list[Tensor]:
        if call.from_model or call is self.plan.calls[-1]:
            are_data = list(map(self._is_data, call.inputs))
            self.data += itertools.compress(inputs, are_data)
            if (alter := self._alter) is not None:
                inputs = [alter(it) if is_data else it for it, is_data in zip(inputs, are_data, strict=True)]
        return super()._run_call(call, inputs)

    def _is_data(self, given: Input) -> bool:
        if given.value is None:
            return not self._calls[given.producer].from_model
        is_dense = given.value.layout == torch.strided and not given.value.is_nested
        return is_dense and not (given.computed or isinstance(given.value, torch.nn.Parameter))

    def _look(self, last: list[Tensor]) -> None:
        """Look for nothing: the step has passed."""

    def _raised(self, error: Exception) -> None:
        self._failure = failure = Failure(error, self._calls.get(self.recorder.call, self.plan.calls[0]))
        if (function := self._functions.failed) is not None and function[0] is error:
            _, failure.function, args, kwargs = function
            if failure.function == "one_hot":
                failure.kernel, failure.operands = "one_hot", dict(zip(("self", "num_classes"), args, strict=False))
                failure.operands |= {"self" if name == "input" else name: value for name, value in kwargs.items()}
        if (refused := self.recorder.refused) is not None and refused[0] is error:
            _, failure.kernel, failure.operands = refused


def running_module(frames: list[FrameType]) -> Module | None:
    """Return the innermost module that is being called in these frames, which run inwards."""
    owners = (frame.f_locals.get("self") for frame in reversed(frames) if frame.f_code.co_name == "_call_impl")
    return next((owner for owner in owners if issubclass(type(owner), Module)), None)


def _bad_index(table: Tensor, indices: list[Tensor | None]) -> Reason | None:
    dimension = 0
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            dimension += index.dim()
            continue
        if index is not None and dimension < table.dim():
            size = table.shape[dimension]
            if (reason := explaining.out_of_range("index", _array(index), size, lowest=-size)) is not None:
                return reason
        dimension += 1
    return None


def _array(values: Tensor | int) -> np.ndarray:
    tensor = torch.as_tensor(values).detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
