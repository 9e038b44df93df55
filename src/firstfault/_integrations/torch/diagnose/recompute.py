"""One kernel, run again on the CPU in float64, for a second opinion on the installation."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from firstfault._base.findings import Finding
from firstfault._diagnosis.second_opinion import Suspect, reconsider
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.diagnose.recorder import Op, Operands
from firstfault._native import Stats


def blame_installation(finding: Finding, op: Op) -> Finding | None:
    """`op` made the bad value of the finding."""
    operands = op.operands
    if operands is None or getattr(operands.function, "namespace", None) != "aten" or not operands.outputs:
        return None
    given = [value for _, value, _ in operands.inputs if isinstance(value, Tensor)]
    if any(each.is_complex() or each.layout != torch.strided for each in (*given, *operands.outputs)):
        return None
    schema = operands.function._schema
    keeps_statistics = any(each.name == "running_var" for each in schema.arguments)
    if keeps_statistics and not tensors.any_bad(operands.outputs[: len(schema.returns)]):
        return None  # only its running statistics are bad, which they may have been before
    suspect = Suspect(
        kernel=op.key[1],
        device=str(operands.outputs[0].device),
        dtypes=[tensors.dtype_name(each) for each in (*given, *operands.outputs) if each.is_floating_point()],
        operands=[tensors.stats_of(each) for each in given if each.is_floating_point()],
        numbers=[each for each in operands.settings.values() if isinstance(each, float)],
    )
    return reconsider(finding, suspect, lambda: _in_float64(operands))


def _in_float64(operands: Operands) -> list[Stats]:
    # The running statistics of a batch normalization in training are not kept, and it runs without them.
    arguments = {each.name: None for each in operands.function._schema.arguments} | operands.settings
    arguments |= {name: value for name, value, _ in operands.inputs if isinstance(value, Tensor)}
    if "half_to_float" in arguments:
        arguments["half_to_float"] = False
    with torch.no_grad():
        results = operands.function(**{name: _widened(value) for name, value in arguments.items()})
    return [tensors.stats_of(each) for each in tree_leaves(results) if isinstance(each, Tensor)]


def _widened(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.to("cpu", _widened(item.dtype), copy=True)
    return torch.float64 if isinstance(item, torch.dtype) and item.is_floating_point else item
