"""Compares a step compiled and uncompiled, for a symptom that the usual, uncompiled replay did not bring back."""

from __future__ import annotations

import contextlib

from torch import Tensor

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, kind_of
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import compiler, tensors
from firstfault._integrations.torch.diagnose.plan import Call, Plan, Sign
from firstfault._integrations.torch.diagnose.replay import Replay, Result
from firstfault._native import Kind, Trait

_SIGNS = (Sign.INPUT, Sign.OUTPUT, Sign.GRADIENT)
_RANDOM = ("rand", "bernoulli", "dropout", "normal", "uniform", "multinomial", "exponential")


class _Uninspected(Replay):
    """A replay with no recorder, as Dynamo would trace the recorder or refuse to run under it."""

    def __init__(self, plan: Plan, *, compiled: bool) -> None:
        super().__init__(plan, naming=False, places=False)
        self.compiled, self.inspection = compiled, contextlib.nullcontext()
        self.drops_gradients = False
        self.first_bad: tuple[Call, Tensor] | None = None
        self.symptom: Tensor | None = None

    def _run_call(self, call: Call, inputs: list[Tensor]) -> list[Tensor]:
        outputs = super()._run_call(call, inputs)
        bad = [output for output in outputs if tensors.any_bad([output], call.kind == Kind.module.name)]
        self.first_bad = self.first_bad or ((call, bad[0]) if bad else None)
        return outputs

    def _look(self, last: list[Tensor]) -> None:
        shown = [suspect.grad for suspect in self.suspects()] if self.plan.sign is Sign.GRADIENT else last
        masks = self.plan.sign is Sign.OUTPUT
        self.symptom = next((t for t in shown if t is not None and tensors.any_bad([t], masks)), None)


def only_when_compiled(plan: Plan, uncompiled: Result, ending: str) -> Finding | None:
    """Return an FF0004 finding if the symptom comes when the plan runs compiled, and only then."""
    calls = [call for call in plan.calls if compiler.is_compiled(call.target)]
    if not calls or uncompiled.present or uncompiled.error or plan.sign not in _SIGNS:
        return None
    replay, control = _Uninspected(plan, compiled=True), _Uninspected(plan, compiled=False)
    if replay.run().error or replay.symptom is None or control.run().error or control.symptom is not None:
        return None
    stats = tensors.stats_of(replay.symptom)
    backward = replay.first_bad is None and any(call.traits & Trait.BACKWARD for call in plan.calls)
    culprit = calls[-1]
    if replay.first_bad is not None:
        stats = tensors.stats_of(replay.first_bad[1])
        culprit = next((call for call in reversed(calls) if call.id <= replay.first_bad[0].id), calls[0])
    explanation = Message("torch_origins.only_compiled", symptom=ending, is_nan=bool(stats.nan))
    finding = finding_of(explanation, kind_of(stats), "reproduced", culprit.place, step=culprit.step)
    finding.phase, finding.label = "backward" if backward else "forward", "this call runs compiled code"
    if backward and len(calls) > 1:
        finding.notes.append(f"it may be in any of the step's {len(calls)} compiled calls, of which this is the last")
    if any(word in op.key[1] for op in uncompiled.recorder.ops for word in _RANDOM):
        finding.notes.append(
            "compiled code draws other random numbers, so a rare draw may be to blame: "
            "with torch._inductor.config.fallback_random = True both draw the same"
        )
    return finding
