"""Runs the program's code again without effect: in an isolated child, or else on a guarded thread."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from firstfault._base.crash_log import pause_hang_timer
from firstfault._base.isolation import forked, thread
from firstfault._base.isolation.forked import forking as forking
from firstfault._base.isolation.forked import is_forking as is_forking
from firstfault._base.isolation.thread import DiagnosisThread as DiagnosisThread
from firstfault._base.isolation.thread import NotRepeatable as NotRepeatable
from firstfault._base.isolation.thread import is_diagnosing as is_diagnosing

Result = TypeVar("Result")

TIME_LIMIT = 900.0
_writable: list[str] = []


class ChildFailed(Exception):
    """Says that the function given to `in_child` raised, or its process could not start, died or ran out of time."""


@dataclass
class Outcome(Generic[Result]):
    """Holds what isolated work came to."""

    result: Result | None = None  # the last that the work yielded
    failure: str | None = None  # why it did not get to its end


def can_fork() -> bool:
    """Return whether this system can make an isolated child."""
    return sys.platform == "linux"


@contextlib.contextmanager
def may_write(folder: os.PathLike[str]) -> Iterator[None]:
    """Let the work that starts in this block create `folder` and write in it."""
    _writable.append(path := os.path.realpath(folder))
    try:
        yield
    finally:
        _writable.remove(path)


def run(work: Callable[[], Iterator[Result]], *, fork: bool) -> Outcome[Result]:
    """Run `work` in an isolated child if `fork` allows it and one can be made, and else on a guarded thread.

    `work` yields ever better results, so that one is left if it runs out of time or memory.
    """
    outcome: Outcome[Result] = Outcome()
    tell = functools.partial(setattr, outcome)
    with pause_hang_timer():
        if fork and can_fork():
            with contextlib.suppress(forked.NoChild):
                forked.run_in_child(work, tell, _writable, TIME_LIMIT)
                return outcome
        guarded_work = work if forked.is_child else lambda: thread.under_guard(work, _writable)
        thread.run_on_thread(guarded_work, tell, TIME_LIMIT)
    return outcome


def in_child(function: Callable[[], Result]) -> Result:
    """Call `function` in an isolated forked child, and return its result, which must be picklable.

    In a process that is such a child already, the function is simply called.
    """
    if forked.is_child:
        try:
            return function()
        except Exception as error:
            raise ChildFailed(f"{type(error).__name__}: {error}") from error
    outcome: Outcome[tuple[Result]] = Outcome()
    try:
        with pause_hang_timer():
            forked.run_in_child(
                lambda: iter([(function(),)]), functools.partial(setattr, outcome), _writable, TIME_LIMIT
            )
    except forked.NoChild:
        raise ChildFailed("no process could be started") from None
    if outcome.result is None:
        raise ChildFailed(outcome.failure)
    return outcome.result[0]


def guarded(function: Callable[[], Result]) -> Result:
    """Call `function` in this process on a guarded thread, and return its result or raise its exception."""
    if forked.is_child or is_diagnosing():
        return function()
    errors: list[Exception] = []

    def work() -> Iterator[tuple[Result] | None]:
        try:
            result = (function(),)
        except Exception as error:
            errors.append(error)
            result = None
        yield result

    outcome = run(work, fork=False)
    if outcome.failure:
        raise NotRepeatable(outcome.failure)
    if outcome.result is None:
        raise errors.pop()
    return outcome.result[0]
