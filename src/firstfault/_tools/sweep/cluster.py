"""Sweeps on Ray, with one actor on each machine, which takes pieces of the dataset until none are left."""

from __future__ import annotations

import dataclasses
import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Generator
from typing import Any

from firstfault._base import debug
from firstfault._base.errors import UsageError
from firstfault._base.terminal import say
from firstfault._diagnosis.quarantine import ranges
from firstfault._diagnosis.quarantine.identity import Identity
from firstfault._diagnosis.quarantine.ranges import Ranges
from firstfault._tools.sweep import node
from firstfault._tools.sweep.local import News
from firstfault._tools.sweep.request import Request

_PIECES_PER_NODE = 2  # of what is left, so pieces shrink and the machines end together
_SMALLEST_PIECE = 16  # for each worker
_PATIENCE_SECONDS = 30.0


class Node:
    """Passes messages to and from the program in node.py, as a Ray actor."""

    def open(self, request: Request, folder: str) -> object:
        """Start the program, and return the identity of the dataset that it builds."""
        folder = folder if os.path.isdir(folder) else os.getcwd()
        command = [sys.executable, "-c", f"import sys; del sys.path[0]; import {node.__name__} as n; n.main()"]
        self._process = subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return self.exchange(request)

    def exchange(self, order: object = None) -> object:
        """Send an order if there is one, and return the program's next message."""
        assert self._process.stdin and self._process.stdout
        if order is not None:
            pickle.dump(order, self._process.stdin)
            self._process.stdin.flush()
        return pickle.load(self._process.stdout)


@dataclasses.dataclass(eq=False)
class _Member:
    """Holds the state of one machine."""

    actor: Any
    host: str
    workers: int
    piece: Ranges = dataclasses.field(default_factory=list)  # what it has still to settle


class Cluster:
    """Shares a sweep among the machines of a Ray cluster."""

    identity: Identity  # that of the first machine to answer

    def __init__(self, request: Request, address: str) -> None:
        self._ray = ray = _connect(address)
        self._asked: dict[Any, _Member] = {}
        self._idle: list[_Member] = []
        self._left: Ranges = []
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        for machine in ray.nodes():
            if machine["Alive"] and (processors := int(machine["Resources"].get("CPU", 0))):
                workers = request.workers or processors
                place = NodeAffinitySchedulingStrategy(machine["NodeID"], soft=False)
                actor = ray.remote(Node).options(num_cpus=min(workers, processors), scheduling_strategy=place).remote()
                opened = actor.open.remote(dataclasses.replace(request, workers=workers), os.getcwd())
                self._asked[opened] = _Member(actor, machine["NodeManagerHostname"], workers)
        if not self._asked:
            raise UsageError("the Ray cluster has no machine with a CPU")
        # The sweep starts with the first machine that is ready. A busy one joins when it can.
        if not ray.wait(list(self._asked), timeout=_PATIENCE_SECONDS)[0]:
            say("waiting for a machine with free CPUs to build the dataset; --workers N asks for fewer")
        while not self._idle:
            self._listen()

    def sweep(self, samples: Ranges) -> Generator[News]:
        """Yield results as the machines give them."""
        self._left = samples
        while self._left or any(member.piece for member in self._asked.values()):
            while self._left and self._idle:
                share = ranges.size(self._left) // ((len(self._asked) + len(self._idle)) * _PIECES_PER_NODE)
                member = self._idle.pop()
                member.piece = ranges.first(self._left, max(share, _SMALLEST_PIECE * member.workers))
                self._left = ranges.without(self._left, member.piece)
                self._asked[member.actor.exchange.remote(member.piece)] = member
            yield self._listen() or ([], {})

    def close(self) -> None:
        """Disconnect from Ray."""
        self._ray.shutdown()

    def _listen(self) -> News | None:
        if not self._asked:
            raise UsageError("every machine has been lost; run the same command again to go on")
        if not (ready := self._ray.wait(list(self._asked), timeout=1)[0]):
            return None
        member = self._asked.pop(ready[0])
        try:
            message = self._ray.get(ready[0])
        except self._ray.exceptions.RayError as error:
            say(f"lost the sweep on {member.host} ({type(error).__name__}); other machines take its samples")
            self._left = ranges.union(self._left, member.piece)
            self._ray.kill(member.actor)
            return None
        if isinstance(message, UsageError):
            raise UsageError(f"on {member.host}: {message}")
        if isinstance(message, Identity):
            if difference := vars(self).setdefault("identity", message).difference(message):
                raise UsageError(f"{member.host} cannot join the sweep: {difference}")
        elif message is not None:
            member.piece = ranges.without(member.piece, message[0])
            self._asked[member.actor.exchange.remote()] = member
            return message[0], message[1]
        self._idle.append(member)
        return None


def _connect(address: str) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs Ray: pip install 'firstfault[ray]'") from None
    options: dict[str, Any] = {"include_dashboard": False} if address == "local" else {}
    try:
        ray.init(address=address, logging_level=logging.ERROR, **options)
    except Exception as error:
        with debug.tolerate():
            ray.shutdown()
        raise UsageError(f"cannot reach Ray at {address}: {error}") from None
    return ray
