"""Losses and gradients. A bad one is only a suspect until the program is about to update its weights with it."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from firstfault import _native
from firstfault._base.findings import kind_of
from firstfault._base.source import Place
from firstfault._integrations.torch import compiler, tensors
from firstfault._integrations.torch.checks.judge import Case, observed
from firstfault._integrations.torch.diagnose.plan import Sign, place_of
from firstfault._integrations.torch.names import Names
from firstfault._native import Entry, Kind

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel

_MOST_UNREAD = 64
_ENDLESS, _MANY = 50, 10


@dataclass
class _Suspect:
    case: Case
    entry: int  # the backward pass
    resets: int  # it is void once the gradients have been zeroed again
    reached: set[int] = field(default_factory=set)  # the parameters that still hold its gradients, if known
    partly_zeroed: bool = False
    spoiled: bool = True  # its gradients were bad as well


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameters_on(tape: _native.Tape, after: int = -1) -> list[Tensor]:
    """Those of the modules that were called lately, and the tensors that are trained without a module."""
    found: dict[int, Tensor] = {}
    entries = tape.entries(after)
    for module in {id(entry.callable): entry.callable for entry in entries if entry.kind is Kind.module}.values():
        found |= {id(each): each for each in (() if module is None else module.parameters())}
    for entry in {id(entry.callable): entry for entry in entries if entry.kind is Kind.compound}.values():
        models = [*compiler.models_of(entry.callable), *(each for each in entry.args or () if isinstance(each, Module))]
        found |= {id(each): each for model in models for each in model.parameters()}
    for entry in entries:
        held = (argument.value for argument in entry.arguments if argument.needs_grad and argument.batch is None)
        found |= {id(each): each for each in held if each is not None and each.is_leaf}
    return list(found.values())


def zero_gradients(parameters: list[Tensor]) -> None:
    """They stay tensors, because the program may yet read them."""
    with torch.no_grad():
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.zero_()


class Gradients:
    def __init__(self, sentinel: Sentinel) -> None:
        self._sentinel, self._tape, self._judge = sentinel, sentinel.tape, sentinel.judge
        self._loss: _Suspect | None = None
        self._accumulated: _Suspect | None = None
        # Reading a loss on a device would make the host wait, so it is read with the gradients.
        self.unread: collections.deque[tuple[Entry, Tensor, int]] = collections.deque(maxlen=_MOST_UNREAD)
        self._discards = (0, 0)  # the epoch, and how many there have been in it
        self._discarded: Case | None = None  # one of them, while they may yet turn out to be the end of the run
        self._checked = -1  # the last backward pass that `accumulated` has seen
        self.was_cut_short = False  # an exception is why no update came
        self.dropping = False  # every update is dropped until the next backward pass
        self.doomed: set[int] = set()  # calls that are already reported, and whose step is to be dropped

    def before_backward(self) -> None:
        self.dropping = False

    def after_backward(self, entry: Entry, root: Tensor) -> None:
        if self._judge.resting:
            return
        if root.numel() == 1 and _native.is_on_host(root):
            self._check_loss(entry, root, self._tape.resets)
        elif root.numel() == 1:
            self.unread.append((entry, root.detach(), self._tape.resets))
            if self._tape.skipping or not (self._sentinel.context.has_optimizer and tensors.runs_behind(root)):
                self._tape.alert = True
        if self.doomed:
            calls = [call.id for plan in self._sentinel.plans(Sign.INPUT, [entry]) for call in plan.calls]
            if not self.doomed.isdisjoint(calls):
                self._tape.alert = self.dropping = True
        if self._tape.skipping and not self._sentinel.context.has_optimizer:
            self._sentinel.by_hand.drop_if_bad()

    def zeroed(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        """Zeroing one model's gradients does not discard a loss that another's are about to use."""
        stood = self._tape.alert and self._standing(self._loss)
        self._tape.gradients_zeroed()
        if stood and (loss := self._loss) is not None:
            loss.reached -= set(map(id, parameters()))
            loss.resets, loss.partly_zeroed = self._tape.resets if loss.reached else loss.resets, True

    @property
    def discards(self) -> int:
        """The bad losses and gradients that the program has seen since its last update."""
        epoch, count = self._discards
        return count if epoch == self._sentinel.context.epoch else 0

    def discarded(self, case: Case | None = None) -> None:
        """The program has seen a bad loss or gradient. Discarding a few steps is healthy, and all of them is not."""
        self._discards = (self._sentinel.context.epoch, 1 + self.discards)
        if self.discards == (_MANY if self._sentinel.context.steps else 1) and not self._tape.scaled:
            self._discarded = case or self.case(parameters_on(self._tape))
            self._tape.alert = True
        if (
            self._discards[1] == _ENDLESS
            and self._judge.may_warn_at("endless")
            and (case := case or self.case(parameters_on(self._tape)))
        ):
            why = f"The program has met {_ENDLESS} bad values since its last update, and may be discarding every step."
            self._judge.warn(self._judge.diagnose(case), why)

    def accumulated(self) -> None:
        """The tape is about to forget the backward passes so far."""
        if not self._judge.resting and self._standing(self._accumulated) is None:
            sentinel, parameters = self._sentinel, parameters_on(self._tape, self._checked)
            on_device = bool(parameters) and tensors.runs_behind(parameters[0])
            if not on_device or not sentinel.device.puts_off_accumulation(parameters):
                sentinel.settle()
                self.check_accumulated(parameters)
        passes = [entry.id for entry in self._tape.entries(self._checked) if entry.kind is Kind.backward]
        self._checked = max(passes, default=self._checked)
        self._tape.release_backward_passes()

    def check_accumulated(self, parameters: list[Tensor]) -> None:
        self._read_losses()
        if self._standing(self._accumulated) is None and (case := self.gradient_case(parameters)) is not None:
            self._accumulated = _Suspect(case, -1, self._tape.resets)

    def take_unread(self) -> list[tuple[Entry, Tensor, int]]:
        unread = list(self.unread)
        self.unread.clear()
        return unread

    def bad_loss(self) -> Case | None:
        self._read_losses()
        return self._standing(self._loss)

    def case(self, parameters: list[Tensor]) -> Case | None:
        """The first thing that is wrong with the step that these parameters are about to take."""
        loss = self.bad_loss()
        if (gradient := self.gradient_case(parameters)) is not None:
            return self._standing(self._accumulated) or gradient
        if (suspect := self._loss) is None or (
            suspect.partly_zeroed and suspect.reached.isdisjoint(map(id, parameters))
        ):
            return None
        if loss is not None and (suspect.spoiled or any(each._backward_hooks for each in parameters)):
            if self._judge.may_warn_at(loss.seen.location):
                self._judge.warn(
                    self._judge.diagnose(loss), "The loss is not finite, but the program mended its gradients."
                )
            return None
        return loss and dataclasses.replace(loss, harmless=True)

    def gradient_case(self, parameters: list[Tensor]) -> Case | None:
        norms = tensors.survey(each.grad for each in parameters).norms
        bad = [each for each, norm in zip(parameters, norms, strict=True) if math.isnan(norm)]
        if not bad:
            return None
        passes = self.passes()
        writes = [entry for entry in self._tape.entries() if entry.pinned and entry.kind is not Kind.backward]
        loss, spoiled = self._standing(self._loss), self._loss.entry if self._loss else -1
        alternatives = [[entry] for entry in passes if loss is None or entry.id < spoiled]
        plans = self._sentinel.plans(Sign.GRADIENT, *alternatives)
        together = self._sentinel.plans(Sign.GRADIENT, passes + writes) if writes or len(passes) > 1 else []
        for plan in plans + together:
            plan.suspects, plan.parameters = bad, parameters
        if loss is not None:
            return Case(loss.seen, loss.ending, [*plans, *loss.plans, *together], loss.symptoms)

        gradients = [each.grad for each in bad if each.grad is not None]
        stats, name = tensors.stats_of(gradients[-1]), Names().parameter(bad[-1])
        place = place_of(passes[-1]) if passes and passes[-1].pinned else Place.here()
        what = f"{len(bad)} of {len(parameters)} gradients are not finite; in that of {name}, {tensors.label(stats)}."
        seen = observed(what, kind_of(stats), "backward", place, self._sentinel.context.steps)
        return Case(seen, "gradient", plans + together, gradients)

    def case_of_another_rank(self, parameters: list[Tensor]) -> Case:
        """This rank's shards are finite, but its batch may have spoiled another's."""
        passes = self.passes()
        plans = self._sentinel.plans(Sign.GRADIENT, *([entry] for entry in passes))
        for plan in plans:
            plan.parameters = parameters
        place = place_of(passes[-1]) if passes else Place.here()
        what = "Another rank's gradients are not finite."
        return Case(observed(what, "nan", "optimizer", place, self._sentinel.context.steps), "gradient", plans)

    def passes(self) -> list[Entry]:
        """The backward passes behind the gradients."""
        every = [entry for entry in self._tape.entries() if entry.kind is Kind.backward]
        passes = [entry for entry in every if entry.pinned]
        # With several optimizers, one backward pass serves them all, and the first update has released it.
        return [entry for entry in passes if not entry.cleared] or passes or every[-1:]

    def forget(self) -> None:
        self._loss = self._accumulated = self._discarded = None
        self.unread.clear()
        self.doomed.clear()
        self._tape.alert = self.dropping

    def finish(self) -> None:
        """Judge the bad values that no update has used. If there never was an update, that is a fault."""
        context, discarded = (
            self._sentinel.context,
            self._discarded if self.discards and not self.was_cut_short else None,
        )
        case = discarded or self.bad_loss()
        is_unused = context.has_optimizer and not (context.steps or self._tape.scaled or self.was_cut_short)
        if case is None and is_unused:
            case = self.gradient_case(parameters_on(self._tape))
        if case is None or self._sentinel.session.damage.open:
            return
        if context.steps and discarded:
            why = f"The program met {self.discards} bad values after its last update, and made no more."
            self._judge.warn(self._judge.diagnose(case), why)
        elif context.steps:
            self._judge.warn(self._judge.diagnose(case), "The last loss was not finite, and no update used it.")
        else:
            self._judge.convict(self._judge.diagnose(dataclasses.replace(case, harmless=False)), ending=True)

    def _read_losses(self) -> None:
        while self.unread:
            self._check_loss(*self.unread.popleft(), late=True)

    def _check_loss(self, entry: Entry, loss: Tensor, resets: int, late: bool = False) -> None:
        earlier = self._loss is not None and self._standing(self._loss) and not self._loss.partly_zeroed
        if resets != self._tape.resets or earlier or (stats := tensors.stats_if_bad(loss)) is None:
            return
        what = f"The loss is {'NaN' if stats.nan else 'infinite'}."
        seen = observed(what, kind_of(stats), "forward", place_of(entry), entry.step)
        case = Case(seen, "loss", self._sentinel.plans(Sign.INPUT, [entry]), [loss.detach()])
        held = [each.value for plan in case.plans for each in plan.held() if each.needs_grad]
        owned = [each for plan in case.plans for module in plan.modules() for each in module.parameters()]
        reached = [each for each in (*held, *owned) if each is not None and each.is_leaf and each.grad is not None]
        spoiled = math.isnan(tensors.survey(each.grad for each in reached).largest)
        spoiled = spoiled or (late and self._spoils(entry, reached))
        self._loss = _Suspect(case, entry.id, resets, set(map(id, reached)), spoiled=spoiled)
        self._tape.alert = True

    def _spoils(self, backward: Entry, parameters: list[Tensor]) -> bool:
        """By the time that a loss on a device is read, the program may have mended its gradients."""
        from firstfault._integrations.torch.diagnose.replay import gradient_norms

        for plan in self._sentinel.plans(Sign.GRADIENT, [backward]):
            plan.suspects = plan.parameters = parameters
            if (norms := self._judge.apart(functools.partial(gradient_norms, plan)).result) is not None:
                return math.isnan(sum(norms))
        return self._tape.gradients_written

    def _standing(self, suspect: _Suspect | None) -> Case | None:
        return suspect.case if suspect is not None and suspect.resets == self._tape.resets else None
