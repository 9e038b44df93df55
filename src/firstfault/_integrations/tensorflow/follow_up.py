"""Follows the models that a program was left to repair, and tells the fault handler what becomes of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from firstfault._integrations.tensorflow import tensors
from firstfault._integrations.tensorflow.tape import Tape
from firstfault._integrations.tensorflow.variables import Variable

if TYPE_CHECKING:
    from firstfault._diagnosis.policy.handler import FaultHandler


class DamagedModel:
    def __init__(self, variables: Iterable[Variable], step: int, *, needs_load: bool) -> None:
        self.variables = set(variables)
        self.needs_load = needs_load  # its values are finite, so they cannot show that it has been repaired
        self.step = step  # the last that was told of

    def is_repaired(self) -> bool:
        alive = [(each, handle) for each in self.variables if (handle := each.handle()) is not None]
        is_whole = len(alive) == len(self.variables) > 0 and not self.needs_load
        return is_whole and not _any_invalid((each, each.read(handle)) for each, handle in alive)


def at_update(handler: FaultHandler, tape: Tape) -> None:
    """Tell the handler whether the model was sound before this update. It may stop the run."""
    known = next((e for e in handler.damages(DamagedModel) if not e.model.variables.isdisjoint(tape.sources)), None)
    is_sound = not _any_invalid(tape.before.items())
    if known is None:
        if is_sound or not (handler.session.damage.is_muted and handler.copied()):
            handler.sound_step()
    elif is_sound and not known.model.needs_load:
        handler.sound_step(known)
    else:
        steps, known.model.step = tape.number - known.model.step, tape.number
        handler.damaged_step(known, max(steps, 1))


def _any_invalid(values: Iterable[tuple[Variable, Any]]) -> bool:
    """A weight of -inf may be a mask, and a variable of no known part may be a metric."""
    parts = ((each, value) for each, value in values if each.is_parameter or each.squares or each.is_statistic)
    found = ((each, tensors.stats_of(value)) for each, value in parts if each.is_float)
    return any(s.nan or s.inf > s.negative_inf or (each.squares and s.min < 0) for each, s in found)
