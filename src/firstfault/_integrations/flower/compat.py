"""Names the private parts of Flower and Ray that the hooks rely on. Importing this loads neither."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from firstfault._runtime.patch import Function, patch

# The modules that have defined each class, newest first.
CLIENT_APP = ("flwr.clientapp.client_app", "flwr.client.client_app")
SERVER_APP = ("flwr.serverapp.server_app", "flwr.server.server_app")
OLDER_SERVER = "flwr.server.server"
SIMULATION = "flwr.server.superlink.fleet.vce.vce_api"
RAY_BACKEND = "flwr.server.superlink.fleet.vce.backend.raybackend"
RUN_COMMAND = "flwr.cli.run.run"
LOCAL_SUPERLINK = "flwr.cli.local_superlink"  # before 1.27, a run was a child of the command
CLOSED_CONNECTIONS = ("GrpcBridgeClosed", "ActorDiedError", "RayActorError")
# The local SuperLink has two ports. For each name that they have had: its constant, which port, and its variable.
_PORTS = (
    ("LOCAL_CONTROL_API_ADDRESS", 0, "FLWR_LOCAL_CONTROL_API_PORT"),
    ("LOCAL_SUPERLINK_HTTP_API_PORT", 1, "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT"),
    ("LOCAL_RUNTIME_API_PORT", 1, "FLWR_LOCAL_RUNTIME_API_PORT"),  # 1.35
    ("LOCAL_SIMULATIONIO_API_ADDRESS", 1, "FLWR_LOCAL_SIMULATIONIO_API_PORT"),  # 1.27
)
# Values of ErrorCode.
EXPIRED, NODE_GONE, PRECONDITION_FAILED = (3, 4), (5, 8), 6


def is_simulation_worker() -> bool:
    """Return whether this process runs the clients of a simulation."""
    return "flwr.simulation.ray_transport.ray_actor" in sys.modules and "ray" in sys.modules


def is_error(error: BaseException) -> bool:
    """Return whether the program has failed, and is not just exiting. Older strategies raise no `Exception`."""
    return isinstance(error, Exception) or any(cls.__name__ == "AppExitException" for cls in type(error).__mro__)


@contextlib.contextmanager
def accepting_scalars() -> Iterator[None]:
    """Let an `Array` be made from a NumPy scalar, for the length of a block.

    Arithmetic on a 0-d array, such as BatchNorm's `num_batches_tracked`, gives a scalar, which `Array` refuses. Before
    1.28 that makes most of Flower's strategies raise, and later ones convert it themselves.
    """
    import numpy as np
    from flwr.app import Array

    def accepting(initialize: Function) -> Function:
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
            is_scalar = len(args) == 1 and isinstance(args[0], np.generic)
            initialize(self, *([np.asarray(args[0])] if is_scalar else args), **kwargs)

        return wrapper

    undo = patch(Array, "__init__", accepting)
    try:
        yield
    finally:
        undo()


def redirect_local_superlink(ports: list[str], folder: Path, starting_seconds: float) -> None:
    """Have `flwr run` start a SuperLink on these two ports, and keep its files in this folder."""
    local = sys.modules[LOCAL_SUPERLINK]
    # The database and the log, and before 1.29 a folder of apps between them.
    paths = tuple(folder / path.name for path in local._get_local_superlink_paths())
    for path in paths[1:-1]:
        path.mkdir(exist_ok=True)
    for constant, which, variable in _PORTS:
        os.environ[variable] = ports[which]
        if hasattr(local, constant):
            setattr(local, constant, f"127.0.0.1:{ports[which]}" if constant.endswith("ADDRESS") else ports[which])
    patch(local, "_get_local_superlink_paths", lambda _: lambda: paths)
    patch(local, "LOCAL_SUPERLINK_STARTUP_TIMEOUT", lambda _: starting_seconds, optional=True)


def keep_simulation_settings(connection: Any) -> None:
    """Give the run what `flwr federation simulation-config` has set in the user's own SuperLink, if that is running."""
    command, name = sys.modules[RUN_COMMAND], "_parse_federation_config_overrides"  # from 1.28
    if not hasattr(command, name) or not sys.modules[LOCAL_SUPERLINK]._is_local_superlink_started():
        return
    from flwr.proto.control_pb2 import ShowFederationRequest
    from flwr.supercore import constant

    default = getattr(constant, "NOOP_FEDERATION_ID", None) or vars(constant)["NOOP_FEDERATION"]  # before 1.33
    is_http = hasattr(command, "init_http_client_from_connection")  # and before that, gRPC
    with contextlib.redirect_stdout(sys.stderr):
        opened = (command.init_http_client_from_connection if is_http else command.init_channel_from_connection)(
            connection
        )
    with contextlib.closing(opened):
        client = opened if is_http else command.ControlStub(opened)
        request = ShowFederationRequest(federation_name=connection.federation or default)
        settings = client.ShowFederation(request).federation.config

    def merged(overrides: Any) -> Any:
        if overrides is not None:
            settings.MergeFrom(overrides)
        return settings

    patch(command, name, lambda parse: lambda *args: merged(parse(*args)))
