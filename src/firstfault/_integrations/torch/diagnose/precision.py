"""A replay in float64, which tells a fault of range from a fault of mathematics."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from firstfault._diagnosis.second_opinion import about_range
from firstfault._integrations.torch.diagnose.kernels import Kernel
from firstfault._integrations.torch.diagnose.plan import Call, Input, Plan
from firstfault._integrations.torch.diagnose.recorder import Key
from firstfault._integrations.torch.diagnose.replay import Replay
from firstfault._integrations.torch.diagnose.sandbox import GuardedRecorder


def verdict_in_float64(plan: Plan, sanitized: Collection[Key], naming: bool) -> str | None:
    """A sentence for the report. None if the step cannot be run that way."""
    if plan.writes_through_pointers:  # such a kernel would misread float64
        return None
    result = _WideReplay(plan, sanitized=sanitized, naming=naming, places=False).run()
    return None if result.error is not None else about_range(result.present)


def _cast(item: Any, dtype: torch.dtype) -> Any:
    if isinstance(item, torch.dtype):
        return dtype if item.is_floating_point else item
    return item.to(dtype) if isinstance(item, Tensor) and item.is_floating_point() else item


class _WideRecorder(GuardedRecorder):
    def run_kernel(self, func: Any, kernel: Kernel, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
        if func.is_view:
            return super().run_kernel(func, kernel, args, kwargs, targets)
        if kernel.draws:  # float64 would draw other numbers from the same seed
            drawn = func(
                *(_cast(each, torch.float32) for each in args),
                **tree_map(lambda each: _cast(each, torch.float32), kwargs),
            )
            if targets:
                return super().run_kernel(torch.ops.aten.copy_.default, kernel, (targets[0], drawn), {}, targets)
            return tree_map(lambda each: _cast(each, torch.float64), drawn)

        def widened(item: Any) -> Any:
            return item if any(item is target for target in targets) else _cast(item, torch.float64)

        result = super().run_kernel(func, kernel, tree_map(widened, args), tree_map(widened, kwargs), targets)
        return tree_map(widened, result)


class _WideReplay(Replay):
    def make_recorder(self, sanitized: Collection[Key], kept: Collection[Key], places: bool) -> GuardedRecorder:
        return _WideRecorder(self.sandbox, sanitized, kept, places=places)

    def prepare(self) -> None:
        super().prepare()
        self._wide: dict[int, Tensor] = {}
        for module in {id(each): each for root in self.plan.modules() for each in root.modules()}.values():
            for members in (module._parameters, module._buffers):
                members.update({name: self._widen(each) for name, each in members.items() if each is not None})  # type: ignore[misc]

    def copy_of(self, each: Input, value: Tensor) -> Tensor:
        copy = super().copy_of(each, value)
        return self._widen(value) if copy is value else _cast(copy, torch.float64)

    def autocast(self, call: Call) -> dict[str, Any]:
        return {}

    def suspects(self) -> list[Tensor]:
        return [self._wide.get(id(each), each) for each in self.plan.suspects]

    def _widen(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._wide:
            wide = _cast(tensor.detach().clone(), torch.float64).requires_grad_(tensor.requires_grad)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            self._wide[id(tensor)] = torch.nn.Parameter(wide, tensor.requires_grad) if is_parameter else wide
            self._wide[id(self._wide[id(tensor)])] = self._wide[id(tensor)]
        return self._wide[id(tensor)]
