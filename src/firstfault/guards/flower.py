"""Guards Flower: `guard` is for a strategy of either API, and `guard_mod` for a client."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from flwr.app import Array, ArrayRecord, Error, Message

from firstfault._base import catalogue
from firstfault._diagnosis.federation import screening
from firstfault._integrations.flower import compat, errors, records
from firstfault._numeric.aggregation.outcome import fault, fault_kind
from firstfault.guards._reporter import Rejection, log_warning
from firstfault.guards._statistics import repaired_statistics

Strategy = TypeVar("Strategy")
_log = logging.getLogger("flwr")
_AGGREGATIONS = ("aggregate_train", "aggregate_fit")


def guard(strategy: Strategy, *, names: Iterable[str] | None = None) -> Strategy:
    """Make a strategy leave out bad updates, and keep its server momentum off running statistics.

    It is changed in place, and returned. Its `rejected` then lists the `(round, node id, reason)` of each update that
    it left out. For tensors that travel as a list, `names` gives their names in order, as a `state_dict()` does.
    """
    cls: Any = type(strategy)
    methods = {name: method for name, method in _METHODS.items() if hasattr(cls, name)}
    if not methods.keys() & _AGGREGATIONS:
        raise TypeError(f"guard takes an instance of a Flower strategy, not {strategy!r}")
    if "_firstfault" not in vars(strategy):
        overrides = {name: _override(cls, name, method) for name, method in methods.items()}
        members = {**overrides, "__reduce_ex__": _reduce, "__module__": cls.__module__}
        strategy.__class__ = type(cls)(cls.__name__, (cls, *_guarded_base(cls)), members)
    vars(strategy).update(_firstfault=_Guard(None if names is None else list(names)), rejected=[])
    return strategy


def guard_mod(message: Message, context: Any, call_next: Callable[[Message, Any], Message]) -> Message:
    """Answer with an error in place of an update that holds NaN or Inf. Use it as a ClientApp's mod."""
    model = records.of_message(message)
    reply = call_next(message, context)
    arrays = records.of_message(reply) if records.stage_of(message) == "train" else None
    reason = screening.check(arrays, model, deltas=True)[0] if arrays else None
    if reason is None:
        return reply
    _log.warning("%s%s", errors.WITHHELD, reason)
    return Message(Error(compat.PRECONDITION_FAILED, errors.withheld(reason.tensor, reason.kind)), reply_to=message)


def _guarded_base(cls: type[Any]) -> list[type[Any]]:
    """Return a guarded version of the Flower class to which a user's aggregation delegates, if there is one.

    The user's method then gets a sound result from `super()`, which it may be about to save.
    """
    name = next(name for name in _AGGREGATIONS if hasattr(cls, name))
    base = next(base for base in cls.__mro__ if _is_flowers(base))
    if _is_flowers(getattr(cls, name)) or not hasattr(base, name) or name in getattr(base, "__abstractmethods__", ()):
        return []
    return [type(base)(base.__name__, (base,), {name: _override(base, name, _Guard.aggregate)})]


def _is_flowers(definition: Any) -> bool:
    return definition is object or definition.__module__.startswith("flwr.")


def _reduce(strategy: Any, protocol: int) -> tuple[Any, ...]:
    """Pickle a strategy by its own class, as the guarded one cannot be imported by name."""
    return _guarded_blank, type(strategy).__bases__[:1], vars(strategy)


def _guarded_blank(cls: type[Any]) -> Any:
    return guard(object.__new__(cls))


def _override(cls: type[Any], name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def override(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method(self._firstfault, self, getattr(cls, name), *args, **kwargs)

    def in_round(self: Any, server_round: int, *args: Any, **kwargs: Any) -> Any:
        return override(self, server_round, *args, **kwargs)

    return override if name == "start" else in_round


class _Guard:
    """Wraps the methods of one strategy."""

    def __init__(self, names: list[str] | None) -> None:
        self._names = names
        self._model: dict[str, Any] | None = None
        self._asked = self._aggregated = False

    def start(self, strategy: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._asked = self._aggregated = False
        result = original(strategy, *args, **kwargs)
        if self._asked and not self._aggregated:
            raise fault(catalogue.Message("guards.empty_model"), "silent", {})
        return result

    def configure(self, strategy: Any, original: Callable[..., Any], number: int, *args: Any, **kwargs: Any) -> Any:
        self._model = records.of_model(args[0] if args else kwargs.get("arrays", kwargs.get("parameters")))
        instructions = list(original(strategy, number, *args, **kwargs))
        self._asked |= bool(instructions and self._model)
        return instructions

    def aggregate(self, strategy: Any, original: Callable[..., Any], number: int, *args: Any, **kwargs: Any) -> Any:
        replies = args[0] if args else kwargs.pop("replies" if "replies" in kwargs else "results")
        read = records.Replies(replies, strategy, self._given_names())
        if not read.all_read:
            _log.warning("firstfault: updates that are not plain NumPy arrays pass unchecked in round %s", number)
        updates, names = read.updates, read.names
        model = self._model and records.renamed(self._model, names)
        kinds = {cls.__name__ for layer in records.layers(strategy) for cls in type(layer).__mro__}
        has_sizes = not _is_flowers(original) and screening.are_parts_of(updates, model)
        same_layout = not has_sizes and not any("Xgb" in kind for kind in kinds)
        screening.screen(updates, model, same_layout=same_layout)
        if differences := screening.are_differences(updates, model):
            screening.screen(updates, model, same_layout=same_layout, deltas=True)
        for update in updates:
            if update.reason is not None:
                strategy.rejected.append(Rejection(number, update.node, update.reason))
                facts = {"code": update.reason.code, "client": update.node, "reason": update.reason}
                log_warning(_log, catalogue.Message("guards.left_out", is_node=True, round=number, advice="", **facts))
        valid = [update for update in updates if update.reason is None]
        if all(update.weight == 0 for update in valid):
            valid = []
        with compat.accepting_scalars():
            result = original(strategy, number, list(map(self._in_order, read.keeping(valid))), *args[1:], **kwargs)
        if not result[0]:
            if self._asked:
                log_warning(_log, catalogue.Message("guards.nothing_aggregated", round=number))
            return result
        self._aggregated = True
        if valid and (arrays := records.of_model(result[0])):
            arrays = records.renamed(arrays, names)
            repaired = {} if differences else repaired_statistics(arrays, kinds, valid, model or {})
            own = {new: old for old, new in names.items()}
            for name, array in repaired.items():
                _put(result[0], own.get(name, name), array)
            if reason := screening.check(arrays | repaired, model, deltas=differences)[0]:
                message = catalogue.Message("guards.invalid_round", round=number, reason=reason)
                raise fault(message, fault_kind(reason), {}, reason.tensor)
        return result

    def _given_names(self) -> dict[str, str] | None:
        if self._names is None:
            return None
        if self._model and len(self._model) != len(self._names):
            raise ValueError(f"guard was given {len(self._names)} names, and the model has {len(self._model)} tensors")
        return {str(position): name for position, name in enumerate(self._names)}

    def _in_order(self, reply: Any) -> Any:
        """Put a reply's tensors in the model's order, as FedAvgM and the privacy wrappers pair them by position."""
        if not isinstance(reply, tuple) and reply.has_content() and self._model:
            for key, record in list(reply.content.array_records.items()):
                if set(record) == self._model.keys() and list(record) != list(self._model):
                    reply.content[key] = ArrayRecord({name: record[name] for name in self._model})
        return reply


def _put(model: Any, name: str, array: Any) -> None:
    if hasattr(model, "tensors"):
        model.tensors[int(name)] = Array(array).data
    else:
        model[name] = Array(array)


_METHODS: dict[str, Callable[..., Any]] = {
    "start": _Guard.start,
    "configure_train": _Guard.configure,
    "configure_fit": _Guard.configure,
    "aggregate_train": _Guard.aggregate,
    "aggregate_fit": _Guard.aggregate,
}
