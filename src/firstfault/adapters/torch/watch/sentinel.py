"""What one thread's tape calls when a cheap check finds something."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from firstfault import _native
from firstfault._native import Entry
from firstfault.adapters.torch import tensors
from firstfault.adapters.torch.diagnose.plan import Plan, Planner, Sign
from firstfault.adapters.torch.watch import exceptions
from firstfault.adapters.torch.watch.buffers import BufferWatch
from firstfault.adapters.torch.watch.clips import Clips
from firstfault.adapters.torch.watch.compiled import CompiledSteps
from firstfault.adapters.torch.watch.evaluation import Evaluation
from firstfault.adapters.torch.watch.gradients import Gradients
from firstfault.adapters.torch.watch.handwritten import HandwrittenUpdates
from firstfault.adapters.torch.watch.scaling import Scaling
from firstfault.adapters.torch.watch.steps import Steps
from firstfault.errors import Fault

if TYPE_CHECKING:
    from firstfault.adapters.torch.adapter import Adapter
    from firstfault.adapters.torch.diagnose.live import Inspection

Result = TypeVar("Result")
_LARGEST_COPY = 8 << 20


class Sentinel:
    any_bad = staticmethod(tensors.any_bad)

    def __init__(self, adapter: Adapter, tape: _native.Tape) -> None:
        self.adapter, self.tape, self.context = adapter, tape, adapter.context
        self.reset()

    def reset(self) -> None:
        self.judge = self.adapter.judge
        self.session = self.judge.session
        self.judge.sentinels.add(self)
        self.gradients = Gradients(self)
        self.clips = Clips(self)
        self.steps = Steps(self)
        self.scaling = Scaling(self)
        self.evaluation = Evaluation(self)
        self.by_hand = HandwrittenUpdates(self)
        self.compiled = CompiledSteps(self)
        # The tape's other hooks.
        self.before_backward, self.after_backward = self.gradients.before_backward, self.gradients.after_backward
        self.accumulated, self.overflowed = self.gradients.accumulated, self.clips.overflowed
        self.updating_by_hand = self.by_hand.updating
        self.before_update, self.after_bad_update = self.by_hand.before_write, self.by_hand.after_bad_write
        self.bad_output, self.bad_reading = self.evaluation.bad_output, self.evaluation.bad_reading
        self.follow = self.evaluation.follow
        self.step, self.after_step, self.blowing_up = self.steps.step, self.steps.after, self.steps.blowing_up
        self._inspection: Inspection | None = None
        self.tape.clear()
        self.tape.alert = self.tape.following = self.tape.scaled = self.tape.inputs_noted = False
        self.tape.skipping = self.session.policy == "skip"
        self._inspect(0)

    def safely(self, check: Callable[..., Result], *arguments: Any) -> Result | None:
        """For checks that Python wrappers make: the tape does the same for its own."""
        if not self.context.enabled:
            return None
        try:
            return check(*arguments)
        except Fault:
            raise
        except Exception as error:
            self.adapter.broke(error)
            return None

    def plans(self, sign: Sign, *alternatives: Iterable[Entry]) -> list[Plan]:
        planner = Planner(self.tape, self.adapter.generators)
        return [plan for roots in alternatives if (plan := planner.plan(roots, sign)) is not None]

    def updated(self, next_step: int) -> None:
        if self.evaluation.suspicious:
            self.evaluation.forget()
        if self.session.inspect_step is not None:
            self._inspect(next_step)

    def first_inputs(self, inputs: list[Tensor]) -> None:
        with torch._C.DisableTorchFunction():
            self.session.facts.inputs(inputs)

    def meet(self, module: torch.nn.Module) -> tuple[_native.Buffers, BufferWatch] | None:
        self.adapter.find_generators()
        self.judge.models[id(module)] = module
        watch = BufferWatch(self, module)
        if not watch.has_buffers:
            return None
        self.judge.buffers.add(watch)
        return watch.buffers, watch

    @staticmethod
    def copy(tensor: Tensor) -> Tensor | None:
        with torch._C.DisableTorchFunction():
            plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
            return tensor.detach().clone() if plain and tensor.nbytes <= _LARGEST_COPY else None

    def bad_value_leaves(self, tensor: Tensor, value: object) -> None:
        """It may come back from Python or NumPy, as a weight in an average or as an update."""
        from firstfault.adapters.torch.watch import origins

        if not self.judge.resting:
            origins.follow_outside(self.judge, tensor, value)

    def examine(self, error: BaseException) -> None:
        if not self.judge.resting:
            exceptions.examine(self, error)

    def finish(self) -> None:
        self.tape.pause()
        try:
            self.tape.finish_manual_update()
            for part in (self.gradients, self.scaling, self.steps, self.evaluation):
                if not self.judge.resting:
                    part.finish()
        finally:
            if self._inspection is not None:
                self._inspection.close()
            self.tape.resume()

    def _inspect(self, step: int) -> None:
        if step == self.session.inspect_step and self.judge.inspection is None:
            from firstfault.adapters.torch.diagnose.live import Inspection

            self.judge.inspection = self._inspection = Inspection(step)
        elif step != self.session.inspect_step and self._inspection is not None:
            self._inspection.close()
            self.judge.inspection = self._inspection = None
