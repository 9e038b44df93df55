"""Every strategy of both of Flower's APIs, the user's own too: where a round begins, and where it is aggregated."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from firstfault._integrations.flower import state
from firstfault._integrations.flower.state import Function, safely

if TYPE_CHECKING:
    from firstfault._store.rounds import Stage

_local = threading.local()  # one strategy may call another, and only the outermost call of each method counts
_SUBJECTS = ("arrays", "parameters", "replies", "results")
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
    state.for_each_subclass(module.Strategy, lambda cls: state.replace_methods(cls, _HOOKS))


def _subject(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[int, Any, str | None] | None:
    """The round, and the model or the replies, with their keyword if they came by one."""
    number = args[1] if len(args) > 1 else kwargs.get("server_round")
    keyword = None if len(args) > 2 else next((name for name in _SUBJECTS if name in kwargs), None)
    if not isinstance(number, int) or (keyword is None and len(args) <= 2):
        return None
    return number, kwargs[keyword] if keyword else args[2], keyword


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


def _configure(stage: Stage, original: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if getattr(_local, "configuring", False) or (subject := safely(_subject, args, kwargs)) is None:
        return original(*args, **kwargs)
    safely(_open, stage, *subject[:2])
    _local.configuring = True
    try:
        return original(*args, **kwargs)
    finally:
        _local.configuring = False


def _open(stage: Stage, number: int, model: Any) -> None:
    from firstfault._integrations.flower import records

    state.referee().open(number, stage, records.of_model(model))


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
        referee.close()


def _aggregate(original: Function, *args: Any, **kwargs: Any) -> Any:
    from firstfault._integrations.flower.aggregating import Aggregation

    outer: Aggregation | None = getattr(_local, "aggregation", None)
    if (subject := safely(_subject, args, kwargs)) is None or not isinstance(subject[1], Iterable):
        return original(*args, **kwargs)
    number, replies, keyword = subject
    replies = list(replies) if isinstance(replies, Iterator) else replies
    aggregation = outer or safely(Aggregation, args[0], original, number, replies)
    if aggregation is not None and outer is None:
        replies = aggregation.replies
    if keyword:
        kwargs[keyword] = replies
    else:
        args = (*args[:2], replies, *args[3:])
    if aggregation is None:
        return original(*args, **kwargs)
    safely(aggregation.enter, args[0], original, replies)
    _local.aggregation = aggregation
    try:
        result = original(*args, **kwargs)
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
