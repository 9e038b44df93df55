"""Guards NVFlare, with an aggregator, and with a filter for jobs that keep an aggregator of their own."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Mapping
from typing import Any

from nvflare.apis.dxo import DXO, DataKind, MetaKey
from nvflare.apis.dxo_filter import DXOFilter
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import ReservedKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.aggregators.model_aggregator import ModelAggregator
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.fuel.utils.log_utils import get_obj_logger

from firstfault._base.catalogue import Message
from firstfault._numeric.aggregation.outcome import Reason
from firstfault._numeric.aggregation.round import inspect_update
from firstfault.guards import _dxos, _tensors
from firstfault.guards._pool import Pool, recipe
from firstfault.guards._reporter import Reporter
from firstfault.guards._tensors import Tensors

__all__ = ["GuardedAggregator", "UpdateFilter"]

_REPORTED = "firstfault_reported"  # the aggregator has said that the model is kept, so a filter need not


class GuardedAggregator(ModelAggregator):
    """Aggregates the valid updates of a round, for FedAvg and for ScatterAndGather.

    `method` and its options are those of `firstfault.aggregate`. As in NVFlare's own aggregators, a client's weight is
    its number of steps times its entry in `aggregation_weights`, and `exclude_vars` is a pattern of names to leave out.
    """

    def __init__(
        self,
        method: str = "mean",
        trim: float | None = None,
        malicious: int | None = None,
        select: int | None = None,
        exclude_vars: str | None = None,
        aggregation_weights: dict[str, float] | None = None,
    ) -> None:
        super().__init__()
        # A recipe writes the job's JSON from the attributes that are named as the arguments.
        self.method, self.trim, self.malicious, self.select = method, trim, malicious, select
        self.exclude_vars, self.aggregation_weights = exclude_vars, aggregation_weights
        self._recipe = recipe(method, trim, malicious, select)
        self._excluded = re.compile(exclude_vars) if exclude_vars else None
        self._reporter = Reporter("nvflare", get_obj_logger(self))
        self.rejected = self._reporter.rejected
        self._lock = threading.RLock()
        self.reset_stats()

    def reset_stats(self) -> None:
        """Forget the round so far."""
        with self._lock:
            self._pool: Pool | None = None
            self._metrics: dict[str, Mapping[str, Any]] = {}  # of each client that has answered

    def accept(self, shareable: Shareable, fl_ctx: FLContext) -> bool:
        """Take a result from ScatterAndGather, and return whether it will be used."""
        self.fl_ctx = fl_ctx
        client = shareable.get_peer_prop(ReservedKey.IDENTITY_NAME, None)
        round = shareable.get_cookie(AppConstants.CONTRIBUTION_ROUND)
        if shareable.get_return_code() != ReturnCode.OK:
            return False
        if round is not None and round != fl_ctx.get_prop(AppConstants.CURRENT_ROUND, round):
            self.warning(f"The update of client {client} for round {round} came too late, and is not used.")
            return False
        try:
            model = FLModelUtils.from_shareable(shareable, fl_ctx)
        except (TypeError, ValueError):
            model = FLModel()
        model.meta["client_name"] = client
        return self.accept_model(model)

    def accept_model(self, model: FLModel) -> bool:
        """Take one client's update, and return whether it will be used."""
        with self._lock:
            pool = self._open(model.current_round)
            client = model.meta.get("client_name") or f"#{len(self._metrics) + 1}"
            if client in self._metrics:
                self._reporter.remark(f"Client {client} answered twice in one round; only its first answer counts.")
                return False
            self._metrics[client] = model.metrics or {}
            if not model.params and _dxos.WITHHELD in model.meta:
                if reason := _dxos.why_withheld(model.meta):
                    self._reporter.reject(pool.round, client, reason)
                return False
            weight = _dxos.steps(model.meta) * (self.aggregation_weights or {}).get(client, 1.0)
            update = _tensors.read(self._included(model.params))
            return pool.add(client, update, weight, difference=model.params_type == ParamsType.DIFF)

    def aggregate_model(self) -> FLModel:
        """End the round, and return its aggregate."""
        with self._lock:
            pool, metrics = self._open(None), self._metrics
            self.reset_stats()
            result = pool.finish()
        if self.fl_ctx is not None:
            self.fl_ctx.set_prop(_REPORTED, result is None, private=True, sticky=False)
        # An empty difference keeps the model. Empty weights would replace it.
        kind = ParamsType.DIFF if result is None or pool.difference else ParamsType.FULL
        return FLModel(kind, result or {}, metrics=_mean_metrics(metrics, pool.used), current_round=pool.round)

    def _open(self, round: int | None) -> Pool:
        if self._pool is None:
            if self.fl_ctx is not None:
                round = self.fl_ctx.get_prop(AppConstants.CURRENT_ROUND, round)
            model = _tensors.read(self._included(_dxos.global_model(self.fl_ctx)))
            self._pool = Pool(self._reporter, round, model, self._recipe, streaming=True)
        return self._pool

    def _included(self, params: Any) -> dict[str, Any]:
        items = params.items() if isinstance(params, Mapping) else ()
        return {name: value for name, value in items if not (self._excluded and self._excluded.search(str(name)))}


class UpdateFilter(DXOFilter):
    """Empties a bad update, which NVFlare's aggregators then pass over. It is for task results, on either side.

    Turn `check_shapes` off for a model whose tensors change their shapes from round to round.
    """

    def __init__(self, check_shapes: bool = True) -> None:
        super().__init__(supported_data_kinds=_dxos.UPDATES, data_kinds_to_filter=None)
        self.check_shapes = check_shapes
        self._reporter = Reporter("nvflare", get_obj_logger(self))
        self.rejected = self._reporter.rejected

    def process(self, shareable: Shareable, fl_ctx: FLContext) -> Shareable:
        """Filter a result. If one of its updates is bad, all are emptied."""
        # An error code would be plainer than an empty update, but by default it ends the job.
        shareable = super().process(shareable, fl_ctx)
        if (whole := _dxos.dxo_of(shareable)) is None:
            return shareable
        parts = list(_dxos.updates_in(whole))
        withheld = next((part.meta for part in parts if not part.data and _dxos.WITHHELD in part.meta), None)
        if withheld is None:
            return shareable
        note = withheld[_dxos.WITHHELD]
        if _dxos.is_incoming(fl_ctx):
            if reason := _dxos.why_withheld(withheld):
                self._reporter.reject(*_dxos.sender(shareable, fl_ctx), reason)
            note = {}
        for part in parts:
            part.data = {}
            part.meta |= {_dxos.WITHHELD: note, MetaKey.NUM_STEPS_CURRENT_ROUND: 0}
        return whole.update_shareable(shareable)

    def process_dxo(self, dxo: DXO, shareable: Shareable, fl_ctx: FLContext) -> DXO | None:
        """Return an empty update in place of a bad one, or None for a valid one."""
        if (reason := self._check(dxo, _dxos.model_for_filter(fl_ctx))) is None:
            return None
        self._reporter.reject(*_dxos.sender(shareable, fl_ctx), reason)
        note = {} if _dxos.is_incoming(fl_ctx) else {"kind": reason.kind, "tensor": reason.tensor}
        return DXO(dxo.data_kind, {}, {**dxo.meta, _dxos.WITHHELD: note})

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        """Remember a client's task, or keep the server's model after a round with no valid update."""
        if event_type == EventType.AFTER_TASK_DATA_FILTER:
            _dxos.remember_task(fl_ctx)
        elif event_type == AppEventType.AFTER_AGGREGATION:
            self._check_result(fl_ctx)

    def _check_result(self, fl_ctx: FLContext) -> None:
        result = fl_ctx.get_prop(AppConstants.AGGREGATION_RESULT)
        if isinstance(result, FLModel):
            if result.params or result.params_type != ParamsType.FULL:
                return
            result.params_type = ParamsType.DIFF  # FedAvg would put these empty weights in the model's place
        elif fl_ctx.get_prop(_REPORTED) or not _dxos.is_empty(result):
            return
        round = fl_ctx.get_prop(AppConstants.CURRENT_ROUND)
        self._reporter.keep_model(round, Message("guards.kept_no_update"))

    def _check(self, dxo: DXO, model: Mapping[str, Any]) -> Reason | None:
        everything = _tensors.read(dxo.data)
        update = {name: value for name, value in everything.items() if _tensors.is_tensor(value)}
        if len(update) < len(everything):
            unread = min(map(str, everything.keys() - update.keys()))
            self._reporter.remark(f"{unread} is not an array of numbers, so it passes unchecked.")
        if not update:
            return None
        # Quantized or masked values say nothing about the model's shapes and variances.
        encoded = dxo.get_meta_prop(MetaKey.PROCESSED_ALGORITHM) is not None
        known: Tensors = {} if encoded else {n: t for n, t in _tensors.read(model).items() if _tensors.is_tensor(t)}
        difference = encoded or dxo.data_kind == DataKind.WEIGHT_DIFF
        if self.check_shapes and (reason := _tensors.misfit(update, known)):
            return reason
        context = _tensors.context(update, known, difference=difference)
        reason = inspect_update(update, _dxos.steps(dxo.meta), **context).reason
        return reason or (_tensors.invalid_state(update, known) if difference else None)


def _mean_metrics(metrics: Mapping[str, Mapping[str, Any]], weights: Mapping[str, float]) -> dict[str, float] | None:
    """Average each metric over the clients in the result that gave a finite number for it."""
    sums: dict[str, tuple[float, float]] = {}
    for client, weight in weights.items():
        for name, value in metrics[client].items():
            if weight and not isinstance(value, str) and math.isfinite(number := _dxos.number(value)):
                total, shares = sums.get(name, (0.0, 0.0))
                sums[name] = total + weight * number, shares + weight
    return {name: total / shares for name, (total, shares) in sums.items()} or None
