"""Runs a step or one kernel again in float64, to tell faults of range, mathematics and installation apart."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from firstfault._base import isolation
from firstfault._base.findings import Finding
from firstfault._diagnosis.second_opinion import Suspect, reconsider
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.compat import tree_leaves, tree_map
from firstfault._integrations.torch.diagnose import frugal
from firstfault._integrations.torch.diagnose.kernels import Kernel
from firstfault._integrations.torch.diagnose.plan import Input, Plan
from firstfault._integrations.torch.diagnose.recorder import Op, Operands
from firstfault._integrations.torch.diagnose.replay import Replay
from firstfault._integrations.torch.diagnose.sandbox import GuardedRecorder
from firstfault._integrations.torch.diagnose.widened import Widened, with_narrow_values
from firstfault._native import Stats

_LOOKUPS = ("embedding", "index_select")


def remains_in_float64(plan: Plan, **options: Any) -> bool | None:
    """Return whether the fault remains in float64, or None if the step cannot run that way."""
    plan = replace(plan, calls=[replace(call, autocast={}) for call in plan.calls])
    replay = _WideReplay(plan, places=False, recorder=_WideRecorder, **options)
    replay.copies_late = isolation.forked.is_child  # native code that misuses such a weight must not crash the program
    if (result := replay.run()).error is not None and replay.has_late_copies:
        result = _WideReplay(plan, places=False, recorder=_WideRecorder, **options).run()
    return None if result.error is not None else result.present


def _cast(item: Any, dtype: torch.dtype) -> Any:
    if isinstance(item, torch.dtype):
        return dtype if item.is_floating_point else item
    return item.to(dtype) if isinstance(item, Tensor) and item.is_floating_point() else item


class _WideRecorder(GuardedRecorder):
    """Runs every kernel in float64."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return with_narrow_values(functools.partial(super().__torch_dispatch__, func, types), func, args, kwargs or {})

    def run_kernel(self, func: Any, kernel: Kernel, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
        if func.is_view:
            return super().run_kernel(func, kernel, args, kwargs, targets)
        if kernel.name in _LOOKUPS and not targets:  # it reads a few rows of what may be a huge table
            return _cast(super().run_kernel(func, kernel, args, kwargs, targets), torch.float64)
        if kernel.draws:  # float64 would draw other numbers from the same seed
            narrow = functools.partial(_cast, dtype=torch.float32)
            drawn = func(*map(narrow, args), **tree_map(narrow, kwargs))
            if targets:
                return super().run_kernel(torch.ops.aten.copy_.default, kernel, (targets[0], drawn), {}, targets)
            return tree_map(lambda item: _cast(item, torch.float64), drawn)

        def widened(item: Any) -> Any:
            return item if any(item is target for target in targets) else _cast(item, torch.float64)

        result = super().run_kernel(func, kernel, tree_map(widened, args), tree_map(widened, kwargs), targets)
        return tree_map(widened, result)


class _WideReplay(Replay):
    """A replay with float64 copies of the weights and inputs. With `copies_late`, each kernel makes its own."""

    copies_late = has_late_copies = False

    def prepare(self) -> None:
        super().prepare()
        self._wide: dict[int, Tensor] = {}
        for module in {id(part): part for root in self.plan.modules() for part in root.modules()}.values():
            for members in (module._parameters, module._buffers):
                members.update({name: self._widen(t) for name, t in members.items() if t is not None})  # type: ignore[misc]

    def copy_of(self, given: Input, value: Tensor) -> Tensor:
        copy = super().copy_of(given, value)
        return self._widen(value) if copy is value else _cast(copy, torch.float64)

    def suspects(self) -> list[Tensor]:
        return [self._wide.get(id(suspect), suspect) for suspect in self.plan.suspects]

    def _widen(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._wide:
            self._wide[id(tensor)] = wide = self._copy(tensor)
            self._wide[id(wide)] = wide
        return self._wide[id(tensor)]

    def _copy(self, tensor: Tensor) -> Tensor:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if self.copies_late and is_parameter and frugal.is_large(tensor) and not tensors.any_bad([tensor]):
            self.has_late_copies = True
            return Widened.of_parameter(tensor)
        wide = _cast(tensor.detach().clone(), torch.float64).requires_grad_(tensor.requires_grad)
        return torch.nn.Parameter(wide, tensor.requires_grad) if is_parameter else wide


def blame_installation(finding: Finding, op: Op) -> Finding | None:
    """Return the finding that blames the installation, if `op` is finite on the CPU in float64."""
    operands = op.operands
    if operands is None or getattr(operands.function, "namespace", None) != "aten" or not operands.outputs:
        return None
    given = [value for _, value, _ in operands.inputs if isinstance(value, Tensor)]
    if any(t.is_complex() or t.layout != torch.strided for t in (*given, *operands.outputs)):
        return None
    schema = operands.function._schema
    keeps_statistics = any(argument.name == "running_var" for argument in schema.arguments)
    if keeps_statistics and not tensors.any_bad(operands.outputs[: len(schema.returns)]):
        return None  # only its running statistics are bad, which they may have been before
    suspect = Suspect(
        kernel=op.key[1],
        device=str(operands.outputs[0].device),
        dtypes=[tensors.dtype_name(t) for t in (*given, *operands.outputs) if t.is_floating_point()],
        operands=[tensors.stats_of(t) for t in given if t.is_floating_point()],
        numbers=[setting for setting in operands.settings.values() if isinstance(setting, float)],
    )
    return reconsider(finding, suspect, lambda: _in_float64(operands))


def _in_float64(operands: Operands) -> list[Stats]:
    # The running statistics of a batch normalization in training are not kept, and it runs without them.
    arguments = {given.name: None for given in operands.function._schema.arguments} | operands.settings
    arguments |= {name: value for name, value, _ in operands.inputs if isinstance(value, Tensor)}
    if "half_to_float" in arguments:
        arguments["half_to_float"] = False
    with torch.no_grad():
        copies = {name: v.to("cpu", copy=True) for name, v in arguments.items() if isinstance(v, Tensor)}
        results = operands.function(**{name: _cast(v, torch.float64) for name, v in (arguments | copies).items()})
    return [tensors.stats_of(result) for result in tree_leaves(results) if isinstance(result, Tensor)]
