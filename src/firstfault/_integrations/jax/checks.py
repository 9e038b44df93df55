"""Reads the results of one call, and says what is wrong with them."""

from __future__ import annotations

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
    loss = None if call.step.loss is None else call.results[call.step.loss]
    return None if loss is None or arrays.is_gone(loss) else arrays.stats_of(loss)


def symptom_of(call: Call, loss: Stats | None) -> Symptom | None:
    step = call.step
    found = list(filter(None, (_symptom_in(call, each, stats, loss) for each, stats in _unusual(call))))
    if loss is not None and loss.bad and step.loss is not None and not step.flows.guarded:
        found.append(Symptom("loss", "loss", loss, step.loss, harmless=not found))
    return most_urgent(found, _URGENCY)


def was_sound(call: Call) -> bool:
    """Return whether the weights and the state that this call was given are valid. -inf may be a mask."""
    # Donated arguments are gone, and what was made of them has to stand for them.
    pairs = ((each, call.arguments[each.argument], call.results[each.result]) for each in call.step.checked)
    given = ((each, result if arrays.is_gone(argument) else argument) for each, argument, result in pairs)
    return not any(is_invalid(arrays.stats_of(now), each.squares) for each, now in given if not arrays.is_gone(now))


def _unusual(call: Call) -> list[tuple[Checked, Stats]]:
    """Values leave their device only if they are unusual."""
    checked, found = call.step.checked, []
    if call.extremes is not None:
        flags = zip(checked, arrays.on_host(call.extremes).tolist(), strict=True)
        checked = [each for each, (finite, negative) in flags if not finite or (negative and each.squares)]
    for each in checked:
        if call.results[each.result].is_deleted():
            continue
        stats = arrays.stats_of(call.results[each.result])
        if is_unusual(stats, each.squares):
            found.append((each, stats))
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

    def is_still(checked: Checked) -> bool:
        old, new = call.arguments[checked.argument], call.results[checked.result]
        if arrays.is_gone(old) or arrays.is_gone(new):
            return False
        return (is_idle if per_tensor else is_multiple)(arrays.on_host(old), arrays.on_host(new))

    clipped, per_tensor = call.step.clipped_state, call.step.clips_per_tensor
    if per_tensor:
        if call.extremes is not None:  # on a device, a step reads one of them
            clipped = [clipped[call.number % len(clipped)]]
        return {each.result for each in clipped if is_still(each)}
    for position, each in enumerate(clipped):
        if not is_still(each):
            clipped.insert(0, clipped.pop(position))  # so that a healthy step reads one tensor
            return set()
    return {each.result for each in clipped}


def changed_nothing(call: Call) -> bool:
    """Whether a step with a guard in it has left the weights as they were."""
    weights = call.step.guarded_weights
    pairs = ((call.arguments[each.argument], call.results[each.result]) for each in weights)
    return bool(weights) and all(
        not (arrays.is_gone(old) or arrays.is_gone(new)) and np.array_equal(arrays.on_host(old), arrays.on_host(new))
        for old, new in pairs
    )
