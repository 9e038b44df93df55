"""Measures what is given to a kernel that fails a device-side assert on NaN, as nothing can be read after that."""

from __future__ import annotations

import collections
import math
from typing import TYPE_CHECKING

from torch import Tensor

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._diagnosis.search.explaining import finding_of
from firstfault._integrations.torch import traits
from firstfault._integrations.torch.checks.diagnoser import Anomaly
from firstfault._integrations.torch.diagnose.plan import Sign, place_of
from firstfault._native import Entry, Kind
from firstfault._numeric.device import measure
from firstfault._numeric.device.cuda import Reading

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_MOST_KEPT = 8  # the device's error reaches the host within a step or two


class AssertedInputs:
    """Remembers the latest such calls. Nothing is reported unless the device does fail."""

    def __init__(self, checker: ThreadChecker) -> None:
        self._checker = checker
        self._calls: collections.deque[tuple[Entry, Reading]] = collections.deque(maxlen=_MOST_KEPT)
        self._diagnosed: tuple[int, Finding] | None = None  # with its call

    def add(self, entry: Entry, values: Tensor, *, waits: bool) -> None:
        """Measure the input of a call that is about to run. With `waits`, a NaN is diagnosed while that is possible."""
        self._calls.append((entry, reading := Reading(largest=measure.numbers([values.max()]))))
        if waits and math.isnan(reading.wait()["largest"][0]):
            anomaly = Anomaly(_seen(entry), "input", self._checker.plans(Sign.INPUT, [entry]), [values])
            self._diagnosed = (entry.id, self._checker.diagnoser.diagnose(anomaly).finding)

    def first_nan(self) -> Finding | None:
        """Return the finding for the first call that was given NaN."""
        for entry, reading in self._calls:
            if (values := reading.peek()) is not None and math.isnan(values["largest"][0]):
                return self._diagnosed[1] if self._diagnosed and self._diagnosed[0] == entry.id else _seen(entry)
        return None


def _seen(entry: Entry) -> Finding:
    name = type(entry.callable).__name__ if entry.kind is Kind.module else traits.op_of(entry)
    message = Message("torch.bad_asserted", name=name)
    return finding_of(message, "nan", "observed", place_of(entry), phase="forward", step=entry.step)
