"""The history of one optimizer's steps, and what it says about a run that blows up."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module

from firstfault import _native
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.policy.handler import FaultHandler
from firstfault._diagnosis.search import run_context
from firstfault._integrations.torch.names import Names, names_within

if TYPE_CHECKING:
    from firstfault._runtime.session import Session


class Progress:
    def __init__(self) -> None:
        self.history = _native.History()
        self.place = Place()  # of the update
        self.known_bad: dict[int, _native.Stats] = {}  # parameters that were not finite before the optimizer had them
        self.needs_waiting = False  # its steps cannot be checked late
        self.made = time.monotonic()
        self.built_at: _native.Stack | None = None  # where the optimizer was made
        self.training: int | None = None  # its number in the session's `DamageLog`
        self.would_stop: bool | None = None  # whether damage is sure to end the run, once that has been asked
        self._parameters: list[weakref.ref[Tensor]] = []

    @property
    def built_place(self) -> Place | None:
        return None if self.built_at is None else Place.of(self.built_at.frames())

    def restart(self) -> None:
        """Forget the steps so far, which led to damage: a later fault is not their doing."""
        self.history, self.training, self._parameters = _native.History(), None, []

    def follow(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = [weakref.ref(each) for each in parameters]
        self.place = Place(Place.here().stack)

    def record(self, session: Session, models: Iterable[Module]) -> None:
        """Keep the history in the run's record."""
        parameters = [each for each in self.parameters() if each is not None]
        with torch._C.DisableTorchFunction():
            session.metadata.attach(self.history, names_within(models, parameters), parameters)

    def let_go(self) -> None:
        self._parameters = []

    def parameters(self) -> list[Tensor | None]:
        return [reference() for reference in self._parameters]

    def follows(self, count: int) -> bool:
        return count == len(self._parameters)

    @property
    def steps(self) -> int:
        return self.history.steps

    def warn(self, session: Session) -> None:
        """For when the history has just said that the run is blowing up."""
        if (found := self._ask()) is not None:
            finding = run_context.blow_up(found, self.place)
            finding.module = found.layer or None
            FaultHandler(session).note(finding)

    def divergence(self, fault: Finding) -> Finding | None:
        """The finding to give in place of this one, if the run was already blowing up."""
        if not self.steps or (found := self._ask()) is None:
            return None
        finding = run_context.as_divergence(found, fault, self.place)
        finding.module = found.layer or None
        return finding

    def _ask(self) -> _native.Divergence | None:
        names = Names()
        return self.history.diverged([(each is not None and names.tensor(each)) or "" for each in self.parameters()])
