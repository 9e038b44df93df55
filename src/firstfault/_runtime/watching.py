"""Implements `firstfault.watch`, which does for one block of code what `firstfault run` does for a program."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from firstfault._base import settings
from firstfault._base.errors import Fault, NoRoom, UsageError, own_failure
from firstfault._base.import_hook import FrameworkImports
from firstfault._base.terminal import say, stderr_colour, write_stderr
from firstfault._report import live
from firstfault._report.formats import text
from firstfault._runtime import display, process
from firstfault._runtime.notify import Notifier
from firstfault._runtime.session import Session

if TYPE_CHECKING:
    from firstfault._report.model import Report


def watch(
    on_fault: str = settings.POLICY,
    out: str | os.PathLike[str] | None = None,
    *,
    max_skips: int = settings.MAX_SKIPS,
    ignore: str | Iterable[str] = (),
    fail_on: str | Iterable[str] = (),
    notify: str | None = None,
    capsule_limit: int | str = settings.CAPSULE_LIMIT,
    inspect: int | None = None,
    private: bool = False,
    strict: bool = False,
) -> Watch:
    """Watch the training inside a `with` block. A fault that stops it is raised as `firstfault.Fault`.

    The options are those of `firstfault run`. Raises ValueError for a bad one, and OSError if `out` is no folder.
    """
    chosen = choose(on_fault, max_skips, ignore, capsule_limit, inspect, fail_on, private=private, strict=strict)
    return Watch(None if out is None else os.fspath(out), chosen, notify)


def choose(
    on_fault: str = settings.POLICY,
    max_skips: int = settings.MAX_SKIPS,
    ignore: str | Iterable[str] = (),
    capsule_limit: int | str = settings.CAPSULE_LIMIT,
    inspect: int | None = None,
    fail_on: str | Iterable[str] = (),
    **others: Any,
) -> settings.Settings:
    """Validate the options of `watch`, and add the project's ignore rules. Raises ValueError for a bad one."""
    rules, failing = ([given] if isinstance(given, str) else list(given) for given in (ignore, fail_on))
    try:
        rules += [] if settings.disabled() else settings.project_rules(".")
        return settings.Settings(on_fault, max_skips, rules, capsule_limit, inspect, fail_on=failing, **others)
    except UsageError as error:
        raise ValueError(str(error)) from None


class Watch:
    """Watches a `with` block. Afterwards `report` holds what report.json in `folder` does, or None if unwatched."""

    def __init__(self, out: str | None, chosen: settings.Settings, notify: str | None) -> None:
        self.report: Report | None = None
        self.folder: Path | None = None
        self._out, self._settings, self._notify = out, chosen, notify
        self._session: _BlockSession | None = None
        self._said: set[str] = set()

    def __enter__(self) -> Watch:
        if self._session is not None:
            raise RuntimeError("this watch is already open")
        if settings.disabled():
            return self
        self._settings.inherit(outer.settings if (outer := process.current()) else None)
        try:
            attempt = live.begin(self._out, [], self._settings)
        except NoRoom as refusal:
            say(f"{refusal}. The block runs unwatched", safe=True)
            return self
        except UsageError as error:
            raise OSError(str(error)) from None
        self.folder = Path(attempt.public_folder)
        self._session = _BlockSession(attempt, self._settings, self._notify, self._said)
        self._session.publish()
        process.enter(self._session)
        self._imports = FrameworkImports(self._session.integrations.attach)
        self._imports.install()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        session, self._session = self._session, None
        if session is None:
            return
        try:
            self._end(session, error)
        except Fault:
            raise
        except Exception as failure:  # the block's work is done, and must not be lost to its report
            say(own_failure("there is no report", failure))
        finally:
            session.release()

    def _end(self, session: _BlockSession, error: BaseException | None) -> None:
        self.report = None
        try:
            self._imports.remove()
            process.examine(error)
            session.stop_watching()
            self.report = session.close(error)
        finally:
            process.leave(session, self.report)
        if self.report is None or not self._is_worth_telling():
            return
        fault = self.report["fault"]
        is_programs = fault and fault["kind"] == "exception" and not session.stopped  # it may catch that outside
        if not self.report["stopped"] or session.policy == "warn" or is_programs:
            session.show(self.report)
            write_stderr(text.closing(self.report, stderr_colour()), safe=True)
        elif isinstance(error, Fault) and session.stopped:
            error.report, error.args = self.report, _as_fault(self.report).args
            display.make_displayable(error)
        elif not isinstance(error, KeyboardInterrupt):
            raise _as_fault(self.report) from error

    def _is_worth_telling(self) -> bool:
        return True


class _BlockSession(Session):
    """Publishes its own report, as a block has no launcher to do that."""

    is_block = True

    def __init__(
        self, attempt: live.LiveAttempt, chosen: settings.Settings, notify: str | None, said: set[str]
    ) -> None:
        super().__init__(attempt.folder, chosen)
        self._said = said
        self._attempt = attempt
        self._notifier = Notifier(notify, attempt.public_folder)
        self._owner = os.getpid()
        self._shown = False

    def publish(self) -> Report:
        """Write report.json as it stands, and return the report."""
        self._events.restore()
        current, _ = self._attempt.gather([self._events.log] if self._events.lost else [])
        if os.getpid() == self._owner:
            self._attempt.publish(current)
            if current["fault"]:
                self._notifier.send()
        return self._attempt.public(current)

    def show(self, current: Report) -> None:
        """Show the report's fault, once."""
        if current["fault"] and not self._shown and os.getpid() == self._owner:
            self._shown = True
            if not display.show(current):
                write_stderr(text.diagnostic(current["fault"], stderr_colour()), safe=True)

    def close(self, error: BaseException | None) -> Report | None:
        """Mark the attempt as finished, and return its final report. A forked child gets None."""
        if os.getpid() != self._owner:
            return None
        clean = error is None or (isinstance(error, SystemExit) and not error.code)
        self._attempt.finish({"status": 0} if clean else {"exception": type(error).__name__})
        final = self.publish()
        self._notifier.wait()
        return final

    def release(self) -> None:
        """Let go of the attempt's folder."""
        if os.getpid() == self._owner:
            self._attempt.close()

    def adopt(self, inner: Report) -> None:
        self._shown = self._shown or bool(inner["fault"])  # that block has shown it, or is raising it
        super().adopt(inner)

    def stop_again(self) -> None:
        self._raise()

    def finish(self) -> None:
        self.integrations.stop()

    def _announce(self) -> None:
        current = self.publish()
        if not current["stopped"]:
            self.show(current)

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            super()._say(message)

    def _raise(self) -> NoReturn:
        raise _as_fault(self.publish())


def _as_fault(current: Report) -> Fault:
    assert current["fault"] is not None
    message = text.diagnostic(current["fault"]) + text.closing(current)
    return display.make_displayable(Fault(message.rstrip(), current))
