"""Reads NVFlare's messages and contexts for the guards."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.fl_constant import FilterKey, FLContextKey, ReservedKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.model import ModelLearnableKey
from nvflare.app_common.app_constant import AppConstants

from firstfault._numeric.aggregation.outcome import Reason
from firstfault._numeric.aggregation.round import inspect_update
from firstfault.guards import _tensors

UPDATES = [DataKind.WEIGHTS, DataKind.WEIGHT_DIFF]
_TASK = "firstfault_task"
WITHHELD = "firstfault_withheld"  # in the meta of an emptied update: why, until a server has told of it
_WITHHELD_FOR = {
    "nan": "{} holds NaN",
    "inf": "{} holds Inf",
    "state": "{} is invalid",
    "shape": "{} has another shape than in the model",
    "weight": "its weight is negative or not finite",
}


def remember_task(fl_ctx: FLContext) -> None:
    """Keep a task's round and the model's masks, as a client drops the task before its result is filtered."""
    task = fl_ctx.get_prop(FLContextKey.TASK_DATA)
    if not isinstance(task, Shareable):
        return
    whole = dxo_of(task)
    sent = whole.data if whole and whole.data_kind == DataKind.WEIGHTS else {}
    masks = {name: value for name, value in sent.items() if _tensors.is_tensor(value) and inspect_update([value]).inf}
    fl_ctx.set_prop(_TASK, (task.get_header(AppConstants.CURRENT_ROUND), deepcopy(masks)), private=True, sticky=False)


def model_for_filter(fl_ctx: FLContext) -> Mapping[str, Any]:
    """Return the server's model, or on a client the tensors of the remembered task that hold infinities."""
    return global_model(fl_ctx) if is_incoming(fl_ctx) else dict(fl_ctx.get_prop(_TASK, (None, {}))[1])


def global_model(fl_ctx: FLContext | None) -> Mapping[str, Any]:
    """Return the server's model, or an empty one."""
    learnable = fl_ctx and fl_ctx.get_prop(AppConstants.GLOBAL_MODEL)
    weights = learnable.get(ModelLearnableKey.WEIGHTS) if isinstance(learnable, Mapping) else None
    return weights if isinstance(weights, Mapping) else {}


def dxo_of(shareable: Any) -> DXO | None:
    """Return the DXO in a Shareable, or None if it has none."""
    try:
        return from_shareable(shareable) if isinstance(shareable, Shareable) else None
    except (TypeError, ValueError):
        return None


def is_incoming(fl_ctx: FLContext) -> bool:
    """Return whether the filter is running on the side that receives the result."""
    return bool(fl_ctx.get_prop(FLContextKey.FILTER_DIRECTION) == FilterKey.IN)


def sender(shareable: Shareable, fl_ctx: FLContext) -> tuple[int | None, str]:
    """Return the round and the client of a result."""
    if is_incoming(fl_ctx):
        client = shareable.get_peer_prop(ReservedKey.IDENTITY_NAME, "?")
        return shareable.get_cookie(AppConstants.CONTRIBUTION_ROUND), client
    return fl_ctx.get_prop(_TASK, (None, {}))[0], fl_ctx.get_identity_name("?")


def updates_in(dxo: DXO) -> Iterator[DXO]:
    """Yield the weights and differences in a DXO, which may be a collection."""
    if dxo.data_kind in UPDATES:
        yield dxo
    elif dxo.data_kind == DataKind.COLLECTION:
        for part in dxo.data.values() if isinstance(dxo.data, Mapping) else dxo.data:
            if isinstance(part, DXO):
                yield from updates_in(part)


def is_empty(result: Any) -> bool:
    """Return whether a result has updates, none of which holds a tensor."""
    parts = list(updates_in(whole)) if (whole := dxo_of(result)) else []
    return bool(parts) and not any(part.data for part in parts)


def why_withheld(meta: Mapping[str, Any]) -> Reason | None:
    """Return the reason that a client's filter gave for emptying its update."""
    note = meta[WITHHELD]
    if not isinstance(note, Mapping) or str(note.get("kind")) not in _WITHHELD_FOR:
        return None
    tensor = None if note.get("tensor") is None else str(note["tensor"])
    return Reason(f"its own filter found that {_WITHHELD_FOR[note['kind']].format(tensor)}", note["kind"], tensor)


def steps(meta: Mapping[str, Any]) -> float:
    """Return an update's number of steps, which is 1 if it gives none."""
    count = meta.get(MetaKey.NUM_STEPS_CURRENT_ROUND)
    return 1.0 if count is None else number(count)


def number(value: Any) -> float:
    """Return the value as a float, or NaN if it is no number."""
    try:
        return float(value)
    except (OverflowError, RuntimeError, TypeError, ValueError):
        return math.nan
