"""Hooks a ClientApp's handling of each message. Nothing is added to its reply."""

from __future__ import annotations

from typing import Any

from firstfault._base import notes
from firstfault._integrations.flower import compat, errors, integration
from firstfault._integrations.flower.hooks import intercept_app
from firstfault._runtime import process
from firstfault._runtime.patch import Function
from firstfault._runtime.session import CaughtError, Stop


def install() -> None:
    """Hook every ClientApp."""
    intercept_app("ClientApp", compat.CLIENT_APP, _handle)


def _handle(original: Function, app: Any, message: Any, context: Any) -> Any:
    session = integration.session
    assert session is not None
    if session.stopped:
        raise errors.ClientStopped(errors.CLOSED)
    before = notes.current
    log = integration.check(_begin, message, context)
    try:
        reply = original(app, message, context)
        if log:
            integration.check(log.returned, reply)
        return reply
    except Stop:
        if log:
            integration.check(log.ended)
    except Exception as error:
        with session.catching(caught := CaughtError(is_training=bool(log and log.is_training))):
            process.examine(error)
        if log:
            integration.check(log.raised, error, caught.finding)
        raise
    finally:
        notes.note(round=before.get("round"), client=before.get("client"))
    raise errors.ClientStopped(f"{errors.STOPPED}{session.last_code}")


def _begin(message: Any, context: Any) -> Any:
    from firstfault._integrations.flower.checks.client import MessageLog

    node = str(context.node_id)
    client = context.node_config.get("partition-id", node) if compat.is_simulation_worker() else node
    return MessageLog(message, node, str(client))
