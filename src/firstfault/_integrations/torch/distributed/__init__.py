"""Watches torch.distributed. Nothing else in this package is loaded until the program has a process group."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING

import torch

from firstfault._integrations.torch.hooks.wrapping import around, replace
from firstfault._integrations.torch.wrappers import is_flat
from firstfault._runtime.guard import guard

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.diagnoser import Diagnoser
    from firstfault._integrations.torch.tapes import TapeManager

_LAUNCHERS = ("torch.distributed.elastic", "torch.multiprocessing")


def install(tapes: TapeManager) -> None:
    """Patch the function that sets and clears the default process group."""
    if torch.distributed.is_available():
        changing = around(tapes.guard, functools.partial(_before_change, tapes), lambda _: join(tapes))
        replace(torch.distributed.distributed_c10d, "_update_default_pg", changing)


def join(tapes: TapeManager) -> None:
    """Join the other ranks, if the program has a process group."""
    if tapes.context.enabled and torch.distributed.is_available() and torch.distributed.is_initialized():
        with guard("the other ranks"):
            from firstfault._integrations.torch.distributed.peers import Peers

            tapes.diagnoser.peers = Peers.of_world(tapes.diagnoser)


def met(diagnoser: Diagnoser, parameters: list[torch.Tensor]) -> None:
    """Note an optimizer's parameters. FSDP1's are diagnosed as shards, even if there is only one rank."""
    if any(map(is_flat, parameters)) and torch.distributed.is_initialized():
        from firstfault._integrations.torch.distributed.peers import Peers

        if diagnoser.peers is None and torch.distributed.get_world_size() == 1:
            diagnoser.peers = Peers(diagnoser, 0, 1)
        if diagnoser.peers is not None:
            diagnoser.peers.follow_flat(parameters)


def leave_if_stranded(tapes: TapeManager, error: BaseException) -> None:
    """Note at once that a collective has failed. The others' fail with it, and the first to end has all killed."""
    if tapes.diagnoser.peers is not None:
        from firstfault._integrations.torch.distributed import exits

        if exits.how_it_ends(error) == "stranded":
            leave(tapes, error)


def examine(tapes: TapeManager, error: BaseException) -> None:
    """Note how a rank has ended, in the rank itself or in the process that started the ranks."""
    if tapes.diagnoser.peers is not None:
        leave(tapes, error)
    elif type(error).__module__.startswith(_LAUNCHERS):
        from firstfault._integrations.torch.distributed import exits

        exits.examine_launcher(tapes.diagnoser.session, error)


def leave(tapes: TapeManager, error: BaseException | None = None) -> None:
    """Note that this rank leaves its process group. It may still raise an exception afterwards."""
    if (peers := tapes.diagnoser.peers) is not None:
        from firstfault._integrations.torch.distributed import exits

        exits.leave(tapes.diagnoser, peers, error)


def _before_change(tapes: TapeManager, group: object) -> None:
    if group is None and tapes.context.enabled:
        leave(tapes, sys.exc_info()[1])
