"""Hooks `flwr run`, which hands the run to a detached SuperLink that keeps the environment of its first start.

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
from types import ModuleType
from typing import Any

from firstfault import _native
from firstfault._base import crash_log, linux, namespaces
from firstfault._integrations.flower import compat, integration
from firstfault._integrations.flower.hooks import intercept
from firstfault._runtime.patch import Function, when_imported

_OWNED = "FIRSTFAULT_OWNS_SUPERLINK"
_DAEMONS = ("flower-superlink", "flower-supernode", "flower-superexec")
_STARTING_SECONDS = 120.0  # it has a database to create
_ENDING_SECONDS = 8.0


def install() -> None:
    """Prepare this process, if it is one of Flower's commands."""
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    if program in _DAEMONS:
        if crash_log.folder:
            crash_log.introduce(idles=True)
        if os.environ.pop(_OWNED, None):
            _native.die_with_parent()
    elif program == "flwr" and sys.argv[1:2] == ["run"]:
        when_imported(compat.RUN_COMMAND, _hook_run)
    elif program == "flwr":
        os.environ["FIRSTFAULT_DISABLE"] = "1"  # it may start a SuperLink that outlives this run


def _hook_run(module: ModuleType) -> None:
    if compat.LOCAL_SUPERLINK in sys.modules:
        intercept(module, "_run_with_control_api", _run)


def _run(original: Function, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    if not integration.check(_prepare, call.arguments):
        return original(*args, **kwargs)
    if not call.arguments["stream"]:
        call.arguments["stream"] = True
        intercept(sys.modules[compat.RUN_COMMAND], "start_stream", _follow)
    try:
        return original(*call.args, **call.kwargs)
    finally:
        _end_descendants()


def _prepare(arguments: dict[str, Any]) -> bool:
    """Give a local run a SuperLink of its own. Return False for a run that goes elsewhere."""
    session, connection = integration.session, arguments["superlink_connection"]
    assert session is not None
    if not (connection.address or ":local").startswith(":local"):
        what = "a run on another SuperLink (start that, and each SuperNode, under firstfault run)"
        session.unwatched(what, "other-superlink", framework="flwr")
        return False
    compat.keep_simulation_settings(connection)
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [str(probe.getsockname()[1]) for probe in (first, second)]
    folder = session.folder / f"superlink-{namespaces.own_tag()}"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    compat.redirect_local_superlink(ports, folder, _STARTING_SECONDS)
    os.environ[_OWNED] = "1"
    linux.adopt_orphans()  # Ray's workers outlive their parents
    if crash_log.folder:
        crash_log.introduce(idles=True)
    return True


def _follow(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Show the run's log, which would end with its SuperLink, but not on the program's stdout."""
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
        while any(linux.is_alive(*process) for process in started.items()) and time.monotonic() < give_up:
            time.sleep(0.05)
