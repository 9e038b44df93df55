"""Recognizes a 0/0 that is the mean of a loss over no labels, written as a sum divided by a count."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

from torch import Tensor

from firstfault._base.findings import Finding
from firstfault._integrations.torch.diagnose.kernels import Kernel
from firstfault._integrations.torch.diagnose.plan import Plan
from firstfault._integrations.torch.diagnose.recorder import Key
from firstfault._integrations.torch.diagnose.replay import Replay, Result
from firstfault._integrations.torch.diagnose.sandbox import GuardedRecorder

_LOSS_KERNELS = ("nll_loss_forward", "nll_loss2d_forward")
_COMPARISONS = ("eq", "ne")
_IGNORED = -100  # PyTorch's default ignore_index
_FIX = (
    "Leave out samples with no usable label, or divide by max(count, 1). If sequences are truncated, check that the "
    "labelled part survives."
)


class _LossAdder(GuardedRecorder):
    """Adds 1 to each loss that is 0 because its labels are ignored, and inverts a mask that leaves out every label."""

    losses: list[tuple[Tensor, int]]  # which labels are ignored, and their value

    def run_kernel(self, func: Any, kernel: Kernel, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
        result = super().run_kernel(func, kernel, args, kwargs, targets)
        if kernel.name in _LOSS_KERNELS:
            bound = kernel.bind(args, kwargs)
            if (ignored := bound["target"] == bound["ignore_index"]).any():
                self.losses.append((ignored, bound["ignore_index"]))
                result[0].add_(ignored.reshape(result[0].shape) if result[0].dim() else ignored.all())
        elif kernel.name in _COMPARISONS and not targets and _are_all_ignored(*args[:2]):
            self.losses.append((args[0] == _IGNORED, _IGNORED))
            result.logical_not_()
        return result


def _are_all_ignored(labels: Tensor, other: object) -> bool:
    return type(other) is int and other == _IGNORED and not labels.is_floating_point() and bool((labels == other).all())


def as_missing_labels(finding: Finding, plan: Plan, result: Result, sanitized: Collection[Key]) -> Finding:
    """Return an FF0211 finding in place of this 0/0, if it averages a loss whose labels are all ignored."""
    origin, ops = result.origin, result.recorder.ops
    if origin is None or not any(op.key[1] in (*_LOSS_KERNELS, *_COMPARISONS) for op in ops):
        return finding
    losses: list[tuple[Tensor, int]] = []

    class Changed(Replay):
        def make_recorder(self, sanitized: Collection[Key], kept: Collection[Key], places: bool) -> GuardedRecorder:
            recorder = _LossAdder(self.sandbox, sanitized, kept, places=places)
            recorder.losses = losses
            return recorder

    # The 0/0 goes away only if it is made of that loss or that mask.
    changed = Changed(plan, sanitized=sanitized, places=False).run()
    graph = changed.recorder.graph
    division = next((op for op in changed.recorder.ops if op.key == origin), None)
    if not losses or division is None:
        return finding
    stats = graph.value(graph.first_output(division.id)).stats
    if stats.nan:
        return finding
    ignored, label = next((each for each in losses if each[0].all()), losses[-1])
    if ignored.all():
        labels = f"Every label ({ignored.numel():,} in all) is ignore_index, {label}"
    else:
        labels = f"In {stats.inf:,} of the {stats.count:,} parts that the loss is averaged over, every label is "
        labels += f"ignore_index, {label}"
    cause = f"{labels}, so the summed loss is 0, and {finding.op} divides it by a count of 0."
    return dataclasses.replace(finding, code="FF0211", cause=cause, fix=_FIX)
