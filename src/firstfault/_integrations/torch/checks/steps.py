"""Checks an optimizer's step that the tape found out of the ordinary: before it, and what it leaves behind."""

from __future__ import annotations

import inspect
import math
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer

from firstfault import _native
from firstfault._diagnosis.policy.nan_tests import tests_for_nan
from firstfault._integrations.torch import compat, distributed, tensors
from firstfault._integrations.torch.checks import assigned, damage, follow_up
from firstfault._integrations.torch.checks.clips import without_hooks
from firstfault._integrations.torch.checks.diagnoser import Anomaly, Diagnosis
from firstfault._integrations.torch.checks.gradients import parameters_of, parameters_on
from firstfault._integrations.torch.checks.progress import OptimizerProgress
from firstfault._integrations.torch.diagnose.plan import Sign

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker
    from firstfault._integrations.torch.device.awaited import AwaitedGradients
    from firstfault._integrations.torch.device.gate import GatedStep
    from firstfault._integrations.torch.distributed.peers import Peers


def _guards_itself(optimizer: Optimizer) -> bool:
    """Return whether its own `step` looks for NaN. Only its weights can then tell whether it let one through."""
    code = getattr(inspect.unwrap(type(optimizer).step), "__code__", None)
    inner = [const for const in getattr(code, "co_consts", ()) if inspect.iscode(const)]
    return code is not None and tests_for_nan((part, 0, {}) for part in (code, *inner))


class StepChecks:
    """Checks the steps of one thread's optimizers. The tape runs each step, and calls these methods by name."""

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker, self._tape, self._diagnoser = checker, checker.tape, checker.diagnoser
        self._near_overflow = False
        self._norms: list[float] = []
        self._trial: Diagnosis | None = None
        self._gated: GatedStep | None = None  # the check of the step under way, if it is to be read late
        self._awaited: AwaitedGradients | None = None  # what the step under way has waited for, on a device
        self.optimizer: Optimizer | None = None  # the one whose step is being checked

    def stop_again(self) -> None:
        """Refuse a step of a run that has been stopped."""
        if self._checker.session.stopped:
            self._checker.session.stop_again()

    def remove_gate(self) -> None:
        """Take the gate of a check that is read late off the optimizer, whose step has returned or raised."""
        if self._gated is not None:
            self._gated.remove_gate()

    def check_in_backward(self, optimizer: Optimizer) -> None:
        """Report a bad gradient before a step in a backward hook uses it. Gradients on a device are not read."""
        checker, diagnoser = self._checker, self._diagnoser
        if diagnoser.is_quiet or not compat.is_in_backward():
            return
        if not math.isnan(_native.survey_gradients(optimizer.param_groups).largest):
            return
        parameters = parameters_on(self._tape)
        # Once a weight is bad, this only repeats what was reported then.
        if tensors.any_bad(parameters) or not (anomaly := checker.gradients.gradient_anomaly(parameters_of(optimizer))):
            return
        anomaly.plans[:0] = checker.plans(Sign.INPUT, checker.gradients.passes()[-1:])
        with without_hooks(parameters, ["_post_accumulate_grad_hooks"]):  # they would step in the replay too
            diagnosis = diagnoser.diagnose(anomaly)
        diagnoser.handle(diagnosis, parameters=parameters)

    def finish(self) -> None:
        """Report deferred faults, and optimizer state and buffers that have turned bad since they were last read."""
        for buffer_checks in list(self._diagnoser.buffers):
            buffer_checks.check_rest(self._checker, ending=True)
        if (peers := self._diagnoser.peers) is not None and (deferred := peers.take_deferred()):
            self._diagnoser.handle(deferred, ending=True)
        for optimizer, progress in list(self._diagnoser.optimizers.items()):
            is_checked = progress.steps and not self._diagnoser.is_quiet
            if is_checked and (diagnosis := damage.in_state(self._checker, optimizer, None)):
                self._diagnoser.handle(diagnosis, ending=True, parameters=parameters_of(optimizer))

    def blowing_up(self, optimizer: Optimizer) -> None:
        """Warn that this optimizer's run is diverging."""
        self._diagnoser.optimizers[optimizer].warn(self._diagnoser.handler)

    def drop(self, parameters: list[Tensor]) -> None:
        """Undo the step under way, and leave out every update until the next backward pass."""
        self._checker.gradients.undo_step(parameters)
        self._checker.gradients.dropping = self._tape.alert = True  # the next backward pass ends both
        self.close(counts=False)

    def close(self, *, counts: bool) -> None:
        """End the step. It is added to the count only with `counts`."""
        checker = self._checker
        if self._tape.alert:
            checker.gradients.forget()
            checker.clips.forget()
        self._tape.updated(counts)
        checker.updated(checker.context.steps)

    def defers(self, optimizer: Optimizer) -> bool:
        """Gate a step on a device and return True, or else wait for its gradients."""
        self._gated = self._awaited = None
        first = next((parameter for group in optimizer.param_groups for parameter in group["params"]), None)
        if first is None or not tensors.runs_behind(first):
            self._checker.catch_up()
            return False
        self._gated = self._checker.device.gate(optimizer)
        if self._gated is None:
            self._awaited = self._checker.device.await_gradients(optimizer, self._dropped_with(optimizer))
        return self._gated is not None

    def is_turned_off(self, optimizer: Optimizer) -> bool:
        """Return whether a GradScaler has told this fused optimizer to do nothing."""
        return bool(getattr(optimizer, "found_inf", False)) if self._awaited is None else self._awaited.found_inf

    def check_trial(self, optimizer: Optimizer, last_loss: object) -> None:
        """Diagnose a line search's bad point now. It may step back, but the weights will be gone by then."""
        if (progress := self._diagnoser.optimizers.get(optimizer)) is not None:
            progress.needs_waiting = True
        is_first = self._trial is None and not self._diagnoser.is_quiet
        if is_first and (anomaly := self._checker.gradients.anomaly(parameters_of(optimizer))):
            self._trial = damage.at_trial_point(self._checker, optimizer, anomaly, last_loss)

    def before(self, optimizer: Optimizer) -> bool:
        """Check the gradients that a step is about to use, and return whether it is to be dropped."""
        diagnoser, self._trial = self._diagnoser, None
        with assigned(self, "optimizer", optimizer):
            if diagnoser.handler.is_following:
                follow_up.before_update(diagnoser, parameters_of(optimizer), optimizer)
            if diagnoser.is_quiet:
                if diagnoser.peers is not None:
                    diagnoser.peers.close()
                return False
            awaited = self._awaited
            survey = awaited.survey if awaited else tensors.completed(_native.survey_gradients(optimizer.param_groups))
            progress = diagnoser.optimizers.get(optimizer)
            if progress is None or not progress.follows(len(survey.norms)):
                progress = self._register(optimizer)
            if survey.largest == 0 and self._tape.gradients_written:
                self._checker.clips.wiped(parameters_of(optimizer))
            if (is_dropped := self._is_dropped(optimizer, not math.isnan(survey.largest))) or diagnoser.is_quiet:
                return is_dropped
            self._near_overflow, self._norms = survey.near_overflow, survey.norms
            norms = [math.nan] * len(survey.norms) if self._tape.fused_scaling else survey.norms
            if self._tape.remember_step(progress.history, norms, optimizer.param_groups):
                progress.warn(diagnoser.handler)
            return False

    def _register(self, optimizer: Optimizer) -> OptimizerProgress:
        progress = self._diagnoser.optimizers.setdefault(optimizer, OptimizerProgress())
        parameters = parameters_of(optimizer)
        # A program that makes a new optimizer for each round is still training the same weights.
        for earlier in list(self._diagnoser.recent) if not progress.steps else ():
            if list(map(id, earlier.parameters())) == list(map(id, parameters)):
                progress.history = earlier.history
                progress.training = None if self._diagnoser.has_loaded else earlier.training
        if progress.training is None:
            progress.training, self._diagnoser.has_loaded = self._checker.session.damage.begin_training(), False
        self._diagnoser.recent.append(progress)
        progress.follow(parameters, self._diagnoser)
        self._diagnoser.aggregations.started(progress)
        distributed.met(self._diagnoser, parameters)
        progress.known_bad = {id(p): stats for p in parameters if (stats := tensors.stats_if_bad(p))}
        progress.needs_waiting = _guards_itself(optimizer) or any(stats.nan for stats in progress.known_bad.values())
        self._checker.context.has_optimizer = True
        self._checker.context.follow(optimizer, progress.history, progress.weight_norms)
        return progress

    def _dropped_with(self, optimizer: Optimizer) -> list[Optimizer]:
        """Return the other optimizers under skip, as a step is dropped whole whichever has the bad gradients."""
        return [other for other in self._diagnoser.optimizers if other is not optimizer] if self._tape.skipping else []

    def _is_dropped(self, optimizer: Optimizer, finite: bool) -> bool:
        checker, diagnoser, others = self._checker, self._diagnoser, self._dropped_with(optimizer)
        peers = diagnoser.peers if diagnoser.peers and diagnoser.peers.votes_on(parameters_of(optimizer)) else None
        are_others_finite = not others or (self._awaited is not None and self._awaited.are_others_finite)
        quiet = finite and are_others_finite and not self._tape.alert
        if quiet and not peers:
            return False
        parameters = [parameter for owner in (optimizer, *others) for parameter in parameters_of(owner)]
        dropped = checker.gradients.dropping
        if not dropped:
            anomaly = None if quiet else checker.gradients.anomaly(parameters)
            dropped = self._decide(optimizer, parameters, anomaly, peers)
        if dropped:
            self.drop(parameters)
        return dropped

    def _decide(
        self, optimizer: Optimizer, parameters: list[Tensor], anomaly: Anomaly | None, peers: Peers | None
    ) -> bool:
        checker, diagnoser = self._checker, self._diagnoser
        if anomaly is not None and anomaly.harmless and diagnoser.handler.is_lenient:
            diagnoser.handle(diagnoser.diagnose(anomaly))
            anomaly = None
        is_guarded = anomaly is not None and _guards_itself(optimizer)
        dropped = None if peers is None else peers.drop_together(checker, parameters, None if is_guarded else anomaly)
        if dropped is not None:
            return dropped
        diagnosis = diagnoser.diagnose(anomaly) if anomaly else checker.clips.diagnosis()
        if is_guarded:
            self._trial, diagnosis = diagnosis, None
        return diagnosis is not None and diagnoser.handle(diagnosis, droppable=True)

    def after(self, optimizer: Optimizer) -> None:
        """Check the weights and the state that a step has left, and end it."""
        checker, diagnoser = self._checker, self._diagnoser
        gated, awaited, self._gated, self._awaited, diagnosis = self._gated, self._awaited, None, None, None
        if not diagnoser.is_quiet and (progress := diagnoser.optimizers.get(optimizer)) is not None and progress.steps:
            survey = progress.weight_norms.measure(optimizer.param_groups)
            is_ordinary = awaited is not None and not self._near_overflow and self._trial is None
            if not ((gated or is_ordinary) and checker.device.defers_weights(optimizer, survey, gated or self._norms)):
                diagnosis = self._damage(optimizer, progress, tensors.completed(survey))
        try:
            if diagnosis is not None:
                with assigned(self, "optimizer", optimizer):
                    diagnoser.handle(diagnosis, intact=False)
        finally:
            self._near_overflow, self._trial = False, None
            self.close(counts=True)

    def _damage(self, optimizer: Optimizer, progress: OptimizerProgress, weights: _native.Survey) -> Diagnosis | None:
        checker, diagnosis = self._checker, None
        progress.history.weigh(weights.norms)
        if math.isnan(weights.largest):
            diagnosis = damage.in_weights(checker, optimizer, progress, self._trial, weights.norms)
        if diagnosis is None and self._near_overflow:
            diagnosis = checker.clips.inside_optimizer(parameters_of(optimizer), self._norms)
        if diagnosis is None and (self._near_overflow or progress.weight_norms.is_state_due(progress.steps)):
            progress.weight_norms.state_checked()
            diagnosis = damage.in_state(checker, optimizer, checker.context.steps if self._near_overflow else None)
        return diagnosis
