"""Keeps the tape and its checks out of the capture of a CUDA graph, and checks the weights after its replays."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from firstfault._integrations.torch.hooks.wrapping import replace
from firstfault._native import outermost_tape
from firstfault._runtime.patch import Function

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.checker import ThreadChecker
    from firstfault._integrations.torch.tapes import TapeManager

_UNSEEN = "the operations of the steps that a CUDA graph replays (their weights are checked)"
# The optimizers whose steps each graph holds.
_optimizers: weakref.WeakKeyDictionary[object, list[weakref.ref[Optimizer]]] = weakref.WeakKeyDictionary()


def install(tapes: TapeManager) -> None:
    """Patch the class through which `torch.cuda.graph`, `make_graphed_callables` and the compiler all capture."""
    replace(torch.cuda.CUDAGraph, "capture_begin", functools.partial(_beginning, tapes))
    replace(torch.cuda.CUDAGraph, "capture_end", functools.partial(_ending, tapes))
    # Newer versions call only this part of `capture_end` after an error.
    replace(torch.cuda.CUDAGraph, "capture_end_pre", functools.partial(_ending, tapes), optional=True)
    replace(torch.cuda.CUDAGraph, "replay", _replaying)


def _beginning(tapes: TapeManager, begin: Function) -> Function:
    def wrapper(self: object, *args: Any, **kwargs: Any) -> Any:
        if (tape := outermost_tape()) is not None:
            with tape.paused:
                tape.hooks.guarded(_let_go, tape.hooks)
        result = begin(self, *args, **kwargs)
        if (tape := tapes.own_tape) is not None and tape.hooks.captured is None:
            tape.hooks.captured = _optimizers[self] = []
            tape.pause()
        return result

    return wrapper


def _let_go(checker: ThreadChecker) -> None:
    """Make the deferred checks, and empty the tape.

    A loss on it keeps its parameters' autograd nodes alive, and they would bring their own stream into the capture.
    """
    checker.diagnoser.flush()
    checker.leave_device()
    checker.tape.clear()


def _ending(tapes: TapeManager, end: Function) -> Function:
    def wrapper(self: object, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(self, *args, **kwargs)
        finally:
            if (tape := tapes.own_tape) is not None and tape.hooks.captured is not None:
                tape.hooks.captured = None
                tape.resume()

    return wrapper


def _replaying(replay: Function) -> Function:
    def wrapper(self: object, *args: Any, **kwargs: Any) -> Any:
        result = replay(self, *args, **kwargs)
        if (stepped := _optimizers.get(self)) and (tape := outermost_tape()) is not None:
            with tape.paused:
                tape.hooks.guarded(_count_steps, tape.hooks, stepped)
        return result

    return wrapper


def _count_steps(checker: ThreadChecker, stepped: list[weakref.ref[Optimizer]]) -> None:
    checker.steps.stop_again()
    checker.session.unwatched(_UNSEEN)
    checker.context.optimizer_stepped = True
    for optimizer in filter(None, (reference() for reference in stepped)):
        checker.steps.close(counts=True)
        checker.device.replayed(optimizer)
