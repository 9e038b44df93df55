"""Finds out by experiment whether an exception in a model or a loss depends on the batch, and on which part of it."""

from __future__ import annotations

import bisect
import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from firstfault._base.findings import Finding
from firstfault._diagnosis.exceptions import explaining
from firstfault._diagnosis.exceptions.explaining import Reason
from firstfault._integrations.torch.compiler import is_compiled
from firstfault._integrations.torch.diagnose import samples
from firstfault._integrations.torch.diagnose.failing import FailingReplay, Failure
from firstfault._integrations.torch.diagnose.other_weights import depends_on_weights
from firstfault._integrations.torch.diagnose.plan import Plan
from firstfault._integrations.torch.names import Names

Alter = Callable[[Tensor], Tensor]


class BatchError:
    """Runs the experiments on one plan. None of them says anything unless `reproduce` has returned True."""

    def __init__(self, plan: Plan, names: Names) -> None:
        self.plan, self._names = plan, names
        self.failure: Failure
        self.other: Failure | None = None  # what came in place of the plan's exception
        self._data: list[Tensor] = []
        self._began = time.monotonic()
        self._passing: Mapping[int, Tensor] | None = None  # other samples with which the step has passed

    def reproduce(self) -> bool:
        """Return whether the plan's last call raises the plan's exception again."""
        replay = FailingReplay(self.plan)
        if (failure := replay.failure()) is None:
            return False
        self.failure, self._data = failure, [tensor for tensor in replay.data if tensor.dim()]
        # A compiled kernel has exceptions of its own for what the eager one refuses.
        is_same = type(failure.error).__name__ == self.plan.error or is_compiled(failure.call.target)
        self.other = None if is_same and failure.call is self.plan.calls[-1] else failure
        return self.other is None

    @functools.cached_property
    def finding(self) -> tuple[Finding, Reason | None]:
        """The finding without a sample, and what was wrong with the values."""
        reason = self._too_long() or self.failure.reason(self._names)
        return self.failure.finding(self._names, reason), reason

    def findings(self, usual_sizes: Sequence[int | None]) -> Iterator[Finding]:
        """Yield ever fuller findings, or none if the exception does not depend on the batch."""
        if (of_size := self._of_size(usual_sizes)) is not None:
            yield of_size
            return
        finding, reason = self.finding
        with contextlib.suppress(TimeoutError):
            for finding in samples.with_sample(finding, self.plan, self._fails_with):  # noqa: B020
                if finding.sample_test and self._is_of_data:
                    yield finding
            if self._passing is None and reason is None and self.plan.batches:
                samples.try_other_samples(self.plan, self._fails_with)
        if finding.sample_test:
            return
        rows = self._rows_that_hold(reason)
        if (self._passing is not None and self._is_of_data) or (reason and (rows or reason.bad.problem == "length")):
            yield explaining.of_whole_batch(finding, are_many=rows > 1)

    @functools.cached_property
    def _is_of_data(self) -> bool:
        """Whether the data decides. A test of the program's own, as of an accuracy, may be about the model instead."""
        if self.failure.function or self._passing is None:
            return True
        return not depends_on_weights(self._fails, lambda: self._fails(substitutes=self._passing))

    def _of_size(self, usual_sizes: Sequence[int | None]) -> Finding | None:
        """Repeat the samples until they fill a batch of the usual size."""
        if not self._data:
            return None
        shape, batches = self._data[0].shape, [batch for batch in self.plan.batches if batch.batched]
        size = len(batches[-1].indices()) if batches and batches[-1].indices() else shape[0]
        given = [getattr(batch.loader(), "batch_size", None) for batch in batches[-1:]]
        usual = next((it for it in (*given, *usual_sizes) if it is not None), 2)
        if size not in shape[:2] or not 0 < size < usual:
            return None
        if self._fails(_resizing(shape.index(size), size, torch.arange(usual) % size)) is not False:
            return None
        finding, is_norm = self.failure.finding(self._names, None), self.failure.function == "batch_norm"
        return explaining.of_batch_size(finding, self.failure.error, size, usual, is_norm=is_norm)

    def _too_long(self) -> Reason | None:
        """Find the longest sequence that passes, if the batch fails at its length whatever it holds."""
        first = next(iter(self._data), torch.empty(0))
        if first.dim() != (3 if first.is_floating_point() else 2) or (length := first.shape[1]) < 3:
            return None

        def fails_at(positions: Tensor) -> bool | None:
            return self._fails(_resizing(1, length, positions))

        if not fails_at(torch.zeros(length, dtype=torch.long)) or fails_at(torch.arange(1)):
            return None
        most = bisect.bisect(range(1, length), False, key=lambda count: fails_at(torch.arange(count)) is True)
        return explaining.too_long(length, most) if fails_at(torch.arange(most)) is False else None

    def _rows_that_hold(self, reason: Reason | None) -> int:
        """Count the rows of the data with the refused values, if the step passes with valid ones in their place."""
        if reason is None or (bad := reason.bad).problem != "range" or bad.high is None:
            return 0

        def refused(tensor: Tensor) -> Tensor:
            values = tensor.detach().cpu().double()
            is_outside = ((values < (bad.low or 0)) | (values > (bad.high or 0))) & ~_among(values, bad.allowed)
            return is_outside.to(tensor.device) & bool(_among(values, bad.values).any())

        # A constant of the program's, such as the number of a column, has no row for each sample.
        size = max(1, len(self._data[0])) if self._data else 1
        tables = [tensor for tensor in self._data if tensor.numel() and not len(tensor) % size]
        if not tables or self._fails(lambda tensor: tensor.masked_fill(refused(tensor), 0)) is not False:
            return 0
        return max(int(refused(table).reshape(size, -1).any(1).sum()) for table in tables)

    def _fails_with(self, substitutes: Mapping[int, Tensor]) -> bool | None:
        samples.check_time(self._began)
        fails = self._fails(substitutes=substitutes)
        self._passing = substitutes if fails is False else self._passing
        return fails

    def _fails(self, alter: Alter | None = None, substitutes: Mapping[int, Tensor] | None = None) -> bool | None:
        """Return True if the same exception comes, False if none does, and None if another does."""
        failure = FailingReplay(self.plan, alter, substitutes=substitutes).failure()
        return False if failure is None else failure.is_like(self.failure) or None


def _resizing(dimension: int, size: int, kept: Tensor) -> Alter:
    """Return a function that takes these positions along a dimension, from each tensor that has this size there."""

    def resized(tensor: Tensor) -> Tensor:
        along = next((at for at in (dimension, 0) if tensor.shape[at : at + 1] == (size,)), None)
        is_other = along is None or (along != dimension and tensor.dim() > dimension)
        return tensor if along is None or is_other else tensor.index_select(along, kept.to(tensor.device))

    return resized


def _among(values: Tensor, listed: Sequence[float]) -> Tensor:
    return torch.isin(values, torch.tensor(listed, dtype=values.dtype))
