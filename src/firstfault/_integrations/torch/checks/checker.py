"""Defines the object that one thread's tape calls when one of its cheap checks finds something."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from firstfault import _native
from firstfault._base.errors import Fault
from firstfault._base.findings import Finding
from firstfault._integrations.torch import compat, tensors
from firstfault._integrations.torch.checks import follow_up
from firstfault._integrations.torch.checks.buffers import BufferChecks
from firstfault._integrations.torch.checks.clips import ClipChecks
from firstfault._integrations.torch.checks.compiled import CompiledSteps
from firstfault._integrations.torch.checks.evaluation import EvaluationChecks
from firstfault._integrations.torch.checks.gradients import GradientChecks, parameters_on
from firstfault._integrations.torch.checks.handwritten import HandwrittenUpdates
from firstfault._integrations.torch.checks.scaling import ScalerChecks
from firstfault._integrations.torch.checks.steps import StepChecks
from firstfault._integrations.torch.diagnose.plan import Plan, Planner, Sign
from firstfault._native import Entry

if TYPE_CHECKING:
    from firstfault._integrations.torch.device.watch import DeviceChecks
    from firstfault._integrations.torch.diagnose.live import Inspection
    from firstfault._integrations.torch.tapes import TapeManager

Result = TypeVar("Result")


class ThreadChecker:
    """Holds one thread's checks, and passes the tape's calls on to them. The tape calls it by name, as `hooks`."""

    any_bad = staticmethod(tensors.any_bad)

    def __init__(self, tapes: TapeManager, tape: _native.Tape) -> None:
        self.tapes, self.tape, self.context, self.guard = tapes, tape, tapes.context, tapes.guard
        self.thread = threading.current_thread()
        self.copied_to: list[Tensor] | None = None  # the parameters that a load or an average is being written to
        self.captured: list[weakref.ref[Optimizer]] | None = None  # those that step in the graph being captured
        self.reset()

    def reset(self) -> None:
        """Begin afresh, for a new session or after a fork."""
        self.diagnoser = self.tapes.diagnoser
        self.session = self.diagnoser.session
        self.diagnoser.checkers.add(self)
        self.gradients = GradientChecks(self)
        self.clips = ClipChecks(self)
        self.steps = StepChecks(self)
        self.scaling = ScalerChecks(self)
        self.evaluation = EvaluationChecks(self)
        self.by_hand = HandwrittenUpdates(self)
        self.compiled = CompiledSteps(self)
        # The tape's other hooks.
        self.before_backward, self.after_backward = self.gradients.before_backward, self.gradients.after_backward
        self.accumulated, self.overflowed = self.gradients.accumulated, self._flushed(self.clips.overflowed)
        self.before_update = functools.partial(self.by_hand.writing, self.by_hand.before_write)
        self.after_bad_update = functools.partial(self.by_hand.writing, self.by_hand.after_bad_write)
        self.bad_output = self._flushed(self.evaluation.bad_output)
        self.bad_reading = self._flushed(self.evaluation.bad_reading)
        self.follow, self.updating_by_hand = self.evaluation.follow, self.by_hand.updating
        self._inspection: Inspection | None = None
        self._device: DeviceChecks | None = None
        self.later_entries: list[Entry] = []  # while a check that is read late has put the tape back
        self.tape.clear()
        self.tape.behind = self.tape.holding = False
        self.tape.alert = self.tape.following = self.tape.scaled = self.tape.inputs_noted = False
        self.tape.skipping = self.session.policy == "skip"
        self._inspect(0)

    @property
    def device(self) -> DeviceChecks:
        """Return the checks of tensors on a device, which are loaded at first use."""
        if self._device is None:
            from firstfault._integrations.torch.device.watch import DeviceChecks

            self._device = DeviceChecks(self)
        return self._device

    def flush(self) -> None:
        """Make the checks that were deferred, so that no later symptom is taken for the first."""
        if self.tape.behind:
            self.device.flush()

    def leave_device(self) -> None:
        """Drop the deferred checks, and free their memory on the device."""
        if self._device is not None:
            self.diagnoser.behind.pop(self._device, None)
        self._device, self.tape.behind, self.tape.holding = None, False, False

    def catch_up(self) -> None:
        """Read what the device has measured, before an update that is checked at once."""
        if self._device is not None:
            self._device.catch_up()

    def seen_before_failure(self) -> tuple[Finding | None, Entry | None]:
        """Return the damage, and the call with a NaN output, that were measured before a kernel failed."""
        return (None, None) if self._device is None else self._device.seen_before_failure()

    def guarded(self, check: Callable[..., Result], *arguments: Any) -> Result | None:
        """Call a check from a Python wrapper inside the guard, unless watching is off. The tape guards its own."""
        return self.guard.call(check, *arguments) if self.context.enabled else None

    def plans(self, sign: Sign, *alternatives: Iterable[Entry], **fields: Any) -> list[Plan]:
        """Return a plan with these fields for each list of calls, leaving out those that the tape cannot replay."""
        planner = Planner(self.tape, self.tapes.generators, self.later_entries)
        return [dataclasses.replace(plan, **fields) for roots in alternatives if (plan := planner.plan(roots, sign))]

    def replayed_norms(self, passes: list[Entry], parameters: list[Tensor]) -> list[float] | None:
        """Return the norms of the gradients that these backward passes give when they are run again, if they can be."""
        from firstfault._integrations.torch.diagnose.replay import gradient_norms

        for plan in self.plans(Sign.GRADIENT, passes, suspects=parameters, parameters=parameters):
            return self.diagnoser.isolated(functools.partial(gradient_norms, plan)).result
        return None

    def shows_symptom(self, plan: Plan) -> bool:
        """Return whether a replay of the plan ends in its bad value."""
        from firstfault._integrations.torch.diagnose.replay import Replay

        return bool(self.diagnoser.isolated(lambda: iter([Replay(plan, places=False).run().present])).result)

    def updated(self, next_step: int) -> None:
        """Drop what an update has made stale, and begin or end `--inspect`."""
        if self.evaluation.suspicious:
            self.evaluation.forget()
        if self._device is not None:
            self._device.updated()
        if self.session.inspect_step is not None:
            self._inspect(next_step)

    def parameters_of_step(self) -> list[Tensor]:
        """Return the parameters that are being trained, as far as the calls since the last update show."""
        entries = self.tape.entries()
        earlier = [entry.id for entry in entries if entries and entry.step < entries[-1].step]
        return parameters_on(self.tape, max(earlier, default=-1))

    def first_inputs(self, inputs: list[Tensor]) -> None:
        """Put the shapes and types of the first inputs into the run's metadata."""
        with compat.DisableTorchFunction():
            self.session.metadata.inputs(inputs)

    # What the tape meets that is not in the host's memory.

    def input_elsewhere(self, tensor: Tensor) -> list[int]:
        """Measure a model's input on its device, and return its shape."""
        with compat.DisableTorchFunction():
            if not tensors.runs_behind(tensor) or tensor.is_nested or type(tensor) is not Tensor:
                return []
            self.device.measure_input(tensor)
            return list(tensor.shape)

    def before_assert(self, entry: Entry, values: Tensor) -> None:
        """Measure the input of a call that would fail a device-side assert on NaN."""
        if tensors.runs_behind(values):
            self.device.before_assert(entry, values)

    def number_elsewhere(self, entry: Entry, number: Tensor) -> None:
        """Defer the check of a number that was computed from gradients."""
        if tensors.runs_behind(number):
            self.device.number_elsewhere(entry, number)

    def read_elsewhere(self, entry: Entry, tensor: Tensor, is_known: bool) -> float | None:
        """Return the number that the program reads from a device, after the deferred checks."""
        is_due = self.tape.behind or tensors.runs_behind(tensor)
        return self.device.read_elsewhere(entry, tensor, is_known) if is_due else None

    def puts_off_write(self, entry: Entry, inputs: list[Tensor]) -> bool:
        """Defer the check of a write to a parameter if possible, and return whether it was."""
        return tensors.runs_behind(inputs[0]) and self.device.puts_off_write(entry, inputs)

    def puts_off_output(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        """Defer the check of a model's outputs if possible, and return whether it was."""
        return any(map(tensors.runs_behind, outputs)) and self.device.puts_off_output(entry, inputs, outputs)

    def hold(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Follow a call that may use outputs whose check was deferred."""
        self.device.hold(entry, inputs, outputs)

    def first_call(self, module: torch.nn.Module) -> tuple[_native.Buffers, BufferChecks] | None:
        """Register a model at its first call, and return what watches its buffers, if it has any."""
        self.tapes.find_generators()
        self.diagnoser.models[id(module)] = module
        if self.diagnoser.handler.is_following:
            follow_up.met(self.diagnoser, module)
        buffer_checks = BufferChecks(self, module)
        if not buffer_checks.has_buffers:
            return None
        self.diagnoser.buffers.add(buffer_checks)
        return buffer_checks.buffers, buffer_checks

    def bad_value_leaves(self, tensor: Tensor, value: object) -> None:
        """Follow a bad value into Python or NumPy, from where it may come back in an average or an update."""
        from firstfault._integrations.torch.checks import origins

        if not self.diagnoser.is_quiet:
            origins.follow_outside(self.diagnoser, tensor, value)

    def flush_at_end(self) -> None:
        """Make the deferred checks when there is nothing left to stop."""
        with contextlib.suppress(self.session.Stop, Fault):
            self.flush()

    def finish(self) -> None:
        """Make the last checks."""
        with self.tape.paused:
            try:
                self.flush_at_end()
                self.tape.finish_manual_update()
                for part in (self.gradients, self.scaling, self.steps, self.evaluation):
                    if not self.diagnoser.is_quiet and self.thread.ident not in self.session.damage.muted:
                        part.finish()
            finally:
                self.leave_device()
                self.gradients.forget()  # its plans would keep the model until the next garbage collection
                if self._inspection is not None:
                    self._inspection.close()

    def _flushed(self, hook: Callable[..., None]) -> Callable[..., None]:
        def flushing(*arguments: Any) -> None:
            self.flush()
            hook(*arguments)

        return flushing

    def _inspect(self, step: int) -> None:
        if step == self.session.inspect_step and self.diagnoser.inspection is None:
            from firstfault._integrations.torch.diagnose.live import Inspection

            self.diagnoser.inspection = self._inspection = Inspection(step)
        elif step != self.session.inspect_step and self._inspection is not None:
            self._inspection.close()
            self.diagnoser.inspection = self._inspection = None
