"""Runs the latest forward passes again on the CPU after a device-side assert, to find the operation and the sample.

Nothing on the device can be read any more. The tape still has each batch as it was before it was moved there, and
constants stand in for the weights. A refused value is reported only if it is the same with two different constants.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.overrides import TorchFunctionMode

from firstfault._base import isolation, linux
from firstfault._base.findings import Finding
from firstfault._integrations.torch.diagnose.batch_errors import BatchError
from firstfault._integrations.torch.diagnose.failing import FailingReplay
from firstfault._integrations.torch.diagnose.plan import Call, Plan, Planner, Sign
from firstfault._integrations.torch.names import Names
from firstfault._native import Kind, Trait

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker

_STEPS = 2  # the device's error reaches the host in the same step or the next


def diagnose(checker: ThreadChecker) -> Finding | None:
    """Return the finding for the first call of the latest steps that the CPU refuses, if there is one."""
    planner = Planner(checker.tape, checker.tapes.generators, is_readable=False)
    forward = [
        entry
        for entry in checker.tape.entries()
        if entry.step > checker.context.steps - _STEPS and entry.kind is not Kind.backward
        if not (entry.from_gradient or entry.traits & Trait.READS_OUT) and planner.plan([entry], Sign.EXCEPTION)
    ]
    if (plan := planner.plan(forward, Sign.EXCEPTION)) is None:
        return None
    return isolation.run(lambda: _findings(plan), fork=False).result


def _findings(plan: Plan) -> Iterator[Finding]:
    names = Names()
    names.module(next(iter(plan.modules()), None))  # while the modules have their own tensors
    with _on_cpu(plan) as stand_ins, _ToCpu():
        if stand_ins is None or (failure := FailingReplay(plan).failure()) is None:
            return
        plan.calls, plan.error = _leading_to(plan, failure.call.id), type(failure.error).__name__
        refused = []
        for value in (1, 0):
            for tensor in stand_ins:
                tensor.data.fill_(value)
            experiments = BatchError(plan, names)
            refused.append(experiments.reproduce() and (reason := experiments.finding[1]) and reason.bad)
        if refused[0] and refused[0] == refused[1]:
            yield from experiments.findings([])


def _leading_to(plan: Plan, last: int) -> list[Call]:
    """Return the calls of that call's step up to it, and the earlier ones that they read from."""
    calls = [call for call in plan.calls if call.id <= last]
    needed = {call.id for call in calls if call.step == calls[-1].step}
    for call in reversed(calls):
        needed.update(given.producer for given in call.inputs if call.id in needed)
    return [call for call in calls if call.id in needed]


@contextlib.contextmanager
def _on_cpu(plan: Plan) -> Iterator[list[Tensor] | None]:
    """Put stand-ins in place of the plan's tensors on a device for a while, and give them if there is room."""
    modules: list[Module] = [part for root in plan.modules() for part in root.modules()]
    homes: list[dict[str, Any]]
    homes = [home for module in modules for home in (vars(module), module._parameters, module._buffers)]
    found = [(home, key, value) for home in homes for key, value in home.items() if _is_elsewhere(value)]
    held = [given for given in plan.held() if _is_elsewhere(given.value)]
    originals = {id(value): value for value in (*(it[2] for it in found), *(it.value for it in held))}
    if 2 * sum(value.nbytes for value in originals.values() if value is not None) > linux.available_bytes():
        yield None
        return
    stand_ins = {key: _stand_in(value) for key, value in originals.items()}
    for given in held:
        given.value, given.batch, given.computed = stand_ins[id(given.value)], None, True
    for at, call in enumerate(plan.calls):
        plan.calls[at] = dataclasses.replace(call, torch_rng=call.torch_rng[:1], autocast={}, grad_enabled=False)
    try:
        for home, key, value in found:
            home[key] = stand_ins[id(value)]
        yield list(stand_ins.values())
    finally:
        for home, key, value in found:
            home[key] = value


def _is_elsewhere(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def _stand_in(tensor: Any) -> Tensor:
    zeros = torch.zeros(tensor.shape, dtype=tensor.dtype)
    return Parameter(zeros, requires_grad=False) if isinstance(tensor, Parameter) else zeros


class _ToCpu(TorchFunctionMode):
    """Makes every call that names a device use the CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.cuda, Tensor.pin_memory):
            return args[0]
        # In `to`, a number is the index of a GPU.
        args = [_cpu_for(given, is_device=func is Tensor.to and at == 1) for at, given in enumerate(args)]
        kwargs = {name: _cpu_for(given, is_device=name == "device") for name, given in (kwargs or {}).items()}
        return func(*args, **kwargs)


def _cpu_for(value: object, *, is_device: bool) -> object:
    return "cpu" if isinstance(value, torch.device) or (is_device and isinstance(value, str | int)) else value
