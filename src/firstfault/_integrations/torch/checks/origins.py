"""Traces a bad value that was made outside the step in which it shows: by an aggregation, a client or NumPy."""

from __future__ import annotations

import dataclasses
import sys
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import Parameter

from firstfault import _native
from firstfault._base.findings import Finding, kind_of
from firstfault._base.source import Place
from firstfault._diagnosis.handwritten import rounds
from firstfault._diagnosis.search.explaining import ArrivalNote, finding_of, is_from_dataset
from firstfault._integrations.torch import compat, tensors, traits
from firstfault._integrations.torch.checks.diagnoser import Anomaly, Diagnosis
from firstfault._integrations.torch.diagnose.plan import Plan, Sign, place_of, plan_alone
from firstfault._integrations.torch.tensors import already_bad, operand
from firstfault._native import Entry
from firstfault._runtime import integration

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker
    from firstfault._integrations.torch.checks.diagnoser import Diagnoser

# These say that a value was bad, and not what made it so.
_SYMPTOMS = ("FF0002", "FF0110", "FF0501", "FF0502", "FF0503", "FF0504", "FF0603", "FF0604")
_LARGEST_SAMPLE = 1024
_Origin = tuple[Entry, list[Any] | None]


def refine(diagnoser: Diagnoser, diagnosis: Diagnosis) -> Diagnosis:
    """Return the diagnosis with its origin outside the step, or unchanged if there is none."""
    if diagnosis.refined:
        return diagnosis
    finding, plan = diagnosis.finding, diagnosis.plan
    stored = diagnosis.stored
    # An operation that has been named beside a symptom's code was found inside the step, or in loading the sample.
    is_named = finding.op is not None and (finding.code == "FF0603" or is_from_dataset(finding))
    is_symptom = finding.code in _SYMPTOMS and not is_named
    if not stored and plan is not None and (is_symptom or finding.code == "FF0001"):
        state = [tensor for module in plan.modules() for tensor in (*module.parameters(), *module.buffers())]
        if (is_symptom and finding.phase == "state") or (finding.phase != "input" and first_made(diagnoser, state)):
            stored, is_symptom = state, True
    if is_symptom:
        diagnosis = (_of_state(diagnoser, diagnosis, stored) if stored else _of_data(diagnoser, diagnosis)) or diagnosis
    finding = diagnosis.finding
    # Arithmetic on gradients counts as a clip, but a server that is sent gradients averages them.
    on_gradients = finding.phase == "clip" and finding.code != "FF0601"
    if (stored or on_gradients) and diagnosis.explained:
        rounds.set_phase(finding, has_clients=diagnoser.aggregations.log.has_clients)
    diagnosis.refined = True
    return diagnosis


def with_column(diagnosis: Diagnosis) -> Finding:
    """Return the finding of a bad input with its column, and with the line of pandas that made it."""
    if diagnosis.finding.phase != "input" or diagnosis.plan is None or "numpy" not in sys.modules:
        return diagnosis.finding
    from firstfault._diagnosis.tables import columns

    with compat.DisableTorchFunction(), compat.DisableTorchDispatch():
        held = (value for value in _held(diagnosis.plan) if not isinstance(value, Parameter))
        values = (tensors.values_of(value) for value in held if tensors.any_bad([value]))
        return columns.explain(diagnosis.finding, [value for value in values if value is not None])


def first_made(diagnoser: Diagnoser, values: list[Tensor]) -> tuple[Tensor, _Origin] | None:
    """Return the one of these tensors that went bad first, with the call that made it so."""
    known = [(value, diagnoser.context.origin_of_bad(value)) for value in values if _native.bad_values_in(value)]
    found = [(value, origin) for value, origin in known if origin and "empty" not in traits.op_of(origin[0])]
    return min(found, key=lambda pair: (pair[1][0].constant, pair[1][0].id), default=None)


def follow_outside(diagnoser: Diagnoser, tensor: Tensor, value: object) -> None:
    """Tell the other integrations where a bad value was made that has left PyTorch."""
    if (made := first_made(diagnoser, [tensor])) is None:
        return
    origin = made[1]
    with compat.DisableTorchFunction():
        first = tensors.stats_of(tensor).first_bad
        sample = (tensor.detach() if tensor.numel() <= _LARGEST_SAMPLE else tensor.detach().flatten()[first]).clone()
    site = hash(tuple(frame[:2] for frame in origin[0].stack.frames()))
    for other in integration.loaded():
        other.follow(value, site, lambda: _diagnose(diagnoser, sample, origin).finding)


def _of_state(diagnoser: Diagnoser, diagnosis: Diagnosis, stored: list[Tensor]) -> Diagnosis | None:
    seen = diagnosis.finding
    if seen.code in ("FF0604", "FF0110"):
        return _of_negative(diagnoser, seen, stored)
    held = _held(diagnosis.plan)
    made = first_made(diagnoser, stored) or first_made(diagnoser, held)
    earlier = made and _diagnose(diagnoser, *made)
    if earlier is None or earlier.finding.code in _SYMPTOMS:
        given = [stored, held, made[1][1] if made else None]
        if (finding := integration.origin_of_given(given, (earlier or diagnosis).finding.stack)) is not None:
            earlier = Diagnosis(finding)
        elif earlier is not None and not diagnoser.aggregations.log.has_clients:
            return None  # a line that only hands on a bad value tells whose it is; elsewhere the load says more
    if earlier is not None:
        earlier.finding.tensor = seen.tensor
        earlier.finding.path = [*earlier.finding.path, *filter(None, [seen.tensor])]
        if seen.location not in (None, earlier.finding.location) and seen.code in ("FF0503", "FF0603"):
            earlier.finding.notes.append(f"it reaches the model at {_line(seen)}")
    return earlier


def _of_negative(diagnoser: Diagnoser, seen: Finding, stored: list[Tensor]) -> Diagnosis | None:
    variances = [tensor for tensor in stored if seen.code == "FF0604" or not isinstance(tensor, Parameter)]
    origins = [diagnoser.context.origin_of_negative(tensor) for tensor in variances if tensors.stats_of(tensor).min < 0]
    if (entry := next((origin[0] for origin in origins if origin), None)) is not None:
        place = place_of(entry)
        finding = dataclasses.replace(seen, op=traits.op_of(entry), step=entry.step)
    elif len(stored) == 1 and "numpy" in sys.modules:
        from firstfault._diagnosis.handwritten.writers import writer_of

        if (written := writer_of(tensors.stats_of(stored[0]), Place(seen.stack, seen.context))) is None:
            return None
        place, finding = written, dataclasses.replace(seen, confidence="inferred")
    else:
        return None
    if finding.op not in (None, "add", "sub", "lerp") and not diagnoser.aggregations.log.has_clients:
        return None
    finding.location, finding.stack, finding.context = place.location, place.stack, place.context
    finding.label = "this is the last arithmetic on it, and its result is negative"
    if seen.location != place.location:
        finding.notes = [*seen.notes, f"it reaches the model at {_line(seen)}"]
    return Diagnosis(finding)


def _of_data(diagnoser: Diagnoser, diagnosis: Diagnosis) -> Diagnosis | None:
    """Trace a bad input to the line that prepared it. The step, sample and loops stay those of the training."""
    seen, plan = diagnosis.finding, diagnosis.plan
    if plan is None:
        return None
    sources = [value for value, _ in _native.bad_values_in(plan.datasets) or _native.bad_values_in(_held(plan))]
    made = first_made(diagnoser, sources) if len(sources) == 1 else None
    origin = _diagnose(diagnoser, *made).finding if made else None
    if origin is None or origin.code in _SYMPTOMS:
        stack = [] if plan.datasets else seen.stack
        origin = integration.origin_of_given(sources, stack, all_of_them=bool(plan.datasets))
    if origin is None:
        return None
    own = {name: getattr(seen, name) for name in ("step", "phase", "sample", "sample_test", "data_file", "blamed")}
    finding = dataclasses.replace(origin, **own, context=origin.context | seen.context)
    finding.path = [*origin.path, *seen.path]
    finding.notes = [*origin.notes, ArrivalNote(f"the training meets it at {_line(seen)}")]
    rounds.identify(identified := dataclasses.replace(seen))
    finding.round, finding.client = identified.round, identified.client
    return dataclasses.replace(diagnosis, finding=finding)


def _diagnose(diagnoser: Diagnoser, result: Tensor, origin: _Origin) -> Diagnosis:
    entry, operands = origin
    op, stats = traits.op_of(entry), tensors.stats_of(result)
    given = [value for value in operands or () if value is not None]
    bad = [position for position, value in enumerate(given) if tensors.any_bad([value])]
    numbers = [arg for arg in (*(entry.args or ()), *(entry.kwargs or {}).values()) if isinstance(arg, int | float)]
    if entry.constant or bad:
        explanation = already_bad(given[bad[0]] if bad else result, "tensor")
    else:
        inputs = [operand(f"input {position}", value) for position, value in enumerate([*given[:4], *numbers])]
        explanation = _native.explain(phase="state", call=_native.Call(op, "", inputs, [operand("", result)]))
    seen = finding_of(explanation, kind_of(stats), "observed", place_of(entry), phase="state", step=entry.step, op=op)
    seen.label, diagnosis = tensors.label(stats), Diagnosis(seen)
    plans = [plan for checker in list(diagnoser.checkers) for plan in _plans_on(checker, entry)]
    if operands is not None and len(given) == len(operands) > 0:
        plans.append(plan_alone(entry, operands))
    if plans and seen.code != "FF0504" and (replayed := diagnoser.diagnose(Anomaly(seen, op, plans))).explained:
        diagnosis = replayed
    finding = diagnosis.finding
    if finding.module is None:
        finding.phase, finding.op = "state", finding.op or op
    finding.path = finding.path[:-1] or [op]
    if bad and len(given) > 2:
        which = ", ".join(map(str, bad[:8]))
        finding.notes.append(f"of the {len(given)} tensors that {op} takes, counting from 0, this was in {which}")
    return diagnosis


def _plans_on(checker: ThreadChecker, origin: Entry) -> list[Plan]:
    """Plan a replay of the call if the tape still has it, and so what an operation in place has overwritten."""
    same = [call for call in checker.tape.entries(origin.id - 1)[:1] if call.stack.frames() == origin.stack.frames()]
    return checker.plans(Sign.OUTPUT, same) if same and same[0].id == origin.id else []


def _held(plan: Plan | None) -> list[Tensor]:
    return [given.value for given in (plan.held() if plan else ()) if given.value is not None]


def _line(finding: Finding) -> str:
    return str(Place([finding.location] if finding.location else []))
