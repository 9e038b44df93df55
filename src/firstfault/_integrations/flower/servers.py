"""A ServerApp, and the two ways in which a server reaches its clients: a Grid, or the older proxies."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from firstfault._integrations.flower import errors, state
from firstfault._integrations.flower.state import Function, safely
from firstfault._runtime import process
from firstfault._runtime.session import Stop

_local = threading.local()
ROUND_TIMEOUT = "round_timeout in ServerConfig"


def install() -> None:
    state.replace_call("ServerApp", ("flwr.serverapp.server_app", "flwr.server.server_app"), _serve)
    state.when_imported("flwr.serverapp", lambda module: state.for_each_subclass(module.Grid, _hook_grid))
    state.when_imported("flwr.server.server", _hook_older_server)


def _hook_older_server(module: ModuleType) -> None:
    state.replace(module, "fit_client", _call_proxy)
    state.replace(module, "evaluate_client", _call_proxy)


def _serve(original: Function, app: Any, grid: Any, context: Any) -> Any:
    safely(_mark, "running")
    try:
        result = original(app, grid, context)
        safely(lambda: state.referee().finish(empty=False))
    except Stop:
        raise state.Halt from None
    except SystemExit as leaving:
        safely(_mark, "failed" if leaving.code else "finished")
        raise
    except Exception as error:
        process.examine(error)
        safely(_mark, "failed")
        raise
    finally:
        safely(lambda: state.referee().end())
    safely(_mark, "finished")
    return result


def _mark(now: str) -> None:
    state.referee().register.note({"type": "server", "state": now})


def _hook_grid(cls: type[Any]) -> None:
    if cls.__module__.startswith("flwr."):  # a Grid of the user's passes its messages on to one of these
        state.replace_methods(
            cls, {"push_messages": _push, "pull_messages": _pull, "send_and_receive": _send_and_receive}
        )


def _push(original: Function, grid: Any, messages: Iterable[Any]) -> Any:
    from firstfault._integrations.flower import exchanges

    messages = list(messages)
    asked = safely(exchanges.sending, messages)
    identifiers = original(grid, messages)
    if asked:
        short = isinstance(identifiers, list) and sum(map(bool, identifiers)) < len(messages)
        safely(exchanges.sent, asked, identifiers if short else None)
        getattr(_local, "awaited", []).extend(asked)
    return identifiers


def _pull(original: Function, grid: Any, message_ids: Iterable[str]) -> Any:
    from firstfault._integrations.flower import exchanges

    replies = original(grid, message_ids)
    if replies and isinstance(replies, list):
        rounds = safely(exchanges.arrived, replies)
        if rounds and not hasattr(_local, "awaited"):
            kept = safely(exchanges.review, rounds, replies, mark=True)
            return replies if kept is None else kept
    return replies


def _send_and_receive(original: Function, grid: Any, messages: Iterable[Any], *, timeout: float | None = None) -> Any:
    from firstfault._integrations.flower import exchanges

    awaited: list[exchanges.Asked] = []
    _local.awaited = awaited
    try:
        replies = original(grid, messages, timeout=timeout)
    finally:
        del _local.awaited
    rounds = safely(exchanges.gave_up, awaited, timeout)
    kept = safely(exchanges.review, rounds, replies, mark=False) if rounds and isinstance(replies, list) else None
    return replies if kept is None else kept


def _call_proxy(original: Function, client: Any, ins: Any, timeout: float | None, *rest: Any, **options: Any) -> Any:
    """For `start_server` and `start_simulation`, which have no Grid."""
    asked = None if hasattr(client, "grid") else safely(_ask_proxy, client, timeout)
    try:
        answer = original(client, ins, timeout, *rest, **options)
    except Exception as error:
        if asked:
            safely(_proxy_failed, *asked, error)
        raise
    if asked:
        safely(_proxy_answered, *asked, answer)
    return answer


def _ask_proxy(client: Any, timeout: float | None) -> tuple[Any, Any] | None:
    register = state.referee().register
    with register.lock:
        if (round := register.round) is None:
            return None
        turn = register.ask(round, str(client.cid))
        turn.client = str(getattr(client, "partition_id", turn.client))
        round.limit, round.setting = timeout, ROUND_TIMEOUT
        register.write(round, [turn])
        return round, turn


def _proxy_answered(round: Any, turn: Any, answer: Any) -> None:
    register = state.referee().register
    with register.lock:
        status = answer[1].status
        if round.stage == "train" and status.code.value:
            turn.end("raised", errors.shortened(f"it gave the status {status.code.value}, {status.message}"))
        turn.end("answered")
        register.write(round, [turn])


def _proxy_failed(round: Any, turn: Any, error: Exception) -> None:
    register = state.referee().register
    with register.lock:
        if round.limit is not None and time.monotonic() - turn.asked >= round.limit:
            turn.end("late")
        elif type(error).__name__ in ("GrpcBridgeClosed", "ActorDiedError", "RayActorError"):
            turn.end("died", "the connection to it closed.")
        else:
            turn.end(*errors.meaning_of_text(str(error)))
        register.write(round, [turn])
