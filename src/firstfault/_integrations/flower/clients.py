"""A ClientApp's handling of one message. Nothing is added to its reply."""

from __future__ import annotations

import sys
from typing import Any

from firstfault._base import notes
from firstfault._integrations.flower import errors, state
from firstfault._integrations.flower.state import Function, safely
from firstfault._runtime import process
from firstfault._runtime.session import Stop


def install() -> None:
    state.replace_call("ClientApp", ("flwr.clientapp.client_app", "flwr.client.client_app"), _handle)


def _handle(original: Function, app: Any, message: Any, context: Any) -> Any:
    session = state.session
    assert session is not None
    if session.stopped:
        raise errors.ClientStopped(errors.CLOSED)
    before = notes.current
    visit = safely(_begin, message, context)
    try:
        reply = original(app, message, context)
        if visit:
            safely(visit.returned, reply)
        return reply
    except Stop:
        if visit:
            safely(visit.ended)
    except Exception as error:
        process.examine(error)
        if visit:
            safely(visit.raised, error)
        raise
    finally:
        notes.note(round=before.get("round"), client=before.get("client"))
    raise errors.ClientStopped(f"{errors.STOPPED}{session.last_code}")


def _begin(message: Any, context: Any) -> Any:
    from firstfault._integrations.flower.visits import Visit

    simulated = "flwr.simulation.ray_transport.ray_actor" in sys.modules and "ray" in sys.modules
    node = str(context.node_id)
    return Visit(message, node, str(context.node_config.get("partition-id", node)) if simulated else node)
