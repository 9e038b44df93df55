"""A simulation on Ray: what the user calls each node, when it had a worker, and whose message ended that worker."""

from __future__ import annotations

import os
import re
import sys
import time
from types import ModuleType
from typing import TYPE_CHECKING, Any

import firstfault
from firstfault._integrations.flower import state
from firstfault._integrations.flower.state import Function, safely

if TYPE_CHECKING:
    from firstfault._store.rounds import Round, Turn

_ENGINE = "flwr.server.superlink.fleet.vce"
_dead_actors: dict[str, Any] = {}  # each with the round and the turn that it died in


def install() -> None:
    state.when_imported(f"{_ENGINE}.vce_api", _hook_engine)
    state.when_imported(f"{_ENGINE}.backend.raybackend", _hook_backend)


def _hook_engine(module: ModuleType) -> None:
    state.replace(module, "_register_nodes", _register_nodes)


def _hook_backend(module: ModuleType) -> None:
    state.replace(module.RayBackend, "process_message", _process)
    state.replace(module.ray, "init", _start_ray)


def _register_nodes(original: Function, *args: Any, **kwargs: Any) -> Any:
    """The ServerApp is already running on another thread, and is not to ask a node before it has its name."""
    if (register := safely(lambda: state.referee().register)) is None:
        return original(*args, **kwargs)
    with register.lock:
        mapping = original(*args, **kwargs)
        safely(lambda: register.partitions.update({str(node): str(each) for node, each in mapping.items()}))
    return mapping


def _start_ray(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Flower puts sys.path before PYTHONPATH, where the system's own sitecustomize would hide ours from the workers."""
    environment = kwargs.get("runtime_env")
    variables = environment.get("env_vars") if isinstance(environment, dict) else None
    if variables and "PYTHONPATH" in variables and "FIRSTFAULT_RUN" in os.environ:
        ours = {name: value for name, value in os.environ.items() if name.startswith("FIRSTFAULT_")}
        path = os.pathsep.join([os.path.join(firstfault.__path__[0], "_boot"), variables["PYTHONPATH"]])
        kwargs["runtime_env"] = {**(environment or {}), "env_vars": {**ours, **variables, "PYTHONPATH": path}}
    return original(*args, **kwargs)


def _process(original: Function, backend: Any, message: Any, context: Any) -> Any:
    work = safely(_begin, message, context)
    try:
        return original(backend, message, context)
    except Exception as error:
        if isinstance(error, sys.modules["ray"].exceptions.RayActorError):
            safely(_died, work, error)
        raise


def _begin(message: Any, context: Any) -> tuple[Round, Turn] | None:
    register = state.referee().register
    with register.lock:
        node, round = str(message.metadata.dst_node_id), register.round
        work = register.pending(message.metadata.message_id)
        # The message may get here before the Grid has said that it was sent.
        if work is None and round and (early := round.turns.get(node)) and early.message is None:
            work = round, early
        if work is not None:
            work[1].began = time.monotonic()
            work[1].client = register.partitions.setdefault(node, str(context.node_config.get("partition-id", node)))
        return work


def _died(work: tuple[Round, Turn] | None, error: Any) -> None:
    """Flower puts a dead actor back into its pool, where it fails every client that it is given."""
    actor = str(getattr(error, "actor_id", ""))
    with state.referee().register.lock:
        if work is not None and actor in _dead_actors:
            work[1].end("lost", "it was given to a worker that had died.")
            work[1].lost_with = _dead_actors[actor]
        elif work is not None:
            pid = re.search(r"\bpid: (\d+)", str(error))
            work[1].end("died", f"Ray lost its worker{f', process {pid[1]}' if pid else ''}.")
        # One that the server has given up on has its status already.
        _dead_actors.setdefault(actor, work if work and work[1].status == "died" else None)
