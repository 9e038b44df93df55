"""Hooks a simulation on Ray: each node's partition, when it had a worker, and whose message ended that worker."""

from __future__ import annotations

import os
import re
import sys
import time
from typing import TYPE_CHECKING, Any

from firstfault._base import PACKAGE_FOLDER
from firstfault._integrations.flower import compat, integration
from firstfault._integrations.flower.hooks import intercept_in
from firstfault._runtime.patch import Function

if TYPE_CHECKING:
    from firstfault._store.rounds import Round, Turn


def install() -> None:
    """Hook the simulation engine and its Ray backend."""
    intercept_in(compat.SIMULATION, "_register_nodes", _register_nodes)
    intercept_in(compat.RAY_BACKEND, "RayBackend.process_message", _process)
    intercept_in(compat.RAY_BACKEND, "ray.init", _start_ray)


def _register_nodes(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Learn the nodes' partitions before the ServerApp, which runs on another thread, can ask any of them."""
    if (tracker := integration.check(lambda: integration.validator.tracker)) is None:
        return original(*args, **kwargs)
    with tracker.lock:
        mapping = original(*args, **kwargs)
        integration.check(lambda: tracker.partitions.update({str(node): str(name) for node, name in mapping.items()}))
    return mapping


def _start_ray(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Put our sitecustomize first on the workers' path, where Flower would put the system's own before it."""
    environment = kwargs.get("runtime_env")
    variables = environment.get("env_vars") if isinstance(environment, dict) else None
    if variables and "PYTHONPATH" in variables and "FIRSTFAULT_RUN" in os.environ:
        ours = {name: value for name, value in os.environ.items() if name.startswith("FIRSTFAULT_")}
        path = os.pathsep.join([PACKAGE_FOLDER + "_boot", variables["PYTHONPATH"]])
        kwargs["runtime_env"] = {**(environment or {}), "env_vars": {**ours, **variables, "PYTHONPATH": path}}
    return original(*args, **kwargs)


def _process(original: Function, backend: Any, message: Any, context: Any) -> Any:
    work = integration.check(_begin, message, context)
    try:
        return original(backend, message, context)
    except Exception as error:
        if isinstance(error, sys.modules["ray"].exceptions.RayActorError):
            integration.check(_died, work, error)
        raise


def _begin(message: Any, context: Any) -> tuple[Round, Turn] | None:
    tracker = integration.validator.tracker
    with tracker.lock:
        node, round = str(message.metadata.dst_node_id), tracker.round
        work = tracker.pending.get(message.metadata.message_id)
        # The message may get here before the Grid has said that it was sent.
        if work is None and round and (early := round.turns.get(node)) and early.message is None:
            work = round, early
        if work is not None:
            work[1].began = time.monotonic()
            work[1].client = tracker.partitions.setdefault(node, str(context.node_config.get("partition-id", node)))
        return work


def _died(work: tuple[Round, Turn] | None, error: Any) -> None:
    """End a turn as died, or as lost if its actor was dead already: Flower puts a dead actor back into its pool."""
    actor = str(getattr(error, "actor_id", ""))
    with integration.validator.tracker.lock:
        if work is not None and actor in integration.dead_actors:
            work[1].end("lost", "it was given to a worker that had died.")
            work[1].lost_with = integration.dead_actors[actor]
        elif work is not None:
            pid = re.search(r"\bpid: (\d+)", str(error))
            work[1].end("died", f"Ray lost its worker{f', process {pid[1]}' if pid else ''}.")
        # One that the server has given up on has its status already.
        integration.dead_actors.setdefault(actor, work if work and work[1].status == "died" else None)
