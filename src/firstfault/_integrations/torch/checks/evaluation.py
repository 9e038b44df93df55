"""Follows a bad output outside training to its use, as it may hold NaN only in rows that nobody reads."""

from __future__ import annotations

import dataclasses
import weakref
from typing import TYPE_CHECKING

from torch import Tensor

from firstfault._base.catalogue import Message
from firstfault._base.findings import kind_of
from firstfault._base.source import Place, loop_variables
from firstfault._diagnosis.policy import giving_up, nan_tests
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import tensors, traits
from firstfault._integrations.torch.checks.diagnoser import Anomaly, Diagnosis
from firstfault._integrations.torch.diagnose.plan import Sign, place_of
from firstfault._native import Entry, Kind, Stack, Trait

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_SELECTS = ("index", "where", "masked_fill", "masked_select", "gather", "index_select", "mul", "and", "logical_and")
_DECIDES = ("argmax", "argmin", "argsort", "max", "min", "topk", "sort", "gt", "lt", "ge", "le", "round")


class EvaluationChecks:
    """Follows one bad output at a time, and the bad numbers that the program reads."""

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker, self._tape, self._diagnoser = checker, checker.tape, checker.diagnoser
        self._output: Anomaly | None = None
        self._of_model = self._had_bad_input = False
        self._handled = False  # the program has got rid of the bad part
        self._tainted: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._metric: Diagnosis | None = None
        self.reading: Anomaly | None = None  # a bad training loss that the program has looked at, since the last update
        self.suspicious = False

    def bad_output(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor], *, whole: bool = True) -> None:
        """Begin to follow a call's bad outputs. Unless they are `whole`, they hold only the extreme values."""
        bad = [output for output in outputs if tensors.any_bad([output], entry.kind is Kind.module)]
        if self._diagnoser.is_quiet or all(id(output) in self._tainted for output in bad):
            return
        if self._output is None or self._handled:
            self._output, self._handled = self._anomaly(entry, bad[0], Sign.OUTPUT, "output"), False
            if not whole:
                self._output.seen.reword(self._output.seen.message.with_parameters(label=None))
            self._of_model = entry.kind is Kind.module and any(True for _ in entry.callable.parameters())
            self._had_bad_input = tensors.any_bad(inputs)
            self._tainted.clear()
        self._tainted.update({id(output): output for output in bad})
        self._tape.following = self._tape.alert = self.suspicious = True

    def follow(self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Note what a call does with a bad output: tests it, reads it, removes its bad part or passes it on."""
        tainted = [tensor for tensor in inputs if id(tensor) in self._tainted]
        if not tainted or self._output is None:
            return
        name = "" if entry.kind is Kind.module else traits.op_of(entry)
        if entry.traits & Trait.INSPECTS or (name in ("eq", "ne") and len(inputs) == 2 and inputs[0] is inputs[1]):
            if tainted[0].numel() == 1:
                self._check_giving_up(self._output, entry)
            self._clear()
        elif entry.traits & Trait.READS_OUT:
            self._escaped(entry, tainted[0])
        else:
            # A choice made among NaNs, such as an argmax, looks like any other: only a selection can clear it.
            disguised = not all(tensors.any_bad([tensor]) for tensor in tainted) and name not in _SELECTS
            hides_nan = disguised or name in _DECIDES
            carriers = [output for output in outputs if hides_nan or tensors.any_bad([output])]
            self._tainted.update({id(tensor): tensor for tensor in carriers})
            self._handled = self._handled or (bool(outputs) and not carriers)

    def pass_on(self, summary: Tensor, tensor: Tensor) -> None:
        """Follow a tensor from here on, if the summary that stood for it is being followed."""
        if id(summary) in self._tainted:
            self._tainted[id(tensor)] = tensor

    def bad_reading(self, entry: Entry, tensor: Tensor) -> None:
        """Check a bad loss or metric that the program reads or tests."""
        diagnoser, context = self._diagnoser, self._checker.context
        if diagnoser.is_quiet or id(tensor) in self._tainted:
            return
        trains = context.has_optimizer or context.has_backward
        is_loss = trains and entry.grad_enabled
        if entry.traits & Trait.INSPECTS or is_loss or nan_tests.tests_for_nan(entry.stack.frames()):
            self.reading = self._anomaly(entry, tensor, Sign.INPUT, "loss")
            self._tape.alert = self.suspicious = True
            if is_loss:
                self._checker.gradients.discarded(self.reading)
            if trains:
                self._check_giving_up(self.reading, entry)
        elif diagnoser.may_warn_at(entry.stack.frames()[0][:2]):
            diagnosis = diagnoser.diagnose(self._anomaly(entry, tensor, Sign.INPUT, "result"))
            diagnosis.harmless = True
            if not trains and diagnosis.explained and diagnosis.in_model:
                diagnoser.handle(diagnosis)
            elif not trains and diagnosis.explained and diagnosis.finding.kind == "nan":
                self._metric = self._metric or diagnosis  # a metric of 0/0 is no reason to cut an evaluation short
            elif diagnosis.explained:
                diagnoser.warn(diagnosis, "A result that the program reads is not finite.")

    def forget(self) -> None:
        """Drop what is being followed. The weights have changed, and with them what a replay would show."""
        self._clear()
        self.reading, self.suspicious = None, False

    def finish(self) -> None:
        """Report the bad output, metric or reading that the run ends with."""
        diagnoser, trained = self._diagnoser, bool(self._checker.context.steps)
        unread = self._output if not self._handled else None
        if (diagnosis := diagnoser.diagnose(unread) if unread else self._metric) is not None:
            if trained or (unread and not self._of_model):
                diagnoser.warn(diagnosis, "A result of the model is not finite.")
            else:
                diagnoser.handle(dataclasses.replace(diagnosis, harmless=True), ending=True)
        elif trained and not self._checker.session.damage.open and (last := self.reading):
            diagnosis = diagnoser.diagnose(last) if last.symptoms[0].numel() == 1 else None
            if diagnosis is not None and diagnosis.explained:
                diagnoser.warn(diagnosis, "The last value that the program looked at was not finite.")

    def _escaped(self, entry: Entry, value: Tensor) -> None:
        anomaly, diagnoser, context = self._output, self._diagnoser, self._checker.context
        assert anomaly is not None
        # A call that returns no tensor is not kept on the tape, and so has no stack of its own.
        tainted, frames = list(self._tainted.values()), entry.stack.frames() or Stack.capture(loop_variables).frames()
        self._clear()
        trains = context.has_optimizer or context.has_backward
        is_part = value.numel() > 1 and tensors.stats_of(value).nan < value.numel()
        is_expected = nan_tests.file_tests_for_nan if is_part or not self._of_model else nan_tests.tests_for_nan
        if is_expected(frames):
            if trains and not is_part:
                self._check_giving_up(anomaly, entry)
            why = "A result is not finite, in a program that tests for that."
        elif not self._of_model and (trains or is_part):
            why = "A loss or a metric is not finite, although the model's output is."
        elif trains and is_part and self._had_bad_input:
            why = "Some rows of an output are not finite, as their inputs were not."
        else:
            why = ""
            diagnoser.handle(diagnoser.diagnose(dataclasses.replace(anomaly, harmless=True)), droppable=True)
        if why and diagnoser.may_warn_at(anomaly.seen.location):
            diagnoser.warn(diagnoser.diagnose(anomaly), why)
        self._tainted.update({id(tensor): tensor for tensor in tainted})  # so that reading them is no new finding

    def _check_giving_up(self, anomaly: Anomaly, entry: Entry) -> None:
        """Diagnose at once a value at which the program will leave its loop: it may go on to delete the model."""
        diagnoser, here = self._diagnoser, place_of(entry).stack or Place.here().stack
        if any(damage.gave_up for damage in diagnoser.session.damage.open):
            return
        last = diagnoser.recent[-1] if diagnoser.recent else diagnoser.by_hand
        newest = max(diagnoser.optimizers.values(), key=lambda progress: progress.made, default=diagnoser.by_hand)
        trained_at, built = here if entry.grad_enabled else last.place.stack, newest.built_place
        if giving_up.gives_up(here, trained_at, self._checker.gradients.discards, built.stack if built else None):
            diagnosis = diagnoser.diagnose(anomaly)
            if diagnosis.explained or anomaly.symptoms[0].numel() == 1:
                diagnoser.gave_up(diagnosis)

    def _clear(self) -> None:
        self._output = None
        self._tainted.clear()
        self._tape.following = False

    def _anomaly(self, entry: Entry, tensor: Tensor, sign: Sign, ending: str) -> Anomaly:
        stats = tensors.stats_of(tensor)
        what = Message("torch.bad_value", what=ending, label=tensors.label(stats))
        seen = finding_of(what, kind_of(stats), "observed", place_of(entry), phase="forward", step=entry.step)
        return Anomaly(seen, ending, self._checker.plans(sign, [entry]), [tensor.detach()])
