"""Cuts a plan down to its batches, for a program that slices them from one large tensor."""

from __future__ import annotations

import dataclasses

from torch import Tensor

from firstfault._integrations.torch.diagnose.plan import Call, Input, Plan
from firstfault._integrations.torch.diagnose.replay import Replay
from firstfault._native import Kind

_SELECTS = ("index", "index_select", "narrow", "select", "split", "chunk", "tensor_split", "unbind", "gather", "take")


def trimmed(plan: Plan) -> Plan | None:
    """Return the plan with the slices in place of the calls that make them, or None if there is nothing to cut."""
    prepared: dict[int, set[int]] = {}  # the calls that only work on data, each with those that lead to it
    for call in plan.calls[:-1]:
        producers = [given.producer for given in call.inputs if given.value is None]
        from_model = call.from_model or call.from_gradient or any(e.needs_grad or e.batch for e in call.inputs)
        if call.kind == Kind.function.name and not from_model and all(producer in prepared for producer in producers):
            prepared[call.id] = set(producers).union(*(prepared[producer] for producer in producers))
    cuts = {call.id for call in plan.calls if call.id in prepared and call.op in _SELECTS}
    if not cuts:
        return None
    replay = _Cutting(plan, cuts)
    result = replay.run()
    # The operation that made the bad value stays. One that only read it from the table need not.
    origin = result.origin[0] if result.origin and not (result.origin[3] and result.origin[0] in cuts) else None
    cuts = {number for number in replay.pieces if origin != number and origin not in prepared[number]}

    def cut(given: Input) -> Input:
        if given.value is not None or given.producer not in cuts:
            return given
        piece = replay.pieces[given.producer][given.output]
        return dataclasses.replace(given, value=piece, producer=-1, output=0, maker=given.producer)

    spare = cuts.union(*(prepared[number] for number in cuts))
    calls: list[Call] = []
    for call in reversed(plan.calls):
        if call.id not in spare:
            calls.insert(0, call := dataclasses.replace(call, inputs=[cut(given) for given in call.inputs]))
            spare.difference_update(given.producer for given in call.inputs)
    makers = {
        call.id: dataclasses.replace(call, args=(), kwargs=None, inputs=[]) for call in plan.calls if call.id in cuts
    }
    return dataclasses.replace(plan, calls=calls, makers=plan.makers | makers) if cuts else None


class _Cutting(Replay):
    """A replay that keeps the results of the calls that slice."""

    def __init__(self, plan: Plan, cuts: set[int]) -> None:
        super().__init__(plan, places=False)
        self.pieces: dict[int, list[Tensor]] = {}
        self._cuts = cuts
        self._used = {(given.producer, given.output) for call in plan.calls for given in call.inputs}

    def _run_call(self, call: Call, inputs: list[Tensor]) -> list[Tensor]:
        outputs = super()._run_call(call, inputs)
        if call.id in self._cuts:
            self.pieces[call.id] = [
                piece.clone() if (call.id, position) in self._used else piece for position, piece in enumerate(outputs)
            ]
        return outputs
