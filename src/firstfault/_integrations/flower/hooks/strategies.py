"""Hooks every strategy of both of Flower's APIs, the user's own too, as a round begins and as it is aggregated."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from firstfault._integrations.flower import compat, integration
from firstfault._integrations.flower.hooks import intercept_in, intercept_subclasses
from firstfault._runtime.patch import Function, when_imported

if TYPE_CHECKING:
    from firstfault._store.rounds import Stage

_SUBJECTS = ("arrays", "parameters", "replies", "results")


def install() -> None:
    """Hook both base classes of strategies, and the older server's loop."""
    hooks: dict[str, Function] = {
        "start": partial(_train, "start"),
        "configure_train": partial(_configure, "train"),
        "configure_fit": partial(_configure, "train"),
        "configure_evaluate": partial(_configure, "evaluate"),
        "aggregate_train": _aggregate,
        "aggregate_fit": _aggregate,
        "aggregate_evaluate": _aggregate_evaluate,
    }
    for package in ("flwr.serverapp.strategy", "flwr.server.strategy"):
        when_imported(package, lambda module: intercept_subclasses(module.Strategy, hooks))
    intercept_in(compat.OLDER_SERVER, "Server.fit", partial(_train, "fit"))


def _subject(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[int, Any, str | None] | None:
    """Return a call's round, its model or replies, and their keyword if they came by one."""
    number = args[1] if len(args) > 1 else kwargs.get("server_round")
    keyword = None if len(args) > 2 else next((name for name in _SUBJECTS if name in kwargs), None)
    if not isinstance(number, int) or (keyword is None and len(args) <= 2):
        return None
    return number, kwargs[keyword] if keyword else args[2], keyword


def _train(loop: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    outermost = not any(integration.loops.values())
    if outermost:
        integration.check(lambda: integration.validator.reset())
    integration.loops[loop] += 1
    try:
        result = original(*args, **kwargs)
    finally:
        integration.loops[loop] -= 1
    if outermost:
        integration.check(_finish, loop, args, result)
    return result


def _finish(loop: str, args: tuple[Any, ...], result: Any) -> None:
    model = getattr(result, "arrays", None) if loop == "start" else getattr(args[0].parameters, "tensors", None)
    integration.validator.finish(empty=model is not None and len(model) == 0)


def _configure(stage: Stage, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Open a round. One strategy may call another, and only the outermost call counts."""
    subject = None if getattr(integration.local, "configuring", False) else integration.check(_subject, args, kwargs)
    if subject is None:
        return original(*args, **kwargs)
    integration.check(_open, stage, *subject[:2])
    integration.local.configuring = True
    try:
        return original(*args, **kwargs)
    finally:
        integration.local.configuring = False


def _open(stage: Stage, number: int, model: Any) -> None:
    from firstfault._integrations.flower import records

    integration.validator.open(number, stage, records.of_model(model))


def _aggregate_evaluate(original: Function, *args: Any, **kwargs: Any) -> Any:
    integration.check(_close_evaluation)
    return original(*args, **kwargs)


def _close_evaluation() -> None:
    validator = integration.validator
    if (round := validator.tracker.round) is not None and round.stage == "evaluate":
        validator.close()


def _aggregate(original: Function, *args: Any, **kwargs: Any) -> Any:
    from firstfault._integrations.flower.checks.aggregation import Aggregation

    outer: Aggregation | None = getattr(integration.local, "aggregation", None)
    if (subject := integration.check(_subject, args, kwargs)) is None or not isinstance(subject[1], Iterable):
        return original(*args, **kwargs)
    number, replies, keyword = subject
    replies = list(replies) if isinstance(replies, Iterator) else replies
    aggregation = outer or integration.check(Aggregation, args[0], original, number, replies)
    if aggregation is not None and outer is None:
        replies = aggregation.replies
    if keyword:
        kwargs[keyword] = replies
    else:
        args = (*args[:2], replies, *args[3:])
    if aggregation is None:
        return original(*args, **kwargs)
    integration.check(aggregation.enter, args[0], original, replies)
    integration.local.aggregation = aggregation
    try:
        result = original(*args, **kwargs)
    except BaseException as error:
        if outer is None and compat.is_error(error):
            integration.check(aggregation.validator.explain_error, aggregation.state, error)
        raise
    finally:
        integration.local.aggregation = outer
    integration.check(aggregation.leave if outer else aggregation.conclude, result)
    return result
