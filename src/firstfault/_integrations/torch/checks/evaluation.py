"""Bad values outside training. An output may hold NaN in rows that nobody reads, so it is followed to its use."""

from __future__ import annotations

import dataclasses
import weakref
from typing import TYPE_CHECKING

from torch import Tensor

from firstfault._base.findings import kind_of
from firstfault._base.source import Place, loop_variables
from firstfault._diagnosis.policy import giving_up, nan_tests
from firstfault._integrations.torch import tensors, traits
from firstfault._integrations.torch.checks.judge import Case, Verdict, observed
from firstfault._integrations.torch.diagnose.plan import Sign, place_of
from firstfault._native import Entry, Kind, Stack, Trait

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel

_SELECTS = ("index", "where", "masked_fill", "masked_select", "gather", "index_select", "mul", "and", "logical_and")
_DECIDES = ("argmax", "argmin", "argsort", "max", "min", "topk", "sort", "gt", "lt", "ge", "le", "round")


class Evaluation:
    def __init__(self, sentinel: Sentinel) -> None:
        self._sentinel, self._tape, self._judge = sentinel, sentinel.tape, sentinel.judge
        self._output: Case | None = None
        self._of_model = self._had_bad_input = False
        self._handled = False  # the program has got rid of the bad part
        self._tainted: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._metric: Verdict | None = None
        self.reading: Case | None = None  # a bad training loss that the program has looked at, since the last update
        self.suspicious = False

    def bad_output(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        bad = [each for each in outputs if tensors.any_bad([each], entry.kind is Kind.module)]
        if self._judge.resting or all(id(each) in self._tainted for each in bad):
            return
        if self._output is None or self._handled:
            self._output, self._handled = self._case(entry, bad[0], Sign.OUTPUT, "output"), False
            self._of_model = entry.kind is Kind.module and any(True for _ in entry.callable.parameters())
            self._had_bad_input = tensors.any_bad(inputs)
            self._tainted.clear()
        self._tainted.update({id(each): each for each in bad})
        self._tape.following = self._tape.alert = self.suspicious = True

    def follow(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        tainted = [each for each in inputs if id(each) in self._tainted]
        if not tainted or self._output is None:
            return
        name = "" if entry.kind is Kind.module else traits.op_name(entry.callable)
        if entry.traits & Trait.INSPECTS or (name in ("eq", "ne") and len(inputs) == 2 and inputs[0] is inputs[1]):
            if tainted[0].numel() == 1:
                self._check_giving_up(self._output, entry)
            self._clear()
        elif entry.traits & Trait.READS_OUT:
            self._escaped(entry, tainted[0])
        else:
            # A choice made among NaNs, such as an argmax, looks like any other: only a selection can clear it.
            disguised = not all(tensors.any_bad([each]) for each in tainted) and name not in _SELECTS
            carriers = (
                outputs if disguised or name in _DECIDES else [each for each in outputs if tensors.any_bad([each])]
            )
            self._tainted.update({id(each): each for each in carriers})
            self._handled = self._handled or (bool(outputs) and not carriers)

    def bad_reading(self, entry: Entry, tensor: Tensor) -> None:
        judge, context = self._judge, self._sentinel.context
        if judge.resting or id(tensor) in self._tainted:
            return
        trains = context.has_optimizer or context.has_backward
        if (
            entry.traits & Trait.INSPECTS
            or (trains and entry.grad_enabled)
            or nan_tests.tests_for_nan(entry.stack.frames())
        ):
            self.reading = self._case(entry, tensor, Sign.INPUT, "loss")
            self._tape.alert = self.suspicious = True
            if trains and entry.grad_enabled:
                self._sentinel.gradients.discarded(self.reading)
            if trains:
                self._check_giving_up(self.reading, entry)
        elif judge.may_warn_at(entry.stack.frames()[0][:2]):
            verdict = judge.diagnose(self._case(entry, tensor, Sign.INPUT, "result"))
            verdict.harmless = True
            if not trains and verdict.explained and verdict.in_model:
                judge.convict(verdict)
            elif not trains and verdict.explained and verdict.finding.kind == "nan":
                self._metric = self._metric or verdict  # a metric of 0/0 is no reason to cut an evaluation short
            elif verdict.explained:
                judge.warn(verdict, "A result that the program reads is not finite.")

    def forget(self) -> None:
        """The weights have changed, and with them what a replay would show."""
        self._clear()
        self.reading, self.suspicious = None, False

    def finish(self) -> None:
        judge, trained = self._judge, bool(self._sentinel.context.steps)
        unread = self._output if not self._handled else None
        if (verdict := judge.diagnose(unread) if unread else self._metric) is not None:
            if trained or (unread and not self._of_model):
                judge.warn(verdict, "A result of the model is not finite.")
            else:
                judge.convict(dataclasses.replace(verdict, harmless=True), ending=True)
        elif (
            trained
            and not self._sentinel.session.damage.open
            and (last := self.reading)
            and last.symptoms[0].numel() == 1
            and (verdict := judge.diagnose(last)).explained
        ):
            judge.warn(verdict, "The last value that the program looked at was not finite.")

    def _escaped(self, entry: Entry, value: Tensor) -> None:
        case, judge, context = self._output, self._judge, self._sentinel.context
        assert case is not None
        # A call that returns no tensor is not kept on the tape, and so has no stack of its own.
        tainted, frames = list(self._tainted.values()), entry.stack.frames() or Stack.capture(loop_variables).frames()
        self._clear()
        trains = context.has_optimizer or context.has_backward
        is_part = value.numel() > 1 and tensors.stats_of(value).nan < value.numel()
        is_expected = nan_tests.file_tests_for_nan if is_part or not self._of_model else nan_tests.tests_for_nan
        if is_expected(frames):
            if trains and not is_part:
                self._check_giving_up(case, entry)
            excuse = "A result is not finite, in a program that tests for that."
        elif not self._of_model and (trains or is_part):
            excuse = "A loss or a metric is not finite, although the model's output is."
        elif trains and is_part and self._had_bad_input:
            excuse = "Some rows of an output are not finite, as their inputs were not."
        else:
            excuse = ""
            judge.convict(judge.diagnose(dataclasses.replace(case, harmless=True)), droppable=True)
        if excuse and judge.may_warn_at(case.seen.location):
            judge.warn(judge.diagnose(case), excuse)
        self._tainted.update({id(each): each for each in tainted})  # so that reading them is no new finding

    def _check_giving_up(self, case: Case, entry: Entry) -> None:
        """Diagnose at once a value at which the program will leave its loop: it may go on to delete the model."""
        judge, here = self._judge, place_of(entry).stack or Place.here().stack
        if any(damage.gave_up for damage in judge.session.damage.open):
            return
        trained_at = here if entry.grad_enabled else (judge.recent[-1] if judge.recent else judge.by_hand).place.stack
        built = max(judge.optimizers.values(), key=lambda each: each.made, default=judge.by_hand).built_place
        if giving_up.gives_up(
            here, trained_at, self._sentinel.gradients.discards, None if built is None else built.stack
        ):
            verdict = judge.diagnose(case)
            if verdict.explained or case.symptoms[0].numel() == 1:
                judge.gave_up(verdict)

    def _clear(self) -> None:
        self._output = None
        self._tainted.clear()
        self._tape.following = False

    def _case(self, entry: Entry, tensor: Tensor, sign: Sign, ending: str) -> Case:
        stats = tensors.stats_of(tensor)
        seen = observed(
            f"In the {ending}, {tensors.label(stats)}.", kind_of(stats), "forward", place_of(entry), entry.step
        )
        return Case(seen, ending, self._sentinel.plans(sign, [entry]), [tensor.detach()])
