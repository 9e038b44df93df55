"""Watches torch.distributed. Nothing else in this package is loaded until the program has a process group."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import torch

from firstfault._integrations.torch.hooks.wrapping import replace
from firstfault._runtime.guard import guard
from firstfault._runtime.patch import Function

if TYPE_CHECKING:
    from firstfault._integrations.torch.tapes import TapeManager

_LAUNCHERS = ("torch.distributed.elastic", "torch.multiprocessing")


def install(tapes: TapeManager) -> None:
    """Patch the function that sets and clears the default process group."""
    if torch.distributed.is_available():
        replace(torch.distributed.distributed_c10d, "_update_default_pg", functools.partial(_changing, tapes))


def start(tapes: TapeManager) -> None:
    """Join the other ranks, for a `watch` block in a program that has its process group already."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        _join(tapes)


def examine(tapes: TapeManager, error: BaseException) -> None:
    """Note how a rank has ended, in the rank itself or in the process that started the ranks."""
    if tapes.diagnoser.peers is not None or type(error).__module__.startswith(_LAUNCHERS):
        from firstfault._integrations.torch.distributed import exits

        exits.examine(tapes.diagnoser, error)


def leave(tapes: TapeManager, error: BaseException | None = None) -> None:
    """Note that this rank leaves its process group. It may still raise an exception afterwards."""
    if (peers := tapes.diagnoser.peers) is not None:
        from firstfault._integrations.torch.distributed import exits

        exits.leave(tapes.diagnoser, peers, error)


def _changing(tapes: TapeManager, update: Function) -> Function:
    def wrapper(group: Any) -> None:
        if group is None and tapes.context.enabled:
            tapes.guard.call(leave, tapes, sys.exc_info()[1])
        update(group)
        if group is not None and tapes.context.enabled:
            _join(tapes)

    return wrapper


def _join(tapes: TapeManager) -> None:
    with guard("the other ranks"):
        from firstfault._integrations.torch.distributed.peers import Peers

        tapes.diagnoser.peers = Peers.of_world(tapes.diagnoser)
