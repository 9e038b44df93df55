"""DataLoader: a worker arms the crash handler, and its parent waits for the diagnosis before it raises."""

from __future__ import annotations

import contextlib
import functools
import inspect
import multiprocessing
import os
import signal
import threading
import time
import weakref
from typing import Any

from torch.utils.data import dataloader
from torch.utils.data._utils import signal_handling, worker

from firstfault import _native
from firstfault._base import crash_log, linux
from firstfault._base.source import Place
from firstfault._diagnosis.crashes import ipc, snapshot
from firstfault._integrations.torch.hooks import restarts
from firstfault._integrations.torch.hooks.wrapping import Function, replace
from firstfault._integrations.torch.subject import Loading

# Someone is ending the whole job.
_POLITE = {-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGQUIT, -signal.SIGUSR1, -signal.SIGUSR2}
_DYING_SECONDS = 1.0
_POLL_SECONDS = 0.02

_iterators: weakref.WeakSet[Any] = weakref.WeakSet()
_explained: weakref.WeakSet[Any] = weakref.WeakSet()
_receiving: set[tuple[int, int]] = set()  # threads, and the iterators in which they wait for a batch
_explaining: set[int] = set()


def install() -> None:
    iterator = dataloader._MultiProcessingDataLoaderIter
    replace(worker, "_worker_loop", _introducing)
    replace(signal_handling, "_set_worker_signal_handlers", _arming)
    replace(signal_handling, "_error_if_any_worker_fails", _on_sigchld)
    replace(iterator, "_reset", _registering)
    replace(iterator, "_try_get_data", _on_receive)
    os.register_at_fork(after_in_child=_iterators.clear)


def _introducing(loop: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            given = inspect.signature(loop).bind(*args, **kwargs).arguments
            if parent := multiprocessing.parent_process():  # under forkserver, it is not the one that forked us
                number = given["worker_id"]
                crash_log.introduce(role="worker", parent=parent.pid, id=number, seed=given["base_seed"] + number)
                if parent.pid != os.getppid():  # and that server stays for as long as we do
                    linux.die_when_closed(parent.sentinel)
        return loop(*args, **kwargs)

    return wrapper


def _arming(set_handlers: Function) -> Function:
    def wrapper() -> None:
        set_handlers()
        _native.arm()
        _native.die_with_parent()

    return wrapper


def _registering(reset: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        _iterators.add(self)
        return reset(self, *args, **kwargs)

    return wrapper


def _on_sigchld(check: Function) -> Function:
    def wrapper() -> None:
        _answer_questions()
        if threading.get_ident() in _explaining:
            return
        try:
            check()
        except RuntimeError:
            broken = [each for each in list(_iterators) if _explain_deaths(each)]
            waiting = any((threading.get_ident(), id(each)) in _receiving for each in broken)
            if waiting or not broken or not all(map(restarts.is_due, broken)):
                raise

    return wrapper


def _on_receive(receive: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        _receiving.add(entry := (threading.get_ident(), id(self)))
        try:
            try:
                received = receive(self, *args, **kwargs)
            finally:
                _receiving.discard(entry)
        except Exception as error:
            # A dying worker's socket closes before its death can be seen, and `exit` unloads what authenticates it.
            is_sign = isinstance(error, OSError | EOFError | multiprocessing.AuthenticationError)
            give_up = time.monotonic() + _DYING_SECONDS * is_sign
            while not _explain_deaths(self) and time.monotonic() < give_up:
                time.sleep(_POLL_SECONDS)
            raise
        if not received[0]:
            _answer_questions()
        return received

    return wrapper


def _answer_questions() -> None:
    with contextlib.suppress(Exception):
        for iterator in list(_iterators):
            for child in iterator._workers:
                if ipc.is_waiting(crash_log.folder, "question", child.pid):
                    snapshot.answer_for(
                        child.pid, functools.partial(Loading.of_iterator, iterator), Place.here().context
                    )


def _explain_deaths(iterator: Any) -> bool:
    """True if a worker is dead. Once we raise, the program may delete the files that the diagnosis needs."""
    _explaining.add(threading.get_ident())
    try:
        dead = [child for child in iterator._workers if child.exitcode and not iterator._shutdown]
        for child in dead:
            if child not in _explained and child.exitcode not in _POLITE:
                _explained.add(child)
                restarts.follow(iterator, _verdict_on(child))
        return bool(dead)
    finally:
        _explaining.discard(threading.get_ident())


def _verdict_on(child: Any) -> dict[str, Any]:
    if not crash_log.folder or not ipc.post(crash_log.folder, "death", child.pid, {"status": child.exitcode}):
        return {}
    while (verdict := ipc.take(crash_log.folder, "verdict", child.pid)) is None:
        if not crash_log.is_attended() or not ipc.gets_through(crash_log.folder):
            break
        _answer_questions()
        time.sleep(_POLL_SECONDS)
    return verdict or {}
