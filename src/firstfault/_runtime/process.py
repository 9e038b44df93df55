"""Keeps the sessions of this process, and tells them of uncaught exceptions, forks and the end."""

from __future__ import annotations

import atexit
import multiprocessing.process
import os
import sys
import threading
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

from firstfault._base import terminal, tracebacks
from firstfault._base.errors import Fault
from firstfault._base.settings import Settings
from firstfault._runtime.guard import guard
from firstfault._runtime.patch import Undo, patch
from firstfault._runtime.session import Session, Stop

if TYPE_CHECKING:
    from firstfault._report.model import Report

# The run's session, if there is one, and then those of the open `watch` blocks. Only the last one is watching.
_sessions: list[Session] = []
_run: Session | None = None
_undo: list[Undo] = []
_last_examined = 0
_lock = threading.RLock()


def join_run(environment: Mapping[str, str] = os.environ) -> Session:
    """Return this process's session in the run that the environment describes, and start it if need be."""
    global _run
    with _lock:
        if _run is None:
            settings = Settings.decode(environment["FIRSTFAULT_SETTINGS"])
            terminal.discreet |= settings.private
            _run = Session(environment["FIRSTFAULT_RUN"], settings, float(environment["FIRSTFAULT_STARTED"]))
            if _sessions:
                _run.integrations.stop()
            else:
                _install_hooks()
            _sessions.insert(0, _run)
            _hook_main_thread()
        return _run


def current() -> Session | None:
    """Return the session that is watching now."""
    return _sessions[-1] if _sessions else None


def enter(session: Session) -> None:
    """Make a `watch` block's session the current one, and pause the one around it."""
    with _lock:
        if _sessions:
            _sessions[-1].integrations.stop()
        else:
            _install_hooks()
        _sessions.append(session)


def leave(session: Session, report: Report | None) -> None:
    """End a `watch` block's session, and hand its report to the one around it."""
    with _lock:
        was_watching = session is _sessions[-1]
        _sessions.remove(session)
        if not _sessions:
            _remove_hooks()
            return
        if report is not None:
            _sessions[-1].adopt(report)
        if was_watching:
            _sessions[-1].integrations.resume()


def examine(error: BaseException | None) -> None:
    """Ask whether a fault is behind an exception that nothing caught, and take our frames out of its traceback."""
    if isinstance(error, SystemExit) and not isinstance(error, Stop) and error.code:
        error = error.__context__  # torch.multiprocessing.spawn turns every exception into sys.exit(1)
    if error is None or not _sessions:
        return
    if isinstance(error, Exception) and not isinstance(error, Fault) and not _sessions[-1].stopped:
        _restore_main_file()
        _sessions[-1].examine(error)
    with guard():  # then it keeps our frames
        tracebacks.clean(error)


def _restore_main_file() -> None:
    """Give the script its `__file__` again. Python deletes it before atexit, and from 3.15 on before the excepthook."""
    names = getattr(sys.modules.get("__main__"), "__dict__", {})
    if path := getattr(names.get("__loader__"), "path", None):
        names.setdefault("__file__", path)


def _install_hooks() -> None:
    _undo.append(patch(threading, "excepthook", _thread_hook))
    _undo.append(patch(multiprocessing.process.BaseProcess, "_bootstrap", _child_hook))


def _remove_hooks() -> None:
    while _undo:
        _undo.pop()()


def _hook_main_thread() -> None:
    patch(sys, "excepthook", _main_hook)
    atexit.register(_at_exit)
    if multiprocessing.process.parent_process() is not None:
        # Too late for _child_hook. Finalizers run while the exception, if any, is still on its way out.
        from multiprocessing.util import Finalize

        Finalize(None, lambda: _finish(sys.exc_info()[1]), exitpriority=100)


def _main_hook(previous: Callable[..., object]) -> Callable[..., None]:
    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        global _last_examined
        _last_examined = id(error)
        examine(error)
        previous(kind, error, getattr(error, "__traceback__", None) or traceback)

    return excepthook


def _thread_hook(previous: Callable[..., object]) -> Callable[..., None]:
    def excepthook(arguments: threading.ExceptHookArgs) -> None:
        if isinstance(arguments.exc_value, Stop):
            return  # the standard hook is silent only for SystemExit itself
        examine(arguments.exc_value)
        previous(arguments)

    return excepthook


def _child_hook(bootstrap: Callable[..., int]) -> Callable[..., int]:
    """Wrap the start of a multiprocessing child, which prints its own exceptions and may skip atexit."""

    def _bootstrap(child: Any, *arguments: Any, **options: Any) -> int:
        run = child.run

        def watched_run() -> None:
            del child.run
            try:
                run()
            except BaseException as error:
                _finish(error)
                raise
            _finish(None)

        child.run = watched_run
        return bootstrap(child, *arguments, **options)

    return _bootstrap


def _at_exit() -> None:
    # If the program set an excepthook of its own, ours never saw the exception.
    error = getattr(sys, "last_value", None)
    unseen = id(error) != _last_examined and not hasattr(sys, "ps1") and _reached_top(error)
    _finish(error if unseen else None)


def _reached_top(error: BaseException | None) -> bool:
    """Return whether nothing caught the error. pytest and notebooks leave caught ones in `sys.last_value` too."""
    entry = getattr(error, "__traceback__", None)
    return entry is not None and entry.tb_frame.f_back is None


def _finish(error: BaseException | None) -> None:
    examine(error)
    for session in reversed(_sessions):
        guard("the end of a process", session=session).call(session.finish)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for session in _sessions:
        session.after_fork()


os.register_at_fork(after_in_child=_after_fork)
