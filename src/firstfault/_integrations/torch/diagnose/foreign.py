"""The diagnosis of a step that another adapter has watched, as Keras's does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.randomness import HostState
from firstfault._integrations.torch.diagnose.investigation import Investigation, NotReproduced
from firstfault._integrations.torch.diagnose.plan import Call, Hole, Input, Plan, Sign
from firstfault._integrations.torch.diagnose.sandbox import generators
from firstfault._native import Kind

if TYPE_CHECKING:
    from firstfault._diagnosis.search.symptom import Symptom


def explain_step(
    function: Callable[..., Any],
    batch: list[Tensor],
    state: list[Tensor],
    symptom: Symptom,
    place: Place,
    witness: Callable[[Any], None],
) -> Iterator[Finding]:
    """`function` takes a whole step with the tensors of the batch, and returns the value that is to be explained."""
    unknown: Any = None  # the other adapter finds the record
    inputs = [Input(each, batch=(unknown, at)) for at, each in enumerate(batch)]
    call = Call(0, Kind.compound.name, function, 0, place, args=(Hole,) * len(batch), inputs=inputs, holes=len(batch))
    call.grad_enabled, call.host_rng = True, HostState.now()
    call.torch_rng = [each.get_state() for each in generators()]
    plan = Plan([call], Sign.OUTPUT, parameters=state, error=symptom.error)
    if symptom.role == "error":
        plan.sign = Sign.EXCEPTION
    elif symptom.role == "gradient":
        plan.sign, plan.suspects = Sign.GRADIENT, [each for each in state if each.requires_grad]
    investigation = Investigation(plan)
    if (first := investigation.reproduce()).trace is None:
        raise NotReproduced("it gave finite values" if first.error is None else f"it raised {first.error!r}")
    finding, account = investigation.isolate(first, symptom.name), investigation.account
    witness(investigation)
    earlier = investigation.result.recorder.ops[: account.op.id]
    if finding.phase == "forward" and account.op.module is None and any(each.backward for each in earlier):
        finding.phase = "clip" if any("clip" in each.function.lower() for each in finding.stack) else "optimizer"
    if finding.phase == "input":
        finding.location, finding.stack = place.location, place.stack
    yield finding
    if (blamed := account.second_opinion(finding)) is not None:
        yield blamed
