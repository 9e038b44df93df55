"""Tells how far this rank has come: the batches that it has taken, and the collectives that it has called."""

from __future__ import annotations

import _thread
import ast
import inspect
import itertools
import os
import signal
import sys
import threading
import time
import traceback
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from firstfault import _native
from firstfault._base import crash_log, debug, source
from firstfault._base.source import Place
from firstfault._diagnosis.crashes import ipc
from firstfault._integrations.torch import compat

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.progress import Models

_MOST_LOADERS = 8
_MOST_SUBGROUPS, _MOST_MEMBERS = 8, 64
_FRAMES_IN_A_KEY = 4
_answering: tuple[int, weakref.ref[RankProgress]] | None = None  # the process that has the thread, and its progress


@dataclass
class _Loop:
    """Counts the batches that one place in the program has taken from DataLoaders."""

    stack: _native.Stack
    iterator: Callable[[], Any]
    passes: int = 0
    batches: int = 0
    ran_out: bool = False


class RankProgress:
    """Counts a rank's batches, and describes its progress when a collective fails or hangs."""

    def __init__(self, models: Models) -> None:
        self._models, self._joined = models, time.time()
        self._loops: dict[int, _Loop] = {}  # by a key that is the same on every rank
        self._latest: _Loop | None = None

    def took_batch(self, iterator: Any) -> None:
        """Count the batch that a DataLoader's iterator has just returned."""
        loop = None if iterator._num_yielded == 1 else getattr(iterator, "_firstfault_loop", None)
        self._latest = loop = loop or self._begin_pass(iterator)
        loop.batches += 1

    def ran_out(self, iterator: Any) -> None:
        """Note that an iterator has no more batches."""
        loop = getattr(iterator, "_firstfault_loop", None) if iterator._num_yielded else None
        (loop or self._begin_pass(iterator)).ran_out = True

    def describe(self, place: Place | None) -> dict[str, Any]:
        """Return the fields of a `rank_state` event for a rank that is at this place, or has finished."""
        loops = sorted(self._loops.items(), key=lambda pair: pair[1] is self._latest)
        joins = any(getattr(vars(model).get("_join_config"), "enable", False) for model in self._models.values())
        described: dict[str, Any] = {
            "loaders": [{"key": key, **_describe(loop, place)} for key, loop in loops],
            "joins": joins,
        }
        if place is None:
            return described
        from firstfault._diagnosis.crashes import flight_recorder

        described["subgroups"] = [ranks for ranks in compat.subgroups() if len(ranks) <= _MOST_MEMBERS][
            :_MOST_SUBGROUPS
        ]
        return described | {"collectives": flight_recorder.summarize(compat.flight_recorder_dumps(), self._joined)}

    def answer_launcher(self) -> None:
        """Let the launcher ask for this progress. A thread sleeps until then, as the rank's own may be stuck."""
        global _answering
        is_new, _answering = _answering is None or _answering[0] != os.getpid(), (os.getpid(), weakref.ref(self))
        if is_new and (pipe := ipc.open_wake_up(crash_log.folder, os.getpid())) is not None:
            _thread.start_new_thread(_answer, (pipe, threading.get_ident()))  # `threading` would list it

    def _begin_pass(self, iterator: Any) -> _Loop:
        stack = _native.Stack.capture(source.loop_variables)
        frames = (frame for frame in stack.frames() if not source.is_internal(frame[0].co_filename))
        key = 0
        for code, offset, _ in itertools.islice(frames, _FRAMES_IN_A_KEY):
            key = zlib.crc32(f"{code.co_name} {offset}".encode(errors="replace"), key)
            if source.is_users(code.co_filename):
                break
        loop = self._loops.pop(key, None) or _Loop(stack, weakref.ref(iterator))
        loop.stack, loop.iterator, loop.ran_out = stack, weakref.ref(iterator), False
        loop.passes += 1
        self._loops = dict([*self._loops.items(), (key, loop)][-_MOST_LOADERS:])
        iterator._firstfault_loop = loop
        return loop


def _describe(loop: _Loop, place: Place | None) -> dict[str, Any]:
    ran_out, is_inside = loop.ran_out, False
    if place is not None:
        is_inside = _is_inside(loop, place)
        with debug.tolerate():  # Lightning stops at the loader's length, and never asks for another batch
            ran_out = ran_out or ((iterator := loop.iterator()) is not None and len(iterator) == iterator._num_yielded)
    return {"passes": loop.passes, "batches": loop.batches, "ran_out": ran_out, "is_inside": is_inside}


def _is_inside(loop: _Loop, place: Place) -> bool:
    """Return whether a place is in the user's loop that takes the batches. Under a trainer there is none to leave."""
    from firstfault._diagnosis.policy.program import sites_of

    consumers = (frame for frame in loop.stack.frames() if not frame[0].co_flags & inspect.CO_GENERATOR)
    for site in sites_of(Place.of(consumers).stack):
        for node in [site.statement] if isinstance(site.statement, ast.For) else site.loops:
            lines = range(node.lineno, node.end_lineno + 1)  # type: ignore[attr-defined]
            return any(frame.file == site.frame.file and frame.line in lines for frame in place.stack)
    return True


def _answer(pipe: int, thread: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with debug.tolerate():
        while os.read(pipe, 1):
            frames = traceback.walk_stack(frame) if (frame := sys._current_frames().get(thread)) else ()
            place = Place.of((frame.f_code, frame.f_lasti, {}) for frame, _ in frames)
            progress = _answering and _answering[1]()
            del frame, frames
            ipc.post(crash_log.folder, "progress", os.getpid(), progress.describe(place) if progress else {})
            del progress
