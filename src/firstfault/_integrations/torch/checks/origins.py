"""A bad value that was made outside the step in which it shows: by an aggregation, a client's update, or NumPy."""

from __future__ import annotations

import dataclasses
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Parameter

from firstfault import _native
from firstfault._base.findings import Finding, kind_of
from firstfault._base.source import Place
from firstfault._diagnosis.handwritten import rounds
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import tensors, traits
from firstfault._integrations.torch.checks.judge import Case, Verdict
from firstfault._integrations.torch.diagnose.plan import Plan, Sign, place_of, plan_alone
from firstfault._integrations.torch.telling import already_bad, operand
from firstfault._native import Entry
from firstfault._runtime import integration

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel
    from firstfault._integrations.torch.checks.judge import Diagnoser

# These say that a value was bad, and not what made it so.
_SYMPTOMS = ("FF0002", "FF0110", "FF0501", "FF0502", "FF0503", "FF0504", "FF0603", "FF0604")
_LARGEST_SAMPLE = 1024
_Origin = tuple[Entry, list[Any] | None]


def refine(judge: Diagnoser, verdict: Verdict) -> Verdict:
    """Gives the same verdict if there is nothing to add."""
    if verdict.refined:
        return verdict
    finding, plan = verdict.finding, verdict.plan
    stored = verdict.stored
    # An operation that has been named beside a symptom's code was found inside the step, or in loading the record.
    is_named = finding.op is not None and (finding.code == "FF0603" or finding.sample is not None)
    is_symptom = finding.code in _SYMPTOMS and not is_named
    if not stored and plan is not None and (is_symptom or finding.code == "FF0001"):
        state = [each for module in plan.modules() for each in (*module.parameters(), *module.buffers())]
        if (is_symptom and finding.phase == "state") or (finding.phase != "input" and first_made(judge, state)):
            stored, is_symptom = state, True
    if is_symptom:
        verdict = (_of_state(judge, verdict, stored) if stored else _of_data(judge, verdict)) or verdict
    finding = verdict.finding
    # Arithmetic on gradients counts as a clip, but a server that is sent gradients averages them.
    on_gradients = finding.phase == "clip" and finding.code != "FF0601"
    if (stored or on_gradients) and verdict.explained:
        rounds.set_phase(finding, has_clients=judge.aggregations.has_clients)
    verdict.refined = True
    return verdict


def first_made(judge: Diagnoser, values: list[Tensor]) -> tuple[Tensor, _Origin] | None:
    known = [(each, judge.context.origin_of_bad(each)) for each in values if _native.bad_values_in(each)]
    found = [(each, origin) for each, origin in known if origin and "empty" not in traits.op_name(origin[0].callable)]
    return min(found, key=lambda pair: (pair[1][0].constant, pair[1][0].id), default=None)


def follow_outside(judge: Diagnoser, tensor: Tensor, value: object) -> None:
    if (made := first_made(judge, [tensor])) is None:
        return
    origin = made[1]
    with torch._C.DisableTorchFunction():
        first = tensors.stats_of(tensor).first_bad
        sample = (tensor.detach() if tensor.numel() <= _LARGEST_SAMPLE else tensor.detach().flatten()[first]).clone()
    site = hash(tuple(frame[:2] for frame in origin[0].stack.frames()))
    for other in integration.loaded():
        other.follow(value, site, lambda: _diagnose(judge, sample, origin).finding)


def _of_state(judge: Diagnoser, verdict: Verdict, stored: list[Tensor]) -> Verdict | None:
    seen = verdict.finding
    if seen.code in ("FF0604", "FF0110"):
        return _of_negative(judge, seen, stored)
    held = _held(verdict.plan)
    made = first_made(judge, stored) or first_made(judge, held)
    earlier = made and _diagnose(judge, *made)
    if earlier is None or earlier.finding.code in _SYMPTOMS:
        given = made[1][1] if made else None
        if (
            finding := integration.origin_of_given([stored, held, given], (earlier or verdict).finding.stack)
        ) is not None:
            earlier = Verdict(finding)
        elif earlier is not None and not judge.aggregations.has_clients:
            return None  # a line that only hands on a bad value tells whose it is; elsewhere the load says more
    if earlier is not None:
        earlier.finding.tensor = seen.tensor
        earlier.finding.path = [*earlier.finding.path, *filter(None, [seen.tensor])]
        if seen.location not in (None, earlier.finding.location) and seen.code in ("FF0503", "FF0603"):
            earlier.finding.notes.append(f"it reaches the model at {_line(seen)}")
    return earlier


def _of_negative(judge: Diagnoser, seen: Finding, stored: list[Tensor]) -> Verdict | None:
    variances = [each for each in stored if seen.code == "FF0604" or not isinstance(each, Parameter)]
    origins = [judge.context.origin_of_negative(each) for each in variances if tensors.stats_of(each).min < 0]
    if (entry := next((origin[0] for origin in origins if origin), None)) is not None:
        place = place_of(entry)
        finding = dataclasses.replace(seen, op=traits.op_name(entry.callable), step=entry.step)
    elif len(stored) == 1 and (written := _written_in_numpy(stored[0], seen)) is not None:
        place, finding = written, dataclasses.replace(seen, confidence="inferred")
    else:
        return None
    if finding.op not in (None, "add", "sub", "lerp") and not judge.aggregations.has_clients:
        return None
    finding.location, finding.stack, finding.context = place.location, place.stack, place.context
    finding.label = "this is the last arithmetic on it, and its result is negative"
    if seen.location != place.location:
        finding.notes = [*seen.notes, f"it reaches the model at {_line(seen)}"]
    return Verdict(finding)


def _written_in_numpy(variance: Tensor, seen: Finding) -> Place | None:
    from firstfault._diagnosis.handwritten.writers import writer_of

    return writer_of(tensors.stats_of(variance), Place(seen.stack, seen.context)) if "numpy" in sys.modules else None


def _of_data(judge: Diagnoser, verdict: Verdict) -> Verdict | None:
    """The step, the record and the loops stay those of the training: only the line is that of the preparation."""
    seen, plan = verdict.finding, verdict.plan
    if plan is None:
        return None
    sources = [value for value, _ in _native.bad_values_in(plan.datasets) or _native.bad_values_in(_held(plan))]
    made = first_made(judge, sources) if len(sources) == 1 else None
    origin = _diagnose(judge, *made).finding if made else None
    if origin is None or origin.code in _SYMPTOMS:
        origin = integration.origin_of_given(
            sources, [] if plan.datasets else seen.stack, all_of_them=bool(plan.datasets)
        )
    if origin is None:
        return None
    own = {name: getattr(seen, name) for name in ("step", "phase", "sample", "sample_test", "data_file")}
    finding = dataclasses.replace(origin, **own, context=origin.context | seen.context)
    finding.path = [*origin.path, *seen.path]
    finding.notes = [*origin.notes, f"the training meets it at {_line(seen)}"]
    finding.round, finding.client = _identity(seen)
    return dataclasses.replace(verdict, finding=finding)


def _diagnose(judge: Diagnoser, result: Tensor, origin: _Origin) -> Verdict:
    entry, operands = origin
    op, stats = traits.op_name(entry.callable), tensors.stats_of(result)
    given = [each for each in operands or () if each is not None]
    bad = [position for position, each in enumerate(given) if tensors.any_bad([each])]
    numbers = [each for each in (*(entry.args or ()), *(entry.kwargs or {}).values()) if isinstance(each, int | float)]
    if entry.constant or bad:
        explanation = already_bad(given[bad[0]] if bad else result, "tensor")
    else:
        inputs = [operand(f"input {position}", each) for position, each in enumerate([*given[:4], *numbers])]
        explanation = _native.explain(phase="state", call=_native.Call(op, "", inputs, [operand("", result)]))
    seen = finding_of(explanation, kind_of(stats), "observed", place_of(entry), phase="state", step=entry.step, op=op)
    seen.label, verdict = tensors.label(stats), Verdict(seen)
    plans = [plan for sentinel in list(judge.sentinels) for plan in _plans_on(sentinel, entry)]
    if operands is not None and len(given) == len(operands) > 0:
        plans.append(plan_alone(entry, operands))
    if plans and seen.code != "FF0504" and (replayed := judge.diagnose(Case(seen, op, plans))).explained:
        verdict = replayed
    finding = verdict.finding
    if finding.module is None:
        finding.phase, finding.op = "state", finding.op or op
    finding.path = finding.path[:-1] or [op]
    if bad and len(given) > 2:
        which = ", ".join(map(str, bad[:8]))
        verdict.finding.notes.append(
            f"of the {len(given)} tensors that {op} takes, counting from 0, this was in {which}"
        )
    return verdict


def _plans_on(sentinel: Sentinel, origin: Entry) -> list[Plan]:
    """The tape may still have the call, and with it what an operation in place has overwritten."""
    same = [each for each in sentinel.tape.entries(origin.id - 1)[:1] if each.stack.frames() == origin.stack.frames()]
    return sentinel.plans(Sign.OUTPUT, same) if same and same[0].id == origin.id else []


def _identity(finding: Finding) -> tuple[int | None, str | None]:
    rounds.identify(finding := dataclasses.replace(finding))
    return finding.round, finding.client


def _held(plan: Plan | None) -> list[Tensor]:
    return [each.value for each in (plan.held() if plan else ()) if each.value is not None]


def _line(finding: Finding) -> str:
    return str(Place([finding.location] if finding.location else []))
