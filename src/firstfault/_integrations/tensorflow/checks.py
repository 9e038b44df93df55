"""Says what is wrong with the variables that a step has written."""

from __future__ import annotations

import math
from dataclasses import dataclass

from firstfault import _native
from firstfault._integrations.tensorflow import tensors
from firstfault._integrations.tensorflow.tape import Tape
from firstfault._integrations.tensorflow.variables import Variable
from firstfault._native import Explanation, Stats

_URGENCY = ("parameter", "loss", "statistic", "optimizer", "other")


@dataclass
class Symptom:
    role: str  # as in _URGENCY. Any other variable may be a metric, and is blamed only if it spoils a later step
    variable: Variable | None
    stats: Stats
    inherited: bool = False  # it was bad before the step
    invalid: Explanation | None = None  # why the rules of state refuse it

    @property
    def name(self) -> str:
        return "loss" if self.variable is None else self.variable.name

    @property
    def urgency(self) -> tuple[int, bool]:
        return _URGENCY.index(self.role), not self.inherited


def is_worse(stats: Stats, before: Stats) -> bool:
    return stats.nan > before.nan or stats.nan + stats.inf > before.nan + before.inf


def symptom_in(tape: Tape, variable: Variable, stats: Stats) -> Symptom | None:
    if not (stats.bad or (stats.min < 0 and variable.squares)):
        return None
    before = tensors.stats_of(tape.before[variable]) if variable in tape.before else Stats()
    inherited = before.bad or (before.min < 0 and variable.squares)
    if variable.is_parameter:
        # What it held in the same number before, it holds on purpose, unless the loss shows otherwise.
        shows = stats.nan == stats.count or any(each.is_bad for each in tape.losses)
        is_fault = is_worse(stats, before) or (stats.nan > 0 and shows)
        return Symptom("parameter", variable, stats, inherited) if is_fault else None
    if variable.squares or variable.is_statistic:
        invalid = _native.check_state(variable.name, stats, "unknown" if before.bad else "finite")
        role = "statistic" if variable.is_statistic else "optimizer"
        return None if invalid is None else Symptom(role, variable, stats, inherited, invalid)
    return Symptom("other", variable, stats) if stats.count > 1 and not before.bad else None


def standing_still(tape: Tape) -> set[Variable]:
    """Those that moved just as they would for gradients of 0: they were only multiplied by a number."""
    written = [each for each in tape.after if each in tape.before and (each.is_parameter or each.shape.rank)]
    return {each for each in written if _is_multiple(tensors.stats_of(tape.before[each]), tape.after[each])}


def changed_nothing(tape: Tape) -> bool:
    pairs = ((tape.before.get(each), stats) for each, stats in tape.after.items() if each.is_parameter)
    return all(old is not None and tensors.stats_of(old).norm == new.norm for old, new in pairs)


def _is_multiple(old: Stats, new: Stats) -> bool:
    if old.norm == new.norm or old.norm == 0 or old.count == 1:
        return old.norm == new.norm
    factor = new.norm / old.norm
    # Early on, a healthy step changes a large tensor by little more than rounding, so this has to be tight.
    return factor < 1 and all(
        math.isclose(factor * a, b, rel_tol=3e-7) for a, b in ((old.min, new.min), (old.max, new.max))
    )
