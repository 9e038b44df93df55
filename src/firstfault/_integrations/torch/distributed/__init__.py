"""torch.distributed. Nothing else in this package is loaded until the program has a process group."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import torch

from firstfault._integrations.torch.hooks.wrapping import Function, replace

if TYPE_CHECKING:
    from firstfault._integrations.torch.adapter import Adapter

_LAUNCHERS = ("torch.distributed.elastic", "torch.multiprocessing")


def install(adapter: Adapter) -> None:
    if torch.distributed.is_available():
        replace(torch.distributed.distributed_c10d, "_update_default_pg", functools.partial(_changing, adapter))


def start(adapter: Adapter) -> None:
    """For a `watch` block in a program that has its process group already."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        _join(adapter)


def examine(adapter: Adapter, error: BaseException) -> None:
    """In a rank, and in the process that started the ranks."""
    if adapter.judge.peers is not None or type(error).__module__.startswith(_LAUNCHERS):
        from firstfault._integrations.torch.distributed import exits

        exits.examine(adapter.judge, error)


def leave(adapter: Adapter, error: BaseException | None = None) -> None:
    """A rank that has left in good order may still raise an exception afterwards."""
    if (peers := adapter.judge.peers) is not None:
        from firstfault._integrations.torch.distributed import exits

        exits.leave(adapter.judge, peers, error)


def _changing(adapter: Adapter, update: Function) -> Function:
    def wrapper(group: Any) -> None:
        try:
            if group is None and adapter.context.enabled:
                leave(adapter, sys.exc_info()[1])
        except Exception as error:
            adapter.broke(error)
        update(group)
        if group is not None and adapter.context.enabled:
            _join(adapter)

    return wrapper


def _join(adapter: Adapter) -> None:
    try:
        from firstfault._integrations.torch.distributed.peers import Peers

        adapter.judge.peers = Peers.of_world(adapter.judge)
    except Exception as error:
        adapter.judge.session.failed("the other ranks", error)
