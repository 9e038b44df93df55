"""Reads the results of one call, and says what is wrong with them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from firstfault import _native
from firstfault._diagnosis.search.symptom import Symptom, is_invalid, is_unusual, is_worse, most_urgent
from firstfault._diagnosis.search.zero_gradients import is_idle, is_multiple
from firstfault._integrations.jax import arrays
from firstfault._integrations.jax.calls import Call
from firstfault._integrations.jax.steps import Checked, state_name
from firstfault._native import Stats

_URGENCY = ("parameter", "gradient", "loss", "optimizer", "statistic")


def loss_of(call: Call) -> Stats | None:
    """Scan the loss, if the step returns one and it has not been deleted."""
    loss = None if call.step.loss is None else call.results[call.step.loss]
    return None if loss is None or arrays.is_gone(loss) else arrays.stats_of(loss)


def symptom_of(call: Call, loss: Stats | None) -> Symptom | None:
    """Return the most urgent thing that is wrong with the call's results, if any."""
    step = call.step
    found = list(filter(None, (_symptom_in(call, state, stats, loss) for state, stats in _unusual(call))))
    if loss is not None and loss.bad and step.loss is not None and not step.flows.guarded:
        found.append(Symptom("loss", "loss", loss, step.loss, harmless=not found))
    return most_urgent(found, _URGENCY)


def was_sound(call: Call) -> bool:
    """Return whether the weights and the state that this call was given are valid. -inf may be a mask."""
    # Donated arguments are gone, and what was made of them has to stand for them.
    pairs = ((state, call.arguments[state.argument], call.results[state.result]) for state in call.step.checked)
    given = ((state, result if arrays.is_gone(argument) else argument) for state, argument, result in pairs)
    return not any(is_invalid(arrays.stats_of(now), state.squares) for state, now in given if not arrays.is_gone(now))


def _unusual(call: Call) -> list[tuple[Checked, Stats]]:
    """Return the results that are not finite, or wrongly negative. Only those leave their device."""
    checked, found = call.step.checked, []
    if call.extremes is not None:
        flags = zip(checked, arrays.on_host(call.extremes).tolist(), strict=True)
        checked = [state for state, (finite, negative) in flags if not finite or (negative and state.squares)]
    for state in checked:
        result = call.results[state.result]
        if not result.is_deleted() and is_unusual(stats := arrays.stats_of(result), state.squares):
            found.append((state, stats))
    return found


def _symptom_in(call: Call, checked: Checked, stats: Stats, loss: Stats | None) -> Symptom | None:
    argument = call.arguments[checked.argument]
    before = None if arrays.is_gone(argument) else arrays.stats_of(argument)
    symptom = Symptom(checked.name, checked.role, stats, checked.result)
    if checked.role == "gradient":
        symptom.inherited = before is not None and before.bad
        return symptom
    if before is None:  # only what cannot be deliberate
        is_fault = stats.nan > 0 and checked.role == "parameter"
    else:
        symptom.inherited = is_unusual(before, checked.squares)
        # Bad values that it already held are deliberate, unless the loss shows otherwise.
        is_fault = is_worse(stats, before)
        is_fault |= checked.role == "parameter" and stats.nan > 0 and (loss.bad if loss else stats.nan == stats.count)
    if checked.role != "parameter" and (is_fault or checked.squares):
        was = "finite" if before is not None and not before.bad else "unknown"
        symptom.invalid = _native.check_state(state_name(checked.name, checked.role), stats, was)
        is_fault = symptom.invalid is not None
    elif checked.squares:
        symptom.role, is_fault = "optimizer", True
        symptom.invalid = _native.check_state(state_name(checked.name, checked.role), stats)
    return symptom if is_fault else None


def standing_still(call: Call) -> set[int]:
    """Return the results that moved just as they would for gradients of 0: they were only multiplied by a number."""

    clipped = call.step.clipped_state
    if call.step.clips_per_tensor:
        if call.extremes is not None:  # on a device, a step reads one of them
            clipped = [clipped[call.number % len(clipped)]]
        return {state.result for state in clipped if _compare(call, state, is_idle)}
    for position, state in enumerate(clipped):
        if not _compare(call, state, is_multiple):
            clipped.insert(0, clipped.pop(position))  # so that a healthy step reads one tensor
            return set()
    return {state.result for state in clipped}


def changed_nothing(call: Call) -> bool:
    """Return whether a step with a guard in it has left the weights as they were."""
    weights = call.step.guarded_weights
    return bool(weights) and all(_compare(call, weight, np.array_equal) for weight in weights)


def _compare(call: Call, state: Checked, test: Callable[[Any, Any], bool]) -> bool:
    """Apply the test to a tensor's values before and after the call. Return False if either has been deleted."""
    old, new = call.arguments[state.argument], call.results[state.result]
    return not (arrays.is_gone(old) or arrays.is_gone(new)) and test(arrays.on_host(old), arrays.on_host(new))
