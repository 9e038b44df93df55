"""Runs the user's program as a child, follows its event logs, and ends as it ended."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import time

from firstfault import _native
from firstfault._base import PACKAGE_FOLDER, VERSION, debug, namespaces
from firstfault._base.errors import FAULT_STATUS, USAGE_STATUS, UsageError, own_failure
from firstfault._base.terminal import say, stderr_colour, write_stderr
from firstfault._diagnosis.crashes.monitor import CrashMonitor
from firstfault._report.formats import text
from firstfault._report.report import shorten
from firstfault._store import event_log
from firstfault._store.runs import write_atomically

TYPE_CHECKING = False
if TYPE_CHECKING:
    from firstfault._base.settings import Settings
    from firstfault._report.live import LiveAttempt
    from firstfault._report.model import Report

POLL_MS = 200
SAVING_BYTES = 256 * 1024  # more than logs grow by in one grace period
LONGEST_SAVE_SECONDS = 600
_BOOT = os.path.join("firstfault", "_boot")


class Launcher:
    """Supervises one attempt: it starts the program, publishes its report, and ends it after a fault."""

    def __init__(
        self, attempt: LiveAttempt, settings: Settings, notify: str | None, grace: float, tensorboard: str | None = None
    ) -> None:
        self._attempt = attempt
        self._settings = settings
        self._notifier = None
        if notify:
            from firstfault._runtime.notify import Notifier

            self._notifier = Notifier(notify, attempt.public_folder)
        self._grace = grace
        self._tensorboard = tensorboard
        self._shown: object = None
        self._monitor = CrashMonitor(attempt.folder, settings)

    def run(self, argv: list[str]) -> int:
        """Run the program and return the exit status, or die by the signal that ended it."""
        gc.freeze()  # collecting our modules at exit would take a sixth of all the time that we add
        try:
            status = self._supervise(argv)
        finally:
            self._attempt.close()
        if status < 0:
            _native.die_by(-status)
        return status

    def _supervise(self, argv: list[str]) -> int:
        self._publish()
        program = self._start(argv)
        _release_inherited_descriptors()
        try:
            status = self._follow(program)
        except Exception as error:  # if the launcher were to end, so would the program
            status = self._only_wait(program, error)
        self._monitor.close(has_ended=True)
        self._attempt.finish({"status": status} if status >= 0 else {"signal": _signal_name(-status)})
        try:
            final, damage = self._publish()
            if self._settings.quarantine and status == 0:
                from firstfault._diagnosis.quarantine.applied import tell_of_use

                tell_of_use(self._settings.quarantine, self._attempt.folder)
            status = FAULT_STATUS if final["stopped"] else status
            del program  # gives our signals back, so that a slow notify command can be interrupted
            if final["fault"] and self._notifier:
                self._notifier.send()
            if damage and not final["fault"]:
                say(f"error: {damage[0]}", safe=True)
            else:
                self._present(final)
        except Exception as error:  # the run is over, so a failure must not change its status
            self._fail(error, own_failure("the report is not complete", error))
        if self._notifier:
            with contextlib.suppress(KeyboardInterrupt):
                self._notifier.wait()
        return status

    def _start(self, argv: list[str]) -> _native.Supervisor:
        inherited = os.environ.get("PYTHONPATH")
        others = [entry for entry in inherited.split(os.pathsep) if not entry.endswith(_BOOT)] if inherited else []
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([PACKAGE_FOLDER + "_boot", *others]),
            namespaces.LAUNCHER: self._monitor.identity,
            "FIRSTFAULT_RUN": self._attempt.folder,
            "FIRSTFAULT_SETTINGS": self._settings.encode(),
            "FIRSTFAULT_STARTED": str(time.time()),
            "FIRSTFAULT_VERSION": VERSION,
        }
        variables = [os.fsencode(f"{name}={value}") for name, value in environment.items()]
        try:
            return _native.Supervisor([os.fsencode(word) for word in argv], variables)
        except OSError as error:
            self._monitor.close()
            self._attempt.finish({"status": USAGE_STATUS})
            self._publish()
            raise UsageError(f"cannot run {argv[0]}: {error.strerror}") from None

    def _follow(self, program: _native.Supervisor) -> int:
        known, published, known_damage = 0, time.monotonic(), list[str]()
        while (status := program.wait(POLL_MS)) is None:
            self._monitor.poll(program)
            news = event_log.fault_news(event_log.paths(self._attempt.folder))
            if news == known and time.monotonic() - published < self._attempt.refresh_seconds:
                continue
            known, published = news, time.monotonic()
            current, damage = self._publish()
            if damage != known_damage:  # look again: an event from another host may not have arrived whole yet
                known, known_damage = -1, damage
            if current["fault"] and self._notifier:
                self._notifier.send()
            if current["stopped"]:
                self._monitor.close()
                return self._end(program)
            if self._settings.policy not in ("auto", "stop"):
                self._show(current)
        self._monitor.poll(program, status)
        return status

    def _only_wait(self, program: _native.Supervisor, error: Exception) -> int:
        from firstfault._base import unwatched

        what = own_failure("crashes and hangs", error)
        self._fail(error, f"not watching {what}")
        unwatched.note(self._attempt.folder, what, "own-failure")
        self._monitor.close()
        while (status := program.wait(POLL_MS)) is None:
            pass
        return status

    def _end(self, program: _native.Supervisor) -> int:
        """End the program after a fault, which stops only its own thread or process, and return its status."""
        status = self._wait_while_saving(program)
        if status is None:
            say("the program is still running after its fault, so it is being ended", safe=True)
            program.signal_all(signal.SIGTERM)
            status = self._wait_while_saving(program)
            program.signal_all(signal.SIGKILL)
        while status is None:
            status = program.wait(POLL_MS)
        return status

    def _wait_while_saving(self, program: _native.Supervisor) -> int | None:
        give_up = time.monotonic() + LONGEST_SAVE_SECONDS
        written = program.bytes_written() + self._monitor.bytes_written()
        while (status := program.wait(round(self._grace * 1000))) is None:
            before, written = written, program.bytes_written() + self._monitor.bytes_written()
            if written - before < SAVING_BYTES or time.monotonic() > give_up:
                break
        return status

    def _publish(self) -> tuple[Report, list[str]]:
        current, damage = self._attempt.gather()
        self._attempt.publish(current)
        return current, damage

    def _present(self, final: Report) -> None:
        """Print the end of the report, and write report.html and the files for TensorBoard."""
        self._show(final)
        write_stderr(text.closing(self._attempt.shown(final), stderr_colour()), safe=True)
        if (final["fault"] or final["findings"]) and not self._settings.private:
            try:
                from firstfault._report.formats import html

                write_atomically(path := os.path.join(self._attempt.folder, "report.html"), html.render(final))
                say(f"the report as a page: {shorten(path, final['run']['directory'])}", safe=True)
            except Exception as error:
                self._fail(error, f"cannot write report.html: {error}")
        if self._tensorboard is not None:
            try:
                from firstfault._report.formats import _tensorboard

                _tensorboard.write(self._attempt.public(final), self._tensorboard)
            except Exception as error:
                self._fail(error, f"nothing was written for TensorBoard: {error}", safe=True)

    def _show(self, current: Report) -> None:
        if current["fault"] and current["fault"] != self._shown:
            self._shown = current["fault"]
            if fault := self._attempt.shown(current)["fault"]:
                write_stderr(text.diagnostic(fault, stderr_colour()), safe=True)

    def _fail(self, error: Exception, message: str, *, safe: bool = False) -> None:
        """Print what was lost to an exception. If it is a bug of ours, keep its traceback, and under test raise it."""
        is_ours = not isinstance(error, OSError | UsageError)
        say(message, safe=safe)
        debug.log("failed in the launcher", error)
        if is_ours and not self._settings.private:
            debug.keep_traceback(self._attempt.folder, error)
        if is_ours and debug.raises():
            raise error


def _release_inherited_descriptors() -> None:
    """Close our copies of the program's pipes, so that a reader sees it when the program closes one."""
    null = os.open(os.devnull, os.O_RDWR)
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if descriptor != 2 and os.get_inheritable(descriptor):
                    os.dup2(null, descriptor)
    os.close(null)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
