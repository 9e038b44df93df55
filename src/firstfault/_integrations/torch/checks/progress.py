"""Keeps the history of each optimizer's steps, and reads a divergence from it."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from firstfault import _native
from firstfault._base import debug
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.policy.handler import FaultHandler
from firstfault._diagnosis.search import run_context
from firstfault._integrations.torch import compat
from firstfault._integrations.torch.names import Names, names_within

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.diagnoser import Diagnoser


class OptimizerProgress:
    """Holds what is known of one optimizer, or of the updates by hand. It keeps no parameter alive."""

    def __init__(self) -> None:
        self.history = _native.History()
        self.weight_norms = _native.WeightNorms()
        self.place = Place()  # of the update
        self.known_bad: dict[int, _native.Stats] = {}  # parameters that were not finite before the optimizer had them
        self.needs_waiting = False  # its steps cannot be checked late
        self.made = time.monotonic()
        self.built_at: _native.Stack | None = None  # where the optimizer was made
        self.training: int | None = None  # its number in the session's `DamageLog`
        self.would_stop: bool | None = None  # whether damage is sure to end the run, once that has been asked
        self.references: list[weakref.ref[Tensor]] = []  # to the parameters; the tape reads them by name

    @property
    def built_place(self) -> Place | None:
        """Return where the optimizer was made."""
        return None if self.built_at is None else Place.of(self.built_at.frames())

    def restart(self) -> None:
        """Forget the steps so far, which led to damage: a later fault is not their doing."""
        self.history, self.training, self.references = _native.History(), None, []

    def follow(self, parameters: list[Tensor], diagnoser: Diagnoser) -> None:
        """Take these as the parameters and this as the place of the update, and keep the history in the event log."""
        self.references = [weakref.ref(parameter) for parameter in parameters]
        self.place = Place(Place.here().stack)
        with compat.DisableTorchFunction():
            names = names_within(diagnoser.models.values(), parameters)
            diagnoser.session.metadata.attach(self.history, names, parameters)
            with debug.tolerate():  # without the checksums, frozen weights are saved like any others
                diagnoser.frozen.note(diagnoser.models.values())
        diagnoser.loop_contexts.add(diagnoser.context.steps)

    def release(self) -> None:
        """Drop the references to the parameters."""
        self.references = []

    def parameters(self) -> list[Tensor | None]:
        """Return the parameters, with None for each that has been freed."""
        return [reference() for reference in self.references]

    def follows(self, count: int) -> bool:
        """Return whether it has this many parameters."""
        return count == len(self.references)

    @property
    def steps(self) -> int:
        """Count the steps in the history."""
        return self.history.steps

    def warn(self, handler: FaultHandler) -> None:
        """Report that the history shows the run to be diverging."""
        if (found := self._ask()) is not None:
            finding = run_context.blow_up(found, self.place)
            finding.module = found.layer or None
            handler.note(finding)

    def divergence(self, fault: Finding) -> Finding | None:
        """Return the finding to give in place of this one, if the run was already diverging."""
        if not self.steps or (found := self._ask()) is None:
            return None
        finding = run_context.as_divergence(found, fault, self.place)
        finding.module = found.layer or None
        return finding

    def _ask(self) -> _native.Divergence | None:
        names = Names()
        return self.history.diverged([(p is not None and names.tensor(p)) or "" for p in self.parameters()])


class Models(weakref.WeakValueDictionary[int, Module]):
    """Holds the modules that have been called, by id. One thread can walk it while another adds to it."""

    def values(self) -> Iterator[Module]:  # type: ignore[override]
        """Return the modules that are still alive."""
        return iter([model for reference in self.valuerefs() if (model := reference()) is not None])


class Optimizers(weakref.WeakKeyDictionary[Optimizer, OptimizerProgress]):
    """Holds the progress of each optimizer. One thread can walk it while another adds to it."""

    def __iter__(self) -> Iterator[Optimizer]:
        return iter([optimizer for reference in self.keyrefs() if (optimizer := reference()) is not None])

    def values(self) -> Iterator[OptimizerProgress]:  # type: ignore[override]
        """Return the progress of the optimizers that are still alive."""
        return iter([progress for optimizer in self if (progress := self.get(optimizer)) is not None])
