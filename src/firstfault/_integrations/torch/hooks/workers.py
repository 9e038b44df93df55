"""Arms the crash handler in a DataLoader's workers, and has their parent wait for the diagnosis before it raises."""

from __future__ import annotations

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

from firstfault import _native
from firstfault._base import crash_log, debug, linux
from firstfault._base.source import Place
from firstfault._diagnosis.crashes import ipc, snapshot
from firstfault._integrations.torch.compat import signal_handling, worker
from firstfault._integrations.torch.hooks.restarts import WorkerRestarter
from firstfault._integrations.torch.hooks.wrapping import around, replace
from firstfault._integrations.torch.loader_spec import LoaderSpec
from firstfault._runtime.guard import guard
from firstfault._runtime.patch import Function

# With these, someone is ending the whole job.
_POLITE = {-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGQUIT, -signal.SIGUSR1, -signal.SIGUSR2}
_DYING_SECONDS = 1.0
_POLL_SECONDS = 0.02


class WorkerMonitor:
    """Notices that a worker has died, and holds the exception back until the launcher has diagnosed it."""

    def __init__(self) -> None:
        self._restarter = WorkerRestarter()
        self._iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self._explained: weakref.WeakSet[Any] = weakref.WeakSet()
        self._receiving: set[tuple[int, int]] = set()  # threads, and the iterators in which they wait for a batch
        self._explaining: set[int] = set()

    def install(self, *, restarts: bool) -> None:
        """Patch the workers and their iterator. With `restarts`, loading goes on without a sample that kills one."""
        replace(worker, "_worker_loop", around(guard(), functools.partial(_introduce, worker._worker_loop)))
        replace(signal_handling, "_set_worker_signal_handlers", around(guard(), after=_arm))
        replace(signal_handling, "_error_if_any_worker_fails", self._on_sigchld)
        iterators = dataloader._MultiProcessingDataLoaderIter
        replace(iterators, "_reset", around(guard(), lambda iterator, *_, **__: self._iterators.add(iterator)))
        replace(iterators, "_try_get_data", self._on_receive)
        os.register_at_fork(after_in_child=self._iterators.clear)
        if restarts:
            self._restarter.install()

    def _on_sigchld(self, check: Function) -> Function:
        def wrapper() -> None:
            self._answer_questions()
            if threading.get_ident() in self._explaining:
                return
            try:
                check()
            except RuntimeError:
                broken = [iterator for iterator in list(self._iterators) if self._explain_deaths(iterator)]
                waiting = any((threading.get_ident(), id(iterator)) in self._receiving for iterator in broken)
                if waiting or not broken or not all(map(self._restarter.is_due, broken)):
                    raise

        return wrapper

    def _on_receive(self, receive: Function) -> Function:
        def wrapper(iterator: Any, *args: Any, **kwargs: Any) -> Any:
            self._receiving.add(entry := (threading.get_ident(), id(iterator)))
            try:
                try:
                    received = receive(iterator, *args, **kwargs)
                finally:
                    self._receiving.discard(entry)
            except Exception as error:
                # A dying worker's socket closes before its death shows, and `exit` unloads what authenticates it.
                is_sign = isinstance(error, OSError | EOFError | multiprocessing.AuthenticationError)
                give_up = time.monotonic() + _DYING_SECONDS * is_sign
                while not self._explain_deaths(iterator) and time.monotonic() < give_up:
                    time.sleep(_POLL_SECONDS)
                raise
            if not received[0]:
                self._answer_questions()
            return received

        return wrapper

    def _answer_questions(self) -> None:
        with debug.tolerate():  # PyTorch's handler of SIGCHLD may raise in here
            for iterator in list(self._iterators):
                for child in iterator._workers:
                    if ipc.is_waiting(crash_log.folder, "question", child.pid):
                        spec = functools.partial(LoaderSpec.of_iterator, iterator)
                        snapshot.answer_for(child.pid, spec, Place.here().context)

    def _explain_deaths(self, iterator: Any) -> bool:
        """Have dead workers diagnosed, and return whether there are any.

        Once we raise, the program may delete the files that the diagnosis needs.
        """
        self._explaining.add(threading.get_ident())
        try:
            dead = [child for child in iterator._workers if child.exitcode and not iterator._shutdown]
            for child in dead:
                if child not in self._explained and child.exitcode not in _POLITE:
                    self._explained.add(child)
                    self._restarter.follow(iterator, self._report_death(child))
            return bool(dead)
        finally:
            self._explaining.discard(threading.get_ident())

    def _report_death(self, child: Any) -> dict[str, Any]:
        if not crash_log.folder or not ipc.post(crash_log.folder, "death", child.pid, {"status": child.exitcode}):
            return {}
        while (answer := ipc.take(crash_log.folder, ipc.DECISION, child.pid)) is None:
            if not crash_log.is_attended() or not ipc.gets_through(crash_log.folder):
                break
            self._answer_questions()
            time.sleep(_POLL_SECONDS)
        return answer or {}


def _introduce(loop: Function, /, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(loop).bind(*args, **kwargs).arguments
    if parent := multiprocessing.parent_process():  # under forkserver, it is not the one that forked us
        number = given["worker_id"]
        crash_log.introduce(role="worker", parent=parent.pid, id=number, seed=given["base_seed"] + number)
        if parent.pid != os.getppid():  # and that server stays for as long as we do
            linux.die_when_closed(parent.sentinel)


def _arm() -> None:
    _native.arm()
    _native.die_with_parent()
