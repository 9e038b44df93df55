"""Names the private parts of Flower and Ray that the hooks rely on. Importing this loads neither."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Any

from firstfault._runtime.patch import patch

# The modules that have defined each class, newest first.
CLIENT_APP = ("flwr.clientapp.client_app", "flwr.client.client_app")
SERVER_APP = ("flwr.serverapp.server_app", "flwr.server.server_app")
OLDER_SERVER = "flwr.server.server"
SIMULATION = "flwr.server.superlink.fleet.vce.vce_api"
RAY_BACKEND = "flwr.server.superlink.fleet.vce.backend.raybackend"
RUN_COMMAND = "flwr.cli.run.run"
LOCAL_SUPERLINK = "flwr.cli.local_superlink"  # before Flower had it, a run was a child of the command
CLOSED_CONNECTIONS = ("GrpcBridgeClosed", "ActorDiedError", "RayActorError")
PORT_VARIABLES = ("FLWR_LOCAL_SUPERLINK_HTTP_API_PORT", "FLWR_LOCAL_CONTROL_API_PORT")
# Values of ErrorCode.
EXPIRED, NODE_GONE, PRECONDITION_FAILED = (3, 4), (5, 8), 6


def is_simulation_worker() -> bool:
    """Return whether this process runs the clients of a simulation."""
    return "flwr.simulation.ray_transport.ray_actor" in sys.modules and "ray" in sys.modules


def redirect_local_superlink(ports: list[str], folder: Path, starting_seconds: float) -> None:
    """Have `flwr run` start a SuperLink with these values of `PORT_VARIABLES`, and keep its files in this folder."""
    local = sys.modules[LOCAL_SUPERLINK]
    patch(local, "LOCAL_SUPERLINK_HTTP_API_PORT", lambda _: ports[0], optional=True)
    patch(local, "LOCAL_CONTROL_API_ADDRESS", lambda _: f"127.0.0.1:{ports[1]}", optional=True)
    patch(local, "_get_local_superlink_paths", lambda _: lambda: (folder / "state.db", folder / "superlink.log"))
    patch(local, "LOCAL_SUPERLINK_STARTUP_TIMEOUT", lambda _: starting_seconds, optional=True)


def keep_simulation_settings(connection: Any) -> None:
    """Give the run what `flwr federation simulation-config` has set in the user's own SuperLink, if that is running."""
    command, name = sys.modules[RUN_COMMAND], "_parse_federation_config_overrides"
    if not sys.modules[LOCAL_SUPERLINK]._is_local_superlink_started() or not hasattr(command, name):
        return
    from flwr.proto.control_pb2 import ShowFederationRequest
    from flwr.supercore.constant import NOOP_FEDERATION_ID

    request = ShowFederationRequest(federation_name=connection.federation or NOOP_FEDERATION_ID)
    with contextlib.redirect_stdout(sys.stderr):
        client = command.init_http_client_from_connection(connection)
    with contextlib.closing(client):
        settings = client.ShowFederation(request).federation.config

    def merged(overrides: Any) -> Any:
        if overrides is not None:
            settings.MergeFrom(overrides)
        return settings

    patch(command, name, lambda parse: lambda *args: merged(parse(*args)))
