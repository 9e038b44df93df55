"""Diagnoses a step that another integration has watched, such as Keras's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.randomness import HostState
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.torch import generators
from firstfault._integrations.torch.diagnose.investigation import Investigation, NotReproduced
from firstfault._integrations.torch.diagnose.plan import Call, Hole, Input, Plan, Sign
from firstfault._native import Kind


def explain_step(
    function: Callable[..., Any],
    batch: list[Tensor],
    state: list[Tensor],
    symptom: Symptom,
    place: Place,
    keep_evidence: Callable[[Any], None],
) -> Iterator[Finding]:
    """Yield ever fuller findings for `function`, which takes a whole step and returns the bad value."""
    unknown: Any = None  # the other integration finds the sample
    inputs = [Input(tensor, batch=(unknown, at)) for at, tensor in enumerate(batch)]
    call = Call(0, Kind.compound.name, function, 0, place, args=(Hole,) * len(batch), inputs=inputs, holes=len(batch))
    call.grad_enabled, call.host_rng = True, HostState.now()
    call.torch_rng = generators.default_states()
    plan = Plan([call], Sign.OUTPUT, parameters=state, error=symptom.error)
    if symptom.role == "error":
        plan.sign = Sign.EXCEPTION
    elif symptom.role == "gradient":
        plan.sign, plan.suspects = Sign.GRADIENT, [tensor for tensor in state if tensor.requires_grad]
    investigation = Investigation(plan)
    if (first := investigation.reproduce()).trace is None:
        raise NotReproduced("it gave finite values" if first.error is None else f"it raised {first.error!r}")
    finding, explainer = investigation.isolate(first, symptom.name), investigation.explainer
    keep_evidence(investigation)
    earlier = investigation.result.recorder.ops[: explainer.op.id]
    if finding.phase == "forward" and explainer.op.module is None and any(op.backward for op in earlier):
        finding.phase = "clip" if any("clip" in frame.function.lower() for frame in finding.stack) else "optimizer"
    if finding.phase == "input":
        finding.location, finding.stack = place.location, place.stack
    yield finding
    if (blamed := explainer.second_opinion(finding)) is not None:
        yield blamed
