"""Guards a replay that runs on a thread of the program: it is abandoned before it does anything that would last."""

import contextlib
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, EllipsisType, FrameType
from typing import Any, NoReturn

from firstfault import _native
from firstfault._base import linux, source
from firstfault._base.isolation import audit, effects
from firstfault._base.isolation.lines import Line, lines_of, objects_used
from firstfault._base.isolation.undo import UndoLog

# These run unguarded. Half of an import would stay in the program, and a compiler needs its files and processes.
_EXEMPT = {
    "_find_and_load": "importlib",
    "compile_or_get_cached": "/jax/",
    "compile_fx": "/torch/_inductor/",
    "load_source": "/autograph/",
    "run": "/triton/runtime/",
}
# These only compute, or write to what their caller gives them, as when a capsule is saved.
_PURE_PACKAGES = frozenset({"numpy", "sympy", "mpmath", "einops", "optree", "ml_dtypes", "cloudpickle", "h5py"})
_current = threading.local()


class Abandoned(BaseException):
    """Ends a replay. It is no Exception, so that the program's own handlers let it pass."""


class ThreadGuard:
    """Checks the calling thread's system calls, and the objects that each line of Python is about to use."""

    def __init__(self, writable: list[str]) -> None:
        self.undo_log = UndoLog()
        self._writable = writable
        self._shared = linux.shared_memory()
        self._kernel = _native.WriteGuard([os.fsencode(folder) for folder in writable])
        self._attempt = ""

    @property
    def reason(self) -> str | None:
        """Say why the replay was abandoned, if it was."""
        attempt = self._attempt or os.fsdecode(self._kernel.refused)
        return f"it was abandoned, because the step was about to {attempt} a second time" if attempt else None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Guard the calling thread, and put back what was changed when the block ends."""
        tracer = sys.gettrace()
        gc.callbacks.append(self._on_collection)
        try:
            self._watch_thread()
            yield
        finally:
            self._kernel.release()
            sys.settrace(tracer)
            gc.callbacks.remove(self._on_collection)
            _current.guard = None
            self.undo_log.undo()

    def check_address(self, address: int) -> None:
        """Abandon the replay if it is about to write to memory that another process can see."""
        if effects.is_shared(address, self._shared):
            self._abandon(f"write to {effects.SHARED_MEMORY}")

    def _watch_thread(self) -> None:
        _current.guard = self
        if not self._kernel.is_active:
            audit.refuse_writes(self._writable, self._on_audit)
        _native.trace_lines(self._kernel, self._checker_for)

    def _on_audit(self, attempt: str) -> None:
        if self._kernel.depth and not self._kernel.is_paused:
            self._abandon(attempt)

    def _on_collection(self, phase: str, _: dict[str, Any]) -> None:
        """Let the finalizers of the program's garbage run unguarded: they may have data to flush."""
        if current() is self:
            self._kernel.pause() if phase == "start" else self._kernel.resume()

    def _abandon(self, attempt: str) -> NoReturn:
        self._attempt = self._attempt or os.fsdecode(self._kernel.refused) or attempt
        raise Abandoned(self.reason)

    def _checker_for(self, code: CodeType) -> Callable[[FrameType], None] | EllipsisType | None:
        if code is threading.Thread.start.__code__:
            return self._check_new_thread
        file = code.co_filename
        if code.co_name in _EXEMPT and _EXEMPT[code.co_name] in file:
            return ...
        # A method that `dataclasses` or `namedtuple` wrote.
        if file == "<string>" and (code.co_name.startswith("__") or code.co_varnames[:1] == ("_cls",)):
            return None
        is_users = source.is_users(file)
        if not is_users and (source.is_internal(file) or _PURE_PACKAGES.intersection(file.split(os.sep))):
            return None
        return functools.partial(self._check_line, lines_of(code), is_users)

    def _check_new_thread(self, frame: FrameType) -> None:
        """Allow only DataParallel's threads, which end within the call. Another could act after the guard is gone."""
        thread = frame.f_locals["self"]
        if "run" in vars(thread) or self._kernel.depth == 1:  # seen already, or none of the program's code asked for it
            return
        if frame.f_back is None or frame.f_back.f_code.co_name != "parallel_apply":
            self._abandon("start a thread")
        run = thread.run

        def guarded_run() -> None:
            self._watch_thread()
            with contextlib.suppress(Abandoned):
                run()

        thread.run = guarded_run

    def _check_line(self, lines: dict[int | None, Line], is_users: bool, frame: FrameType) -> None:
        line, log = lines[frame.f_lineno], self.undo_log
        if not self._attempt and self._kernel.refused and not line.opens_block:
            self._abandon("")  # the step has caught the system call's error, and might try again for ever
        if (code := frame.f_code).co_name == "__init__" and code.co_argcount:
            made = frame.f_locals.get(code.co_varnames[0])
            log.new[id(made)] = made
        for value, is_local in objects_used(frame, line, log.new):
            if used := effects.lasting_use(value, line, self._shared, is_local=is_local, is_users=is_users):
                self._abandon(f"use {used} ({os.path.basename(code.co_filename)}:{frame.f_lineno})")
            log.keep_generator(value)
            if is_users:
                for name in line.stored_attributes:
                    log.keep_attribute(value, name)
                if not is_local:
                    log.keep_contents(value)
                if line.may_change:
                    log.note_change(value)
        if is_users:
            for name in line.stored_globals:
                log.keep_global(frame.f_globals, name)
            for name in line.stored_cells:
                log.keep_cell(code, name)


def current() -> ThreadGuard | None:
    """Return the guard of the calling thread, if it has one."""
    return getattr(_current, "guard", None)
