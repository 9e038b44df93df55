"""Diagnoses one symptom: reproduces it, isolates its origin, then looks for the sample and tries float64."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from firstfault._base.findings import Finding
from firstfault._diagnosis.search.explaining import benign
from firstfault._diagnosis.second_opinion import about_range
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.diagnose import frugal, raising, samples
from firstfault._integrations.torch.diagnose.compiled import only_when_compiled
from firstfault._integrations.torch.diagnose.explainer import TraceExplainer
from firstfault._integrations.torch.diagnose.labels import as_missing_labels
from firstfault._integrations.torch.diagnose.plan import Plan, Sign
from firstfault._integrations.torch.diagnose.precision import remains_in_float64
from firstfault._integrations.torch.diagnose.recorder import Key
from firstfault._integrations.torch.diagnose.refetch import with_note
from firstfault._integrations.torch.diagnose.replay import Replay, Result
from firstfault._integrations.torch.names import Names
from firstfault._native import Kind, Source, Trait

_MOST_CACHED = 4
_SECONDS_TO_ISOLATE = 60
_LEAST_HALVED_BYTES = 64 << 20  # that a replay allocates
_UNRELATED = "the exception does not depend on the bad value"


class NotReproduced(Exception):
    """Raised when no replay brings the symptom back. Its message says what came instead."""


@dataclass
class InvestigationResult:
    """A finding, with the plan that reproduced it."""

    finding: Finding
    plan: int | None = 0  # the position of the one that reproduced it
    in_model: bool = True  # as opposed to arithmetic on a model's finite results, such as a metric


def investigate(plans: list[Plan], ending: str, worth_more: Callable[[Finding], bool]) -> Iterator[InvestigationResult]:
    """Yield ever fuller results from the first plan that reproduces the symptom, which `ending` names."""
    reason = "the same calls gave finite values"
    unreproduced = []
    for position, plan in enumerate(plans):
        investigation = Investigation(plan)
        if (first := investigation.reproduce()).trace is None:
            unreproduced.append((plan, first))
            reason = reason if first.error is None else f"the same calls raised {first.error!r}"
            continue
        finding = investigation.isolate(first, ending)
        call = investigation.explainer.call
        computes_metric = call is not None and call.kind == Kind.function.name and call.from_model
        in_model = call is None or not computes_metric or bool(call.traits & Trait.LOSS)
        yield InvestigationResult(finding, position, in_model)
        # A broken kernel is no sample's fault, and no matter of range.
        if (blamed := investigation.explainer.second_opinion(finding)) is not None:
            yield InvestigationResult(blamed, position, in_model)
        elif worth_more(finding):
            for fuller in investigation.experiments(finding):
                yield InvestigationResult(fuller, position, in_model)
        return
    for plan, result in unreproduced:
        if (compiled := only_when_compiled(plan, result, ending)) is not None:
            yield InvestigationResult(compiled, None)
            return
    raise NotReproduced(reason)


class Investigation:
    """Replays one plan as often as it takes to explain its symptom."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.names = Names()
        self.explainer: TraceExplainer
        self.result: Result
        self.benign: list[Key] = []
        self.naming = True
        self._calls = {call.id: call for call in plan.calls}
        self._graph = not frugal.needs_no_graph(plan)
        self._began = time.monotonic()
        self._message = ""  # what tells the exception that is being explained from any other

    def reproduce(self) -> Result:
        """Replay the plan, and again on PyTorch's inference fast paths if that shows nothing."""
        result = self._replay()
        if result.trace is None and not all(call.grad_enabled for call in self.plan.calls):
            self.naming = False
            return self._replay()
        return result

    def isolate(self, first: Result, ending: str) -> Finding:
        """Return the finding for the bad value without which the symptom goes away."""
        self._message = first.message
        first, cached = self._without_cached(first)

        def origin_without(sanitized: list[Key]) -> Key | None:
            if time.monotonic() - self._began > _SECONDS_TO_ISOLATE and not first.message:
                return None
            result = self._replay(sanitized=cached + sanitized, places=False)
            if result.origin is None and result.present and self._message:
                raise NotReproduced(_UNRELATED)
            return result.origin

        assert first.origin is not None
        others, confirmed = benign(first.origin, origin_without)
        if self._message and not confirmed:
            raise NotReproduced(_UNRELATED)
        self.benign = cached + others
        alone = self._replay(sanitized=self.benign) if self.benign else first
        self._adopt(alone if alone.trace else first)
        kept = {op.key for op in (self.explainer.op, self.explainer.forward) if op}  # the rules need their operands
        again = self._replay(sanitized=self.benign, kept=kept)
        if again.origin == self.result.origin:
            self._adopt(again)

        bad_input, bad_tensor = self.explainer.bad_input, self.result.bad_tensor
        given = bad_input and self.result.inputs.get(tensors.address(bad_input.tensor))
        if bad_tensor is not None:
            name = self.names.parameter(bad_tensor)
            ending = f"the gradient of {name}" if self.plan.sign is Sign.GRADIENT else name
        finding = self.explainer.finding(ending, self.plan.makers.get(given.maker) if given else None)
        is_zero_by_zero = finding.code == "FF0107"
        return as_missing_labels(finding, self.plan, self.result, self.benign) if is_zero_by_zero else finding

    def experiments(self, finding: Finding) -> Iterator[Finding]:
        """Yield the finding with its sample, and then with the outcome of a replay in float64."""
        bad_input = self.explainer.bad_input
        given = bad_input and self.result.inputs.get(tensors.address(bad_input.tensor))
        is_cut_by_hand = finding.phase == "input" and not self.plan.batches
        if bad_input is None or bad_input.source is Source.batch or is_cut_by_hand:
            for fuller in samples.with_sample(finding, self.plan, self._faulty, given.batch if given else None):
                yield (finding := fuller)
        # A kernel that writes through a pointer would misread float64.
        if bad_input is None and not self.plan.writes_through_pointers and (remains := self._in_float64()) is not None:
            yield with_note(finding, about_range(remains))

    def _in_float64(self) -> bool | None:
        """Return whether the fault remains in float64. That doubles the activations, so a large batch goes by halves.

        The whole batch is run after all if no half gives the fault, or if one fails in some other way.
        """
        options = {"sanitized": self.benign, "naming": self.naming, "graph": self._graph}
        is_large = self._graph and self.result.recorder.allocated >= _LEAST_HALVED_BYTES
        outcomes: list[bool | None] = []
        for half in frugal.halves_of_batch(self.plan) if is_large else ():
            if (is_faulty := self._gives_same_fault(half)) is not False:
                outcomes.append(is_faulty and remains_in_float64(self.plan, substitutes=half, **options))
                if outcomes[-1]:
                    return True
        return False if outcomes and None not in outcomes else remains_in_float64(self.plan, **options)

    def _without_cached(self, first: Result) -> tuple[Result, list[Key]]:
        """Replay without the bad values that a module has cached from the real step."""
        result, cached = first, list[Key]()
        while result.trace is not None and len(cached) < _MOST_CACHED:
            bad_input = result.recorder.bad_inputs.get(result.trace.origin)
            if bad_input is None or bad_input.given or bad_input.source not in (Source.tensor, Source.buffer):
                return result, cached
            cached.append(bad_input.key)
            result = self._replay(sanitized=cached)
        return first, []

    def _faulty(self, substitutes: Mapping[int, Tensor]) -> bool | None:
        samples.check_time(self._began)
        return self._gives_same_fault(substitutes)

    def _gives_same_fault(self, substitutes: Mapping[int, Tensor]) -> bool | None:
        result = self._replay(sanitized=self.benign, substitutes=substitutes, places=False)
        if not result.present:
            return None if result.error else False
        same = result.origin and self.result.origin and result.origin[:2] == self.result.origin[:2]
        return True if same else None

    def _adopt(self, result: Result) -> None:
        assert result.trace is not None
        self.result = result
        self.explainer = TraceExplainer(result.recorder, result.trace, self.names, self._calls)

    def _replay(self, **options: Any) -> Result:
        kind = raising.RaisingReplay if self.plan.error else Replay
        result = kind(self.plan, naming=self.naming, graph=self._graph, **options).run()
        if result.error is not None and not self._graph:  # a module may differentiate inside its forward pass
            self._graph = True
            return self._replay(**options)
        if self._message and result.message != self._message:
            result.present, result.trace = False, None
        return result
