"""What one thread's tape calls when a cheap check finds something."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from firstfault import _native
from firstfault._base.errors import Fault
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.checks import exceptions
from firstfault._integrations.torch.checks.buffers import BufferWatch
from firstfault._integrations.torch.checks.clips import Clips
from firstfault._integrations.torch.checks.compiled import CompiledSteps
from firstfault._integrations.torch.checks.evaluation import Evaluation
from firstfault._integrations.torch.checks.gradients import Gradients, parameters_on
from firstfault._integrations.torch.checks.handwritten import HandwrittenUpdates
from firstfault._integrations.torch.checks.scaling import Scaling
from firstfault._integrations.torch.checks.steps import Steps
from firstfault._integrations.torch.diagnose.plan import Plan, Planner, Sign
from firstfault._native import Entry

if TYPE_CHECKING:
    from firstfault._integrations.torch.adapter import Adapter
    from firstfault._integrations.torch.device.watch import DeviceWatch
    from firstfault._integrations.torch.diagnose.live import Inspection

Result = TypeVar("Result")
_LARGEST_COPY = 8 << 20


class Sentinel:
    any_bad = staticmethod(tensors.any_bad)

    def __init__(self, adapter: Adapter, tape: _native.Tape) -> None:
        self.adapter, self.tape, self.context = adapter, tape, adapter.context
        self.thread = threading.current_thread()
        self.copied_to: list[Tensor] | None = None  # the parameters that a load or an average is being written to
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
        self.accumulated, self.overflowed = self.gradients.accumulated, self._settled(self.clips.overflowed)
        self.before_update = self._settled(self._writing(self.by_hand.before_write))
        self.after_bad_update = self._settled(self._writing(self.by_hand.after_bad_write))
        self.bad_output = self._settled(self.evaluation.bad_output)
        self.bad_reading = self._settled(self.evaluation.bad_reading)
        self.follow = self.evaluation.follow
        self.step, self.after_step, self.blowing_up = self.steps.step, self.steps.after, self.steps.blowing_up
        self._inspection: Inspection | None = None
        self._device: DeviceWatch | None = None
        self.later_entries: list[Entry] = []  # while a check that is read late has put the tape back
        self.tape.clear()
        self.tape.behind = self.tape.holding = False
        self.tape.alert = self.tape.following = self.tape.scaled = self.tape.inputs_noted = False
        self.tape.skipping = self.session.policy == "skip"
        self._inspect(0)

    @property
    def device(self) -> DeviceWatch:
        if self._device is None:
            from firstfault._integrations.torch.device.watch import DeviceWatch

            self._device = DeviceWatch(self)
        return self._device

    def settle(self) -> None:
        """Make the checks that were put off, so that no later symptom is taken for the first."""
        if self.tape.behind:
            self.device.settle()

    def leave_device(self) -> None:
        """Gives its memory back."""
        self.judge.behind.discard(self._device)
        self._device, self.tape.behind, self.tape.holding = None, False, False

    def catch_up(self) -> None:
        if self._device is not None:
            self._device.catch_up()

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
        planner = Planner(self.tape, self.adapter.generators, self.later_entries)
        return [plan for roots in alternatives if (plan := planner.plan(roots, sign)) is not None]

    def updated(self, next_step: int) -> None:
        if self.evaluation.suspicious:
            self.evaluation.forget()
        if self._device is not None:
            self._device.updated()
        if self.session.inspect_step is not None:
            self._inspect(next_step)

    def updating_by_hand(self) -> None:
        """Prepare for the first write of an update that the program makes with no optimizer."""
        judge, progress = self.judge, self.judge.by_hand
        if judge.handler.is_following:
            judge.follow_up(self.parameters_of_step(), None)
        if not judge.resting and (progress.training is None or any(each is None for each in progress.parameters())):
            progress.training = self.session.damage.begin_training()
        self.by_hand.updating()

    def parameters_of_step(self) -> list[Tensor]:
        """Return the parameters that are being trained, as far as the calls since the last update show."""
        entries = self.tape.entries()
        earlier = [entry.id for entry in entries if entries and entry.step < entries[-1].step]
        return parameters_on(self.tape, max(earlier, default=-1))

    @contextlib.contextmanager
    def copying(self, parameters: list[Tensor] | None) -> Iterator[None]:
        """Mark the faults inside as those of weights that are being copied into these parameters."""
        outer, self.copied_to = self.copied_to, parameters
        try:
            yield
        finally:
            self.copied_to = outer

    def first_inputs(self, inputs: list[Tensor]) -> None:
        with torch._C.DisableTorchFunction():
            self.session.metadata.inputs(inputs)

    # What the tape meets that is not in the host's memory.

    def input_elsewhere(self, tensor: Tensor) -> list[int]:
        with torch._C.DisableTorchFunction():
            if not tensors.runs_behind(tensor) or tensor.is_nested or type(tensor) is not Tensor:
                return []
            self.device.measure_input(tensor)
            return list(tensor.shape)

    def number_elsewhere(self, entry: Entry, number: Tensor) -> None:
        if tensors.runs_behind(number):
            self.device.number_elsewhere(entry, number)

    def read_elsewhere(self, entry: Entry, tensor: Tensor) -> float | None:
        return self.device.read_elsewhere(entry, tensor) if self.tape.behind or tensors.runs_behind(tensor) else None

    def puts_off_write(self, entry: Entry, inputs: list[Tensor]) -> bool:
        return tensors.runs_behind(inputs[0]) and self.device.puts_off_write(entry, inputs)

    def puts_off_output(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        return any(map(tensors.runs_behind, outputs)) and self.device.puts_off_output(entry, inputs, outputs)

    def hold(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.device.hold(entry, inputs, outputs)

    def meet(self, module: torch.nn.Module) -> tuple[_native.Buffers, BufferWatch] | None:
        self.adapter.find_generators()
        self.judge.models[id(module)] = module
        if self.judge.handler.is_following:
            from firstfault._integrations.torch.checks import follow_up

            follow_up.met(self.judge, module)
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
        from firstfault._integrations.torch.checks import origins

        if not self.judge.resting:
            origins.follow_outside(self.judge, tensor, value)

    def examine(self, error: BaseException) -> None:
        self.gradients.was_cut_short = True
        if not self.judge.resting:
            exceptions.examine(self, error)

    def settle_at_end(self) -> None:
        """There is nothing left to stop."""
        with contextlib.suppress(self.session.Stop, Fault):
            self.settle()

    def finish(self) -> None:
        self.tape.pause()
        try:
            self.settle_at_end()
            self.tape.finish_manual_update()
            for part in (self.gradients, self.scaling, self.steps, self.evaluation):
                if not self.judge.resting and self.thread.ident not in self.session.damage.muted:
                    part.finish()
        finally:
            self.leave_device()
            if self._inspection is not None:
                self._inspection.close()
            self.tape.resume()

    def _settled(self, hook: Callable[..., None]) -> Callable[..., None]:
        def settled(*arguments: Any) -> None:
            self.settle()
            hook(*arguments)

        return settled

    def _writing(self, check: Callable[[Entry, list[Tensor]], None]) -> Callable[[Entry, list[Tensor]], None]:
        """A write to a parameter that has no gradient behind it is a copy or an average, and no step."""

        def writing(entry: Entry, inputs: list[Tensor]) -> None:
            targets = [each for argument, each in zip(entry.arguments, inputs, strict=True) if argument.written]
            is_copy = not self.tape.updating_by_hand and not any(e.pinned for e in self.tape.entries())
            if is_copy and self.session.damage.is_muted and self.judge.handler.is_following:
                from firstfault._integrations.torch.checks import follow_up

                follow_up.written(self.judge, targets)
            elif not is_copy and not self.tape.updating_by_hand and self.judge.handler.is_following:
                self.judge.follow_up(self.parameters_of_step(), None)
            with self.copying(targets if is_copy else None):
                check(entry, inputs)

        return writing

    def _inspect(self, step: int) -> None:
        if step == self.session.inspect_step and self.judge.inspection is None:
            from firstfault._integrations.torch.diagnose.live import Inspection

            self.judge.inspection = self._inspection = Inspection(step)
        elif step != self.session.inspect_step and self._inspection is not None:
            self._inspection.close()
            self.judge.inspection = self._inspection = None
