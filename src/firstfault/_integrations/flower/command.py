"""`flwr run`, which hands the run to a detached SuperLink that keeps the environment of its first start.

A watched run gets a SuperLink of its own, and the command waits for the run and then ends that SuperLink.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import signal
import socket
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

from firstfault import _native
from firstfault._base import crash_log, linux
from firstfault._integrations.flower import state
from firstfault._integrations.flower.state import Function, safely

_OWNED = "FIRSTFAULT_OWNS_SUPERLINK"
_DAEMONS = ("flower-superlink", "flower-supernode", "flower-superexec")
_PORTS = {
    "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": "LOCAL_SUPERLINK_HTTP_API_PORT",
    "FLWR_LOCAL_CONTROL_API_PORT": "LOCAL_CONTROL_API_ADDRESS",
}
_STARTING_SECONDS = 120.0  # it has a database to create
_ENDING_SECONDS = 8.0


def install() -> None:
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    if program in _DAEMONS:
        if crash_log.folder:
            crash_log.introduce(idles=True)
        if os.environ.pop(_OWNED, None):
            _native.die_with_parent()
    elif program == "flwr" and sys.argv[1:2] == ["run"]:
        state.when_imported("flwr.cli.run.run", _hook_run)
    elif program == "flwr":
        os.environ["FIRSTFAULT_DISABLE"] = "1"  # it may start a SuperLink that outlives this run


def _hook_run(module: ModuleType) -> None:
    if "flwr.cli.local_superlink" in sys.modules:  # before that, the run was a child of the command
        state.replace(module, "_run_with_control_api", _run)


def _run(original: Function, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    module, local = sys.modules["flwr.cli.run.run"], sys.modules["flwr.cli.local_superlink"]
    if not safely(_prepare, module, local, call.arguments):
        return original(*args, **kwargs)
    if not call.arguments["stream"]:
        call.arguments["stream"] = True
        state.replace(module, "start_stream", _follow)
    try:
        return original(*call.args, **call.kwargs)
    finally:
        _end_descendants()


def _prepare(module: Any, local: Any, arguments: dict[str, Any]) -> bool:
    assert state.session is not None
    connection = arguments["superlink_connection"]
    if not (connection.address or ":local").startswith(":local"):
        state.session.unwatched("a run on another SuperLink (start that, and each SuperNode, under firstfault run)")
        return False
    if local._is_local_superlink_started() and hasattr(module, "_parse_federation_config_overrides"):
        settings = _simulation_settings(module, connection)
        state.replace(module, "_parse_federation_config_overrides", lambda parse, *a: _over(settings, parse(*a)))
    with contextlib.ExitStack() as held:
        for variable, constant in _PORTS.items():
            probe = held.enter_context(socket.socket())
            probe.bind(("127.0.0.1", 0))
            os.environ[variable] = port = str(probe.getsockname()[1])
            setattr(local, constant, f"127.0.0.1:{port}" if constant.endswith("ADDRESS") else port)
    folder = Path(state.session.folder, f"superlink-{os.getpid()}")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    local._get_local_superlink_paths = lambda: (folder / "state.db", folder / "superlink.log")
    local.LOCAL_SUPERLINK_STARTUP_TIMEOUT = _STARTING_SECONDS
    os.environ[_OWNED] = "1"
    linux.adopt_orphans()  # Ray's workers outlive their parents
    if crash_log.folder:
        crash_log.introduce(idles=True)
    return True


def _simulation_settings(module: Any, connection: Any) -> Any:
    """What `flwr federation simulation-config` has set lives only in the memory of the user's own SuperLink."""
    from flwr.proto.control_pb2 import ShowFederationRequest
    from flwr.supercore.constant import NOOP_FEDERATION_ID

    with contextlib.redirect_stdout(sys.stderr):
        client = module.init_http_client_from_connection(connection)
    try:
        request = ShowFederationRequest(federation_name=connection.federation or NOOP_FEDERATION_ID)
        return client.ShowFederation(request).federation.config
    finally:
        client.close()


def _over(settings: Any, overrides: Any) -> Any:
    if overrides is not None:
        settings.MergeFrom(overrides)
    return settings


def _follow(original: Function, *args: Any, **kwargs: Any) -> Any:
    """The log would end with its SuperLink, so it is shown, but not on the program's stdout."""
    with contextlib.redirect_stdout(sys.__stderr__):
        return original(*args, **kwargs)


def _end_descendants() -> None:
    started = {pid: vitals[0] for pid in linux.descendants(os.getpid()) if (vitals := linux.vitals(pid))}
    for number in (signal.SIGTERM, signal.SIGKILL):
        for pid, start in started.items():
            if linux.is_alive(pid, start):
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
        give_up = time.monotonic() + _ENDING_SECONDS
        while any(linux.is_alive(*each) for each in started.items()) and time.monotonic() < give_up:
            time.sleep(0.05)
