"""Checks losses and gradients. A bad one is a fault only once the program is about to update its weights with it."""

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
from firstfault._base.catalogue import Message
from firstfault._base.findings import kind_of, label
from firstfault._base.source import Place
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import compiler, tensors
from firstfault._integrations.torch.checks.diagnoser import Anomaly
from firstfault._integrations.torch.diagnose.plan import Sign, place_of
from firstfault._integrations.torch.names import Names
from firstfault._native import Entry, Kind

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_MOST_UNREAD = 64
_ENDLESS, _MANY = 50, 10


@dataclass
class _Suspect:
    """A bad loss or gradient that no update has used yet."""

    anomaly: Anomaly
    entry: int  # the backward pass
    resets: int  # it is void once the gradients have been zeroed again
    reached: set[int] = field(default_factory=set)  # the parameters that still hold its gradients, if known
    partly_zeroed: bool = False
    has_bad_gradients: bool = True  # its gradients were bad as well


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters in all of an optimizer's groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameters_on(tape: _native.Tape, after: int = -1) -> list[Tensor]:
    """Return the parameters of the modules on the tape, and the tensors that are trained without a module."""
    found: dict[int, Tensor] = {}
    entries = tape.entries(after)
    for module in {id(entry.callable): entry.callable for entry in entries if entry.kind is Kind.module}.values():
        found |= {id(parameter): parameter for parameter in (() if module is None else module.parameters())}
    for entry in {id(entry.callable): entry for entry in entries if entry.kind is Kind.compound}.values():
        models = [*compiler.models_of(entry.callable), *(arg for arg in entry.args or () if isinstance(arg, Module))]
        found |= {id(parameter): parameter for model in models for parameter in model.parameters()}
    for entry in entries:
        held = (argument.value for argument in entry.arguments if argument.needs_grad and argument.batch is None)
        found |= {id(tensor): tensor for tensor in held if tensor is not None and tensor.is_leaf}
    return list(found.values())


class GradientChecks:
    """Follows one thread's losses and gradients from the backward pass to the update."""

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker, self._tape, self._diagnoser = checker, checker.tape, checker.diagnoser
        self._loss: _Suspect | None = None
        self._accumulated: _Suspect | None = None
        # Reading a loss on a device would make the host wait, so it is read with the gradients.
        self.unread: collections.deque[tuple[Entry, Tensor, int]] = collections.deque(maxlen=_MOST_UNREAD)
        self._discards = (0, 0)  # the epoch, and how many there have been in it
        self._discarded: Anomaly | None = None  # one of them, while they may yet turn out to be the end of the run
        self._checked = -1  # the last backward pass that `accumulated` has seen
        self.was_cut_short = False  # an exception is why no update came
        self.dropping = False  # every update is dropped until the next backward pass
        self.dropped_calls: set[int] = set()  # calls that are already reported, and whose step is to be dropped

    def before_backward(self) -> None:
        """Stop dropping updates, as a new step begins."""
        self.dropping = False

    def after_backward(self, entry: Entry, root: Tensor) -> None:
        """Check the loss of a backward pass, or keep it for later if it is on a device."""
        if self._diagnoser.is_quiet:
            return
        if root.numel() == 1 and _native.is_on_host(root):
            self._check_loss(entry, root, self._tape.resets)
        elif root.numel() == 1 and (values := tensors.values_of(root)) is not None:
            self.unread.append((entry, values.sum(), self._tape.resets))  # a copy: a CUDA graph reuses its outputs
            if not (self._checker.context.has_optimizer and tensors.runs_behind(root)):
                self._tape.alert = True
        self.drop_if_reported([entry])
        if self._tape.skipping and not self._checker.context.has_optimizer:
            self._checker.by_hand.drop_if_bad()

    def drop_if_reported(self, passes: list[Entry]) -> None:
        """Drop the step if these backward passes go through a call that has been reported."""
        if self.dropped_calls:
            calls = [call.id for plan in self._checker.plans(Sign.INPUT, passes) for call in plan.calls]
            if not self.dropped_calls.isdisjoint(calls):
                self._tape.alert = self.dropping = True

    def zeroed(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        """Note zeroed gradients. That does not discard a loss that another model's are about to use."""
        stood = self._tape.alert and self._pending(self._loss)
        self._tape.gradients_zeroed()
        if stood and (loss := self._loss) is not None:
            loss.reached -= set(map(id, parameters()))
            loss.resets, loss.partly_zeroed = self._tape.resets if loss.reached else loss.resets, True

    def undo_step(self, parameters: list[Tensor]) -> None:
        """Zero the gradients, which stay tensors as the program may yet read them, and put the buffers back."""
        with torch.no_grad():
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.zero_()
        for buffer_checks in self._diagnoser.buffers:
            buffer_checks.restore()

    @property
    def discards(self) -> int:
        """Count the bad losses and gradients that the program has seen since its last update."""
        epoch, count = self._discards
        return count if epoch == self._checker.context.epoch else 0

    def discarded(self, anomaly: Anomaly | None = None) -> None:
        """Note that the program has seen a bad loss or gradient, and warn if it discards step after step."""
        self._discards = (self._checker.context.epoch, 1 + self.discards)
        if self.discards == (_MANY if self._checker.context.steps else 1) and not self._tape.scaled:
            self._discarded = anomaly or self.anomaly(parameters_on(self._tape))
            self._tape.alert = True
        is_endless = self._discards[1] == _ENDLESS and self._diagnoser.may_warn_at("endless")
        if is_endless and (anomaly := anomaly or self.anomaly(parameters_on(self._tape))):
            why = f"The program has met {_ENDLESS} bad values since its last update, and may be discarding every step."
            self._diagnoser.warn(self._diagnoser.diagnose(anomaly), why)

    def accumulated(self) -> None:
        """Check the gradients so far, before the tape forgets the backward passes that made them."""
        if not self._diagnoser.is_quiet and self._pending(self._accumulated) is None:
            checker, parameters = self._checker, parameters_on(self._tape, self._checked)
            on_device = bool(parameters) and tensors.runs_behind(parameters[0])
            if not on_device or not checker.device.defers_accumulation(parameters):
                checker.flush()
                self.check_accumulated(parameters)
        passes = [entry.id for entry in self._tape.entries(self._checked) if entry.kind is Kind.backward]
        self._checked = max(passes, default=self._checked)
        self._tape.release_backward_passes()

    def check_accumulated(self, parameters: list[Tensor]) -> None:
        """Keep the first bad one of the accumulated gradients for the update."""
        self._read_losses()
        if self._pending(self._accumulated) is None and (anomaly := self.gradient_anomaly(parameters)) is not None:
            self._accumulated = _Suspect(anomaly, -1, self._tape.resets)

    def take_unread(self) -> list[tuple[Entry, Tensor, int]]:
        """Remove and return the losses that are still on their device."""
        unread = list(self.unread)
        self.unread.clear()
        return unread

    def bad_loss(self) -> Anomaly | None:
        """Return the bad loss whose gradients have not been zeroed, if there is one."""
        self._read_losses()
        return self._pending(self._loss)

    def anomaly(self, parameters: list[Tensor]) -> Anomaly | None:
        """Return the first thing that is wrong with the step that these parameters are about to take."""
        loss = self.bad_loss()
        if (gradient := self.gradient_anomaly(parameters)) is not None:
            return self._pending(self._accumulated) or gradient
        suspect = self._loss
        if suspect is None or (suspect.partly_zeroed and suspect.reached.isdisjoint(map(id, parameters))):
            return None
        if loss is not None and (suspect.has_bad_gradients or any(p._backward_hooks for p in parameters)):
            if self._diagnoser.may_warn_at(loss.seen.location):
                why = "The loss is not finite, but the program made its gradients finite."
                self._diagnoser.warn(self._diagnoser.diagnose(loss), why)
            return None
        return loss and dataclasses.replace(loss, harmless=True)

    def gradient_anomaly(self, parameters: list[Tensor]) -> Anomaly | None:
        """Return what is wrong with these parameters' gradients, if any is not finite."""
        norms = tensors.survey(parameter.grad for parameter in parameters).norms
        bad = [parameter for parameter, norm in zip(parameters, norms, strict=True) if math.isnan(norm)]
        if not bad:
            return None
        passes = self.passes()
        writes = [entry for entry in self._tape.entries() if entry.pinned and entry.kind is not Kind.backward]
        loss, bad_pass = self._pending(self._loss), self._loss.entry if self._loss else -1
        make_plans = functools.partial(self._checker.plans, Sign.GRADIENT, suspects=bad, parameters=parameters)
        plans = make_plans(*([entry] for entry in passes if loss is None or entry.id < bad_pass))
        together = make_plans(passes + writes) if writes or len(passes) > 1 else []
        if loss is not None:
            return Anomaly(loss.seen, loss.ending, [*plans, *loss.plans, *together], loss.symptoms)

        gradients = [parameter.grad for parameter in bad if parameter.grad is not None]
        stats, name = tensors.stats_of(gradients[-1]), Names().parameter(bad[-1])
        place = place_of(passes[-1]) if passes and passes[-1].pinned else Place.here()
        what = Message("torch.bad_gradients", bad=len(bad), total=len(parameters), name=name, label=label(stats))
        seen = finding_of(what, kind_of(stats), "observed", place, phase="backward", step=self._checker.context.steps)
        return Anomaly(seen, "gradient", plans + together, gradients)

    def anomaly_of_another_rank(self, parameters: list[Tensor]) -> Anomaly:
        """Return an anomaly for a rank whose shards are finite, as its batch may have spoiled another's."""
        passes = self.passes()
        plans = self._checker.plans(Sign.GRADIENT, *([entry] for entry in passes), parameters=parameters)
        place = place_of(passes[-1]) if passes else Place.here()
        what, step = Message("torch.other_rank"), self._checker.context.steps
        return Anomaly(finding_of(what, "nan", "observed", place, phase="optimizer", step=step), "gradient", plans)

    def passes(self) -> list[Entry]:
        """Return the backward passes behind the gradients."""
        every = [entry for entry in self._tape.entries() if entry.kind is Kind.backward]
        passes = [entry for entry in every if entry.pinned]
        # With several optimizers, one backward pass serves them all, and the first update has released it.
        return [entry for entry in passes if not entry.cleared] or passes or every[-1:]

    def forget(self) -> None:
        """Drop all that is known of the step, which is over."""
        self._loss = self._accumulated = self._discarded = None
        self.unread.clear()
        self.dropped_calls.clear()
        self._tape.alert = self.dropping

    def finish(self) -> None:
        """Report the bad values that no update has used. If there never was an update, that is a fault."""
        context = self._checker.context
        discarded = self._discarded if self.discards and not self.was_cut_short else None
        anomaly = discarded or self.bad_loss()
        is_unused = context.has_optimizer and not (context.steps or self._tape.scaled or self.was_cut_short)
        if anomaly is None and is_unused:
            anomaly = self.gradient_anomaly(parameters_on(self._tape))
        if anomaly is None or self._checker.session.damage.open:
            return
        if context.steps:
            many = f"The program met {self.discards} bad values after its last update, and made no more."
            why = many if discarded else "The last loss was not finite, and no update used it."
            self._diagnoser.warn(self._diagnoser.diagnose(anomaly), why)
        else:
            self._diagnoser.handle(self._diagnoser.diagnose(dataclasses.replace(anomaly, harmless=False)), ending=True)

    def _read_losses(self) -> None:
        while self.unread:
            self._check_loss(*self.unread.popleft(), late=True)

    def _check_loss(self, entry: Entry, loss: Tensor, resets: int, late: bool = False) -> None:
        earlier = self._loss is not None and self._pending(self._loss) and not self._loss.partly_zeroed
        if resets != self._tape.resets or earlier or (stats := tensors.stats_if_bad(loss)) is None:
            return
        what = Message("torch.bad_loss", is_nan=bool(stats.nan))
        seen = finding_of(what, kind_of(stats), "observed", place_of(entry), phase="forward", step=entry.step)
        anomaly = Anomaly(seen, "loss", self._checker.plans(Sign.INPUT, [entry]), [loss.detach()])
        held = [given.value for plan in anomaly.plans for given in plan.held() if given.needs_grad]
        owned = [p for plan in anomaly.plans for module in plan.modules() for p in module.parameters()]
        reached = [p for p in (*held, *owned) if p is not None and p.is_leaf and p.grad is not None]
        has_bad_gradients = math.isnan(tensors.survey(p.grad for p in reached).largest)
        if late and not has_bad_gradients:  # the program may have rewritten them before the loss was read
            norms = self._checker.replayed_norms([entry], reached)
            has_bad_gradients = self._tape.gradients_written if norms is None else math.isnan(sum(norms))
        self._loss = _Suspect(anomaly, entry.id, resets, set(map(id, reached)), has_bad_gradients=has_bad_gradients)
        self._tape.alert = True

    def _pending(self, suspect: _Suspect | None) -> Anomaly | None:
        return suspect.anomaly if suspect is not None and suspect.resets == self._tape.resets else None
