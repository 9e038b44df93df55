"""Hooks a ServerApp, and the two ways in which a server reaches its clients: a Grid, or the older proxies."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from firstfault._integrations.flower import compat, integration
from firstfault._integrations.flower.hooks import intercept_app, intercept_in, intercept_subclasses
from firstfault._runtime import process
from firstfault._runtime.patch import Function, when_imported
from firstfault._runtime.session import Stop


class ServerStopped(Stop, Exception):
    """Stops a ServerApp. Flower cleans up after an Exception, and Python ends quietly at a SystemExit."""

    def __str__(self) -> str:
        return "firstfault stopped the run at a fault"


def install() -> None:
    """Hook every ServerApp and Grid, and the older server's calls to its clients."""
    intercept_app("ServerApp", compat.SERVER_APP, _serve)
    # A Grid of the user's passes its messages on to one of Flower's.
    hooks: dict[str, Function] = {"push_messages": _push, "pull_messages": _pull, "send_and_receive": _send_and_receive}
    when_imported("flwr.serverapp", lambda module: intercept_subclasses(module.Grid, hooks, "flwr."))
    intercept_in(compat.OLDER_SERVER, "fit_client", _call_proxy)
    intercept_in(compat.OLDER_SERVER, "evaluate_client", _call_proxy)


def _serve(original: Function, app: Any, grid: Any, context: Any) -> Any:
    integration.check(_mark, "running")
    try:
        result = original(app, grid, context)
        integration.check(lambda: integration.validator.finish(empty=False))
    except Stop:
        raise ServerStopped from None
    except SystemExit as leaving:
        integration.check(_mark, "failed" if leaving.code else "finished")
        raise
    except BaseException as error:
        if compat.is_error(error):
            process.examine(error)
            integration.check(_mark, "failed")
        raise
    finally:
        integration.check(lambda: integration.validator.reset())
    integration.check(_mark, "finished")
    return result


def _mark(now: str) -> None:
    integration.validator.tracker.note("server", state=now)


def _push(original: Function, grid: Any, messages: Iterable[Any]) -> Any:
    from firstfault._integrations.flower.checks import exchanges

    messages = list(messages)
    asked = integration.check(exchanges.sending, messages)
    identifiers = original(grid, messages)
    if asked:
        short = isinstance(identifiers, list) and sum(map(bool, identifiers)) < len(messages)
        requests = integration.check(exchanges.sent, asked, identifiers if short else None)
        getattr(integration.local, "awaited", []).extend(requests or ())
    return identifiers


def _pull(original: Function, grid: Any, message_ids: Iterable[str]) -> Any:
    from firstfault._integrations.flower.checks import exchanges

    replies = original(grid, message_ids)
    if replies and isinstance(replies, list):
        rounds = integration.check(exchanges.arrived, replies)
        if rounds and not hasattr(integration.local, "awaited"):
            kept = integration.check(exchanges.review, rounds, replies, mark=True)
            return replies if kept is None else kept
    return replies


def _send_and_receive(original: Function, grid: Any, messages: Iterable[Any], *, timeout: float | None = None) -> Any:
    from firstfault._integrations.flower.checks import exchanges

    awaited: list[exchanges.Request] = []
    integration.local.awaited = awaited
    try:
        replies = original(grid, messages, timeout=timeout)
    finally:
        del integration.local.awaited
    rounds = integration.check(exchanges.gave_up, awaited, timeout)
    if not rounds or not isinstance(replies, list):
        return replies
    kept = integration.check(exchanges.review, rounds, replies, mark=False)
    return replies if kept is None else kept


def _call_proxy(original: Function, client: Any, ins: Any, timeout: float | None, *rest: Any, **options: Any) -> Any:
    """Watch one call to a client of `start_server` or `start_simulation`, which have no Grid."""
    from firstfault._integrations.flower.checks import exchanges

    asked = None if hasattr(client, "grid") else integration.check(exchanges.ask_proxy, client, timeout)
    try:
        answer = original(client, ins, timeout, *rest, **options)
    except Exception as error:
        if asked:
            integration.check(exchanges.end_proxy_call, *asked, error)
        raise
    if asked:
        integration.check(exchanges.end_proxy_call, *asked, answer)
    return answer
