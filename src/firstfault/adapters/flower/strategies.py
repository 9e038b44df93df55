"""Every strategy of both of Flower's APIs, the user's own included: where a round begins, and where it is aggregated."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from firstfault.adapters.flower import state
from firstfault.adapters.flower.state import Function, safely

_local = threading.local()  # one strategy may call another, and only the outermost call of each method counts
_loops = {"start": 0, "fit": 0}


def install() -> None:
    state.when_imported("flwr.serverapp.strategy", _hook_family)
    state.when_imported("flwr.server.strategy", _hook_family)
    state.when_imported("flwr.server.server", lambda module: state.replace(module.Server, "fit", _fit))


def in_start() -> bool:
    return _loops["start"] > 0


def in_older_server() -> bool:
    return _loops["fit"] > 0


def _hook_family(module: ModuleType) -> None:
    base = module.Strategy

    def init_subclass(cls: type[Any], **options: Any) -> None:
        super(base, cls).__init_subclass__(**options)
        _hook_class(cls)

    pending, seen = [base], set()
    while pending:
        if (cls := pending.pop()) not in seen:
            seen.add(cls)
            _hook_class(cls)
            pending += cls.__subclasses__()
    base.__init_subclass__ = classmethod(init_subclass)


def _hook_class(cls: type[Any]) -> None:
    for name, hook in _HOOKS.items():
        method = vars(cls).get(name)
        if inspect.isfunction(method) and not getattr(method, "__isabstractmethod__", False):
            state.replace(cls, name, hook)


def _arguments(original: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
    """The strategy, the round, and the model or the replies, however the caller named them."""
    return list(inspect.signature(original).bind(*args, **kwargs).arguments.values())[:3]


def _start(original: Function, *args: Any, **kwargs: Any) -> Any:
    return _train("start", original, args, kwargs, lambda result: getattr(result, "arrays", None))


def _fit(original: Function, *args: Any, **kwargs: Any) -> Any:
    return _train("fit", original, args, kwargs, lambda _: getattr(args[0].parameters, "tensors", None))


def _train(loop: str, original: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any], final: Function) -> Any:
    outermost = not any(_loops.values())
    if outermost:
        safely(lambda: state.referee().end())
    _loops[loop] += 1
    try:
        result = original(*args, **kwargs)
    finally:
        _loops[loop] -= 1
    if outermost:
        safely(lambda: state.referee().finish(empty=(model := final(result)) is not None and len(model) == 0))
    return result


def _configure(stage: str, original: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if getattr(_local, "configuring", False):
        return original(*args, **kwargs)
    safely(_open, stage, original, args, kwargs)
    _local.configuring = True
    try:
        return original(*args, **kwargs)
    finally:
        _local.configuring = False


def _open(stage: str, original: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    from firstfault.adapters.flower import records

    _, number, model = _arguments(original, args, kwargs)
    if stage == "train":
        state.referee().open_training(number, records.of_model(model))
    else:
        state.referee().register.open(number, "evaluate")


def _configure_train(original: Function, *args: Any, **kwargs: Any) -> Any:
    return _configure("train", original, args, kwargs)


def _configure_evaluate(original: Function, *args: Any, **kwargs: Any) -> Any:
    return _configure("evaluate", original, args, kwargs)


def _aggregate_evaluate(original: Function, *args: Any, **kwargs: Any) -> Any:
    safely(_close_evaluation)
    return original(*args, **kwargs)


def _close_evaluation() -> None:
    referee = state.referee()
    if (round := referee.register.round) is not None and round.stage == "evaluate":
        referee.register.close()
        referee.call_roll(round)


def _aggregate(original: Function, *args: Any, **kwargs: Any) -> Any:
    from firstfault.adapters.flower.aggregating import Aggregation

    outer: Aggregation | None = getattr(_local, "aggregation", None)
    try:
        bound = inspect.signature(original).bind(*args, **kwargs)
        strategy, number, replies = list(bound.arguments.values())[:3]
    except (TypeError, ValueError):
        return original(*args, **kwargs)
    if iter(replies) is replies:
        replies = list(replies)
    aggregation = outer or safely(Aggregation, strategy, original, number, replies)
    if aggregation is not None and outer is None:
        replies = aggregation.replies
    bound.arguments[list(bound.arguments)[2]] = replies
    if aggregation is None:
        return original(*bound.args, **bound.kwargs)
    safely(aggregation.enter, strategy, original, replies)
    _local.aggregation = aggregation
    try:
        result = original(*bound.args, **bound.kwargs)
    except Exception as error:
        if outer is None:
            safely(aggregation.failed, error)
        raise
    finally:
        _local.aggregation = outer
    safely(aggregation.leave if outer else aggregation.conclude, result)
    return result


_HOOKS = {
    "start": _start,
    "configure_train": _configure_train,
    "configure_fit": _configure_train,
    "configure_evaluate": _configure_evaluate,
    "aggregate_train": _aggregate,
    "aggregate_fit": _aggregate,
    "aggregate_evaluate": _aggregate_evaluate,
}
