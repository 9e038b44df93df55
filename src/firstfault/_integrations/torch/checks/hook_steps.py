"""Checks the gradients of an optimizer that steps inside a backward pass, from a hook on its parameter."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch.optim import Optimizer

from firstfault import _native
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.checks.clips import without_hooks
from firstfault._integrations.torch.checks.gradients import parameters_of, parameters_on
from firstfault._integrations.torch.diagnose.plan import Sign

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import Sentinel


def check(sentinel: Sentinel, optimizer: Optimizer) -> None:
    """Report a gradient that is not finite before the step uses it. Gradients on a device are not read."""
    if sentinel.judge.resting or torch._C._current_graph_task_id() == -1:
        return
    if not math.isnan(_native.survey_groups(optimizer.param_groups, True).largest):
        return
    parameters = parameters_on(sentinel.tape)
    # Once a weight is bad, this is only an echo of what was reported then.
    if tensors.any_bad(parameters) or (case := sentinel.gradients.gradient_case(parameters_of(optimizer))) is None:
        return
    case.plans[:0] = sentinel.plans(Sign.INPUT, sentinel.gradients.passes()[-1:])
    with without_hooks(parameters, ["_post_accumulate_grad_hooks"]):  # they would step in the replay too
        verdict = sentinel.judge.diagnose(case)
    sentinel.judge.convict(verdict, parameters=parameters)
