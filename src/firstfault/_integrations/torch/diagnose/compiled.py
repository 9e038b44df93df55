"""A symptom that a replay did not bring back, because a replay runs uncompiled: the same calls, compiled and not."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import Tensor

from firstfault._base.findings import Finding, kind_of
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import compiler, tensors
from firstfault._integrations.torch.diagnose.plan import Call, Plan, Sign
from firstfault._integrations.torch.diagnose.replay import Replay, Result
from firstfault._native import Explanation, Kind, Trait

_SIGNS = (Sign.INPUT, Sign.OUTPUT, Sign.GRADIENT)
_RANDOM = ("rand", "bernoulli", "dropout", "normal", "uniform", "multinomial", "exponential")
_FIX = (
    'Compile with backend="aot_eager" to tell the backend from the tracing, and leave out one part after another '
    "with torch.compiler.disable. Then report the smallest case to the makers of the backend."
)


class _Uninspected(Replay):
    """Dynamo would trace the recorder, or refuse to run under it."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, naming=False, places=False)
        self.first_bad: tuple[Call, Tensor] | None = None
        self.symptom: Tensor | None = None

    def inspection(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _run_call(self, call: Call, inputs: list[Tensor]) -> list[Tensor]:
        outputs = super()._run_call(call, inputs)
        bad = [each for each in outputs if tensors.any_bad([each], call.kind == Kind.module.name)]
        self.first_bad = self.first_bad or ((call, bad[0]) if bad else None)
        return outputs

    def _look(self, last: list[Tensor]) -> None:
        shown = [each.grad for each in self.suspects()] if self.plan.sign is Sign.GRADIENT else last
        masks = self.plan.sign is Sign.OUTPUT
        self.symptom = next((each for each in shown if each is not None and tensors.any_bad([each], masks)), None)


class _Compiled(_Uninspected):
    compiled = True


def only_when_compiled(plan: Plan, uncompiled: Result, ending: str) -> Finding | None:
    calls = [call for call in plan.calls if compiler.is_compiled(call.target)]
    if not calls or uncompiled.present or uncompiled.error or plan.sign not in _SIGNS:
        return None
    replay, control = _Compiled(plan), _Uninspected(plan)
    if replay.run().error or replay.symptom is None or control.run().error or control.symptom is not None:
        return None
    stats = tensors.stats_of(replay.symptom)
    backward = replay.first_bad is None and any(call.traits & Trait.BACKWARD for call in plan.calls)
    culprit = calls[-1]
    if replay.first_bad is not None:
        stats = tensors.stats_of(replay.first_bad[1])
        culprit = next((call for call in reversed(calls) if call.id <= replay.first_bad[0].id), calls[0])
    what = "NaN" if stats.nan else "infinite"
    cause = f"The fault exists only when compiled: the {ending} is {what} again when the step runs compiled, "
    cause += "and finite when the same step runs uncompiled."
    explanation = Explanation("FF0004", cause, _FIX)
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
