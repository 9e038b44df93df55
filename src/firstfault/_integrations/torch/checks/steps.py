"""An optimizer's step that the tape found out of the ordinary: checks before it, and of what it leaves behind."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from firstfault import _native
from firstfault._diagnosis.policy.nan_tests import tests_for_nan
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.checks import damage
from firstfault._integrations.torch.checks.gradients import parameters_of, zero_gradients
from firstfault._integrations.torch.checks.judge import Case, Verdict
from firstfault._integrations.torch.checks.progress import Progress

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel
    from firstfault._integrations.torch.device.update import Update
    from firstfault._integrations.torch.distributed.peers import Peers


class _Dropped(BaseException):
    """Leaves an optimizer's step from inside its closure, with the loss."""


def _guards_itself(optimizer: Optimizer) -> bool:
    """Its own `step` looks for NaN, so only the weights that it leaves can tell whether it let one through."""
    code = getattr(inspect.unwrap(type(optimizer).step), "__code__", None)
    inner = [each for each in getattr(code, "co_consts", ()) if inspect.iscode(each)]
    return code is not None and tests_for_nan((each, 0, {}) for each in (code, *inner))


class Steps:
    def __init__(self, sentinel: Sentinel) -> None:
        self._sentinel, self._tape, self._judge = sentinel, sentinel.tape, sentinel.judge
        self._near_overflow = False
        self._norms: list[float] = []
        self._trial: Verdict | None = None
        self._late: Update | None = None  # the check of the step under way, if it is to be read late
        self.optimizer: Optimizer | None = None  # the one whose step is being checked

    def step(self, step: Callable[..., Any], given: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sentinel, optimizer, args = self._sentinel, given[0], given[1:]
        if sentinel.session.stopped:
            sentinel.session.insist()
        closure = kwargs.get("closure", args[0] if args else None)
        if callable(closure):
            watched = self._watched(closure, optimizer)
            args, kwargs = (
                (args, {**kwargs, "closure": watched}) if "closure" in kwargs else ((watched, *args[1:]), kwargs)
            )
        elif sentinel.safely(self._puts_off, optimizer):
            pass
        elif (found_inf := getattr(optimizer, "found_inf", None)) is not None and found_inf:
            return step(optimizer, *args, **kwargs)  # a fused optimizer, told by its GradScaler to do nothing
        elif sentinel.safely(self._before, optimizer):
            return None
        try:
            result = step(optimizer, *args, **kwargs)
        except _Dropped as dropped:
            return dropped.args[0]
        finally:
            if (late := self._late) is not None:
                self._late = None
                late.remove_gate()
        if late is None:
            sentinel.safely(self.after, optimizer)
        else:
            sentinel.safely(self._after_late, late)
        return result

    def finish(self) -> None:
        if (peers := self._judge.peers) is not None and (deferred := peers.take_deferred()):
            self._judge.convict(deferred, ending=True)
        for optimizer, progress in list(self._judge.optimizers.items()):
            if (
                progress.steps
                and not self._judge.resting
                and (verdict := damage.in_state(self._sentinel, optimizer, None))
            ):
                self._judge.convict(verdict, ending=True, parameters=parameters_of(optimizer))

    def blowing_up(self, optimizer: Optimizer) -> None:
        self._judge.optimizers[optimizer].warn(self._sentinel.session)

    def drop(self, parameters: list[Tensor]) -> None:
        zero_gradients(parameters)
        for watch in self._judge.buffers:
            watch.restore()
        self._sentinel.gradients.dropping = self._tape.alert = True  # the next backward pass ends both
        self.close(counts=False)

    def close(self, *, counts: bool) -> None:
        sentinel = self._sentinel
        if self._tape.alert:
            sentinel.gradients.forget()
            sentinel.clips.forget()
        self._tape.updated(counts)
        sentinel.updated(sentinel.context.steps)

    def _watched(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        evaluations, last_loss = 0, None

        def watched(*args: Any, **kwargs: Any) -> Any:
            nonlocal evaluations, last_loss
            evaluations += 1
            if evaluations > 1:
                self._tape.release_backward_passes()
            self._tape.resume()
            try:
                loss = closure(*args, **kwargs)
            finally:
                self._tape.pause()
            if evaluations > 1:
                self._sentinel.safely(self._check_trial, optimizer, last_loss)
            elif not self._sentinel.safely(self._puts_off, optimizer) and self._sentinel.safely(
                self._before, optimizer
            ):
                raise _Dropped(loss)
            last_loss = loss.detach() if isinstance(loss, Tensor) else loss
            return loss

        return watched

    def _puts_off(self, optimizer: Optimizer) -> bool:
        first = next((each for group in optimizer.param_groups for each in group["params"]), None)
        if first is None or not tensors.runs_behind(first):
            self._sentinel.catch_up()
            return False
        self._late = self._sentinel.device.begin_update(optimizer)
        return self._late is not None

    def _after_late(self, update: Update) -> None:
        self._sentinel.device.end_update(update)
        self.close(counts=True)

    def _check_trial(self, optimizer: Optimizer, last_loss: object) -> None:
        """A line search may step back from a bad point, but the weights that gave it will be gone by then."""
        if (progress := self._judge.optimizers.get(optimizer)) is not None:
            progress.needs_waiting = True
        if self._trial is None and not self._judge.resting:
            case = self._sentinel.gradients.case(parameters_of(optimizer))
            self._trial = None if case is None else damage.at_trial_point(self._sentinel, optimizer, case, last_loss)

    @contextlib.contextmanager
    def checking(self, optimizer: Optimizer) -> Iterator[None]:
        """Mark the faults inside as those of this optimizer's model."""
        outer, self.optimizer = self.optimizer, optimizer
        try:
            yield
        finally:
            self.optimizer = outer

    def _before(self, optimizer: Optimizer) -> bool:
        """True if the step is to be dropped."""
        with self.checking(optimizer):
            return self._check_before(optimizer)

    def _check_before(self, optimizer: Optimizer) -> bool:
        sentinel, judge = self._sentinel, self._judge
        self._trial = None
        judge.follow_up(parameters_of(optimizer), optimizer)
        if judge.resting:
            if judge.peers is not None:
                judge.peers.rest()
            return False
        survey = tensors.completed(_native.survey_groups(optimizer.param_groups, True))
        progress = judge.optimizers.get(optimizer)
        if progress is None or not progress.follows(len(survey.norms)):
            progress = self._meet(optimizer)
        finite = not math.isnan(survey.largest)
        if survey.largest == 0 and self._tape.gradients_written:
            sentinel.clips.wiped(parameters_of(optimizer))
        if self._is_dropped(optimizer, finite):
            return True
        if judge.resting:
            return False
        self._near_overflow, self._norms = survey.near_overflow, survey.norms
        norms = [math.nan] * len(survey.norms) if self._tape.fused_scaling else survey.norms
        if self._tape.remember_step(progress.history, norms, optimizer.param_groups):
            progress.warn(sentinel.session)
        return False

    def _meet(self, optimizer: Optimizer) -> Progress:
        progress = self._judge.optimizers.setdefault(optimizer, Progress())
        parameters = parameters_of(optimizer)
        # A program that makes a new optimizer for each round is still training the same weights.
        for earlier in list(self._judge.recent) if not progress.steps else ():
            if list(map(id, earlier.parameters())) == list(map(id, parameters)):
                progress.history = earlier.history
                progress.training = None if self._judge.has_loaded else earlier.training
        if progress.training is None:
            progress.training, self._judge.has_loaded = self._sentinel.session.damage.begin_training(), False
        self._judge.recent.append(progress)
        progress.follow(parameters)
        progress.record(self._sentinel.session, self._judge.models.values())
        self._judge.landmarks.add(self._sentinel.context.steps)
        self._judge.aggregations.started(progress)
        progress.known_bad = {id(each): stats for each in parameters if (stats := tensors.stats_if_bad(each))}
        progress.needs_waiting = _guards_itself(optimizer) or any(each.nan for each in progress.known_bad.values())
        self._sentinel.context.has_optimizer = True
        self._sentinel.context.follow(optimizer, progress.history)
        return progress

    def _is_dropped(self, optimizer: Optimizer, finite: bool) -> bool:
        sentinel, judge = self._sentinel, self._judge
        # A step is dropped whole: also by an optimizer that comes before the one whose gradients are bad.
        others = [each for each in judge.optimizers if each is not optimizer] if self._tape.skipping else []
        peers = judge.peers if judge.peers and judge.peers.votes_on(parameters_of(optimizer)) else None
        quiet = finite and not others and not self._tape.alert
        if quiet and not peers:
            return False
        parameters = [parameter for each in (optimizer, *others) for parameter in parameters_of(each)]
        dropped = sentinel.gradients.dropping
        if not dropped:
            case = None if quiet else sentinel.gradients.case(parameters)
            dropped = self._settle(optimizer, parameters, case, peers)
        if dropped:
            self.drop(parameters)
        return dropped

    def _settle(self, optimizer: Optimizer, parameters: list[Tensor], case: Case | None, peers: Peers | None) -> bool:
        sentinel, judge = self._sentinel, self._judge
        if case is not None and case.harmless and judge.handler.is_lenient:
            judge.convict(judge.diagnose(case))
            case = None
        is_guarded = case is not None and _guards_itself(optimizer)
        if peers is not None:
            from firstfault._integrations.torch.distributed import updates

            if (dropped := updates.is_dropped(sentinel, peers, parameters, None if is_guarded else case)) is not None:
                return dropped
        verdict = judge.diagnose(case) if case else sentinel.clips.verdict()
        if is_guarded:
            self._trial, verdict = verdict, None
        return verdict is not None and judge.convict(verdict, droppable=True)

    def after(self, optimizer: Optimizer) -> None:
        sentinel, judge = self._sentinel, self._judge
        verdict = None
        if not judge.resting and (progress := judge.optimizers.get(optimizer)) is not None and progress.steps:
            survey = tensors.completed(_native.survey_groups(optimizer.param_groups, False))
            progress.history.weigh(survey.norms)
            if math.isnan(survey.largest):
                verdict = damage.in_weights(sentinel, optimizer, progress, self._trial)
            if verdict is None and self._near_overflow:
                verdict = sentinel.clips.inside_optimizer(parameters_of(optimizer), self._norms)
            if verdict is None and (self._near_overflow or progress.steps % _native.Tape.STATE_PERIOD == 1):
                verdict = damage.in_state(sentinel, optimizer, sentinel.context.steps if self._near_overflow else None)
        try:
            if verdict is not None:
                with self.checking(optimizer):
                    judge.convict(verdict, intact=False)
        finally:
            self._near_overflow, self._trial = False, None
            self.close(counts=True)
