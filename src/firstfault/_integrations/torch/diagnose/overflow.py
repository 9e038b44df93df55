"""Finds the sample behind gradients that are finite, and so large that their squares overflow."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from firstfault._base.findings import Finding
from firstfault._integrations.torch.diagnose import records
from firstfault._integrations.torch.diagnose.plan import Plan
from firstfault._integrations.torch.diagnose.replay import gradient_norms


def with_sample(finding: Finding, plan: Plan, parameters: list[Tensor], norm: float) -> Iterator[Finding]:
    """Yield the finding with its sample. `norm` is the true norm of these parameters' gradients in the real step."""
    plan = dataclasses.replace(plan, suspects=parameters, parameters=[*plan.parameters, *parameters])
    limit = min(math.sqrt(torch.finfo(parameter.dtype).max) for parameter in parameters)
    began = time.monotonic()

    def replayed_norm(substitutes: Mapping[int, Tensor]) -> float:
        records.check_time(began)
        return math.hypot(*next(gradient_norms(plan, substitutes), [math.nan]))

    # A replay leaves out what the program did to the gradients afterwards, such as dividing them by a loss scale.
    if not 0 < (whole := replayed_norm({})) < math.inf:
        return

    def overflows(substitutes: Mapping[int, Tensor]) -> bool | None:
        found = replayed_norm(substitutes) / whole * norm
        return None if math.isnan(found) else found > limit

    yield from records.with_sample(finding, plan, overflows)
