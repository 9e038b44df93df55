"""A program that cuts its batches from one large tensor has all its data in the plan. Keep only the batches."""

from __future__ import annotations

import dataclasses

from torch import Tensor

from firstfault._integrations.torch import traits
from firstfault._integrations.torch.diagnose.plan import Call, Input, Plan
from firstfault._integrations.torch.diagnose.replay import Replay
from firstfault._native import Kind

_SELECTS = ("index", "index_select", "narrow", "select", "split", "chunk", "tensor_split", "unbind", "gather", "take")


def trimmed(plan: Plan) -> Plan | None:
    """None if there is nothing to cut."""
    prepared: dict[int, set[int]] = {}  # the calls that only work on data, each with those that lead to it
    for call in plan.calls[:-1]:
        producers = [each.producer for each in call.inputs if each.value is None]
        from_model = call.from_model or call.from_gradient or any(e.needs_grad or e.batch for e in call.inputs)
        if call.kind == Kind.function.name and not from_model and all(each in prepared for each in producers):
            prepared[call.id] = set(producers).union(*(prepared[each] for each in producers))
    cuts = {call.id for call in plan.calls if call.id in prepared and traits.op_name(call.target) in _SELECTS}
    if not cuts:
        return None
    replay = _Cutting(plan, cuts)
    result = replay.run()
    # The operation that made the bad value stays. One that only read it from the table need not.
    origin = result.origin[0] if result.origin and not (result.origin[3] and result.origin[0] in cuts) else None
    cuts = {each for each in replay.pieces if origin != each and origin not in prepared[each]}

    def cut(each: Input) -> Input:
        if each.value is not None or each.producer not in cuts:
            return each
        piece = replay.pieces[each.producer][each.output]
        return dataclasses.replace(each, value=piece, producer=-1, output=0, maker=each.producer)

    spare = cuts.union(*(prepared[each] for each in cuts))
    calls: list[Call] = []
    for call in reversed(plan.calls):
        if call.id not in spare:
            calls.insert(0, call := dataclasses.replace(call, inputs=[cut(each) for each in call.inputs]))
            spare.difference_update(each.producer for each in call.inputs)
    makers = {
        call.id: dataclasses.replace(call, args=(), kwargs=None, inputs=[]) for call in plan.calls if call.id in cuts
    }
    return dataclasses.replace(plan, calls=calls, makers=plan.makers | makers) if cuts else None


class _Cutting(Replay):
    def __init__(self, plan: Plan, cuts: set[int]) -> None:
        super().__init__(plan, places=False)
        self.pieces: dict[int, list[Tensor]] = {}
        self._cuts = cuts
        self._used = {(each.producer, each.output) for call in plan.calls for each in call.inputs}

    def _run_call(self, call: Call, inputs: list[Tensor]) -> list[Tensor]:
        outputs = super()._run_call(call, inputs)
        if call.id in self._cuts:
            self.pieces[call.id] = [
                each.clone() if (call.id, position) in self._used else each for position, each in enumerate(outputs)
            ]
        return outputs
