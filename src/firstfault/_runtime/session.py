"""Defines the session, to which the integrations report: one process's part in a run, or in a `watch` block."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from firstfault import _native
from firstfault._base import source
from firstfault._base.catalogue import Message
from firstfault._base.debug import keep_traceback, tolerate
from firstfault._base.errors import FAULT_STATUS, UsageError, own_failure
from firstfault._base.findings import Finding, Frame
from firstfault._base.ignore import matching_rule
from firstfault._base.settings import Settings
from firstfault._base.terminal import say, stderr_colour, write_stderr
from firstfault._native import LogSection
from firstfault._report import report
from firstfault._report.formats import text
from firstfault._report.report import with_short_paths
from firstfault._runtime.damage import DamageLog
from firstfault._runtime.guard import guard
from firstfault._runtime.registry import IntegrationRegistry
from firstfault._store import runs
from firstfault._store.event_writer import EventWriter
from firstfault._store.metadata import Metadata
from firstfault._store.serialize import place, plain, serialize

if TYPE_CHECKING:
    from firstfault._report.model import Report

_MOST_ENTRIES = 50  # of each sort: warnings, unwatched things, accepted faults
SKIP_BYTES = 8 * 1024
MOST_FINDINGS = 8  # of each sort: damage, and the rest. They share the skips' section of the event log
_DAMAGE = "what became of a damaged model"


class Stop(SystemExit):
    """Ends a program at a fault. `except Exception` lets it through, and `finally` blocks run."""

    def __init__(self, code: int = FAULT_STATUS) -> None:
        super().__init__(code)


class CaughtError:
    """Receives the diagnosis of an exception that a federation's client raised, and its framework will catch.

    What becomes of the run is for the server's policy to say, as with any client that fails.
    """

    def __init__(self, is_training: bool) -> None:
        self.is_training = is_training
        self.finding: Finding | None = None


class Session:
    """Writes one process's faults, findings and warnings to its event log, and stops the program when it must."""

    Stop = Stop
    is_block = False  # it ends before the program does

    def __init__(self, folder: str, settings: Settings, started: float | None = None) -> None:
        self.folder = Path(folder)
        self.settings = settings
        self.policy = settings.policy
        self.max_skips = settings.max_skips
        self.capsule_limit = settings.capsule_limit
        self.inspect_step = settings.inspect_step
        self.quarantine = settings.quarantine
        self.trap = settings.trap
        self.private = settings.private
        self.integrations = IntegrationRegistry(self)
        self._rules = settings.ignore
        self.started = time.time() if started is None else started
        self._seen: dict[str, set[object]] = {}
        skip_bytes = settings.max_skips * SKIP_BYTES if self.policy == "skip" else 0
        self._events = EventWriter(folder, skip_bytes + 2 * MOST_FINDINGS * SKIP_BYTES, with_history=not self.private)
        self._begin()

    def _begin(self) -> None:
        self.metadata = Metadata(self._events, self.private)
        self.damage = DamageLog()
        self.stopped = False
        self.skips = 0
        self.last_code: str | None = None
        self._lock = threading.RLock()
        self._frameworks: set[str] = set()
        self._outcomes: set[str] = set()
        self._told_to_stop: set[threading.Thread] = set()
        self.caught_errors: dict[int, CaughtError] = {}  # by thread, while `examine` has one

    def after_fork(self) -> None:
        """Start afresh in a forked child, with an event log of its own."""
        self._events = self._events.for_child()
        self._begin()

    @property
    def command(self) -> list[str]:
        """Return the command line of the run."""
        return list(self._info()["command"])

    @property
    def frameworks(self) -> frozenset[str]:
        """Return the frameworks in which this process has been seen to call a model."""
        return frozenset(self._frameworks)

    @property
    def has_fault(self) -> bool:
        """Return whether this process has recorded a fault."""
        return bool(self._outcomes)

    @property
    def has_fatal_fault(self) -> bool:
        """Return whether it has recorded one that ends the run, and not only one that was skipped or warned of."""
        return not self._outcomes.isdisjoint(("stopped", "raised", "unsound"))

    def record(self, framework: str) -> _native.EventLogWriter | None:
        """Note that the framework is in use. Return the event log, which counts steps, or None if there is none."""
        if framework not in self._frameworks:
            self._frameworks.add(framework)
            self._events.write(LogSection.FACT, {"type": "framework", "name": framework})
            self.metadata.begin()
        return self._events.open()

    def rule_for(self, finding: Finding) -> str | None:
        """Return the user's rule that accepts this finding, if there is one."""
        self.integrations.refine(finding)  # every finding comes here first, and a rule may name a layer
        return matching_rule(self._rules, finding.code, finding.location, (finding.tensor, finding.module))

    def fails_on(self, finding: Finding) -> bool:
        """Return whether `--fail-on` makes this finding a fault."""
        names = finding.tensor, finding.module
        return matching_rule(self.settings.fail_on, finding.code, finding.location, names) is not None

    def ignores(self, finding: Finding) -> bool:
        """Return whether the user accepts this finding, and count it if so."""
        if (rule := self.rule_for(finding)) is None:
            return False
        with self._lock:
            if log := self._events.open():
                log.ignored += 1
            if self._is_new("ignored", (rule, finding.code, finding.location)):
                event = {"rule": rule, "code": finding.code, "step": finding.step, "location": place(finding.location)}
                self._events.write(LogSection.WARNING, {"type": "ignored", **plain(event)})
        return True

    def fault(self, finding: Finding, *, fatal: bool = False, ending: bool = False) -> None:
        """Record a fault. Unless the policy is warn, or the program is ending anyway, this raises."""
        stops, self.last_code = self.policy != "warn", finding.code
        if fatal or stops or not self._outcomes:
            self._write_fault(serialize(finding, self.started), "stopped" if stops else "raised" if fatal else "warned")
        if stops and not fatal and not ending and not self.integrations.is_paused:
            self.stopped = True
            self._raise()

    def adopt_fault(self, fault: Mapping[str, Any]) -> None:
        """Record a fatal fault that another process has serialized."""
        self._write_fault(fault, "raised" if self.policy == "warn" else "stopped")

    def finding(self, finding: Finding, why: str = "", *, is_damage: bool = False) -> None:
        """Record what is wrong but stops nothing, and print it: whole if it is damage, and otherwise in one line."""
        sample = f"Sample {finding.sample_test}." if finding.sample_test else ""
        message = " ".join(filter(None, (why, finding.cause, sample)))
        self._warn(finding.code, message, finding.step, finding.location, quietly=is_damage)
        if not self._is_new("damage" if is_damage else "finding", (finding.code, finding.location), MOST_FINDINGS):
            return
        told = dataclasses.replace(finding, notes=[*filter(None, [why]), *finding.notes])
        described = serialize(told, self.started, SKIP_BYTES - 128)
        steps = getattr(self._events.open(), "steps", None)
        self._events.write(
            LogSection.SKIP, {"type": "finding", "is_damage": is_damage, "steps": steps, "fault": described}
        )
        if is_damage:
            shown = with_short_paths(described, self._info()["directory"])
            write_stderr(text.diagnostic(shown, stderr_colour(), "finding"))

    def left_unsound(self, finding: Finding, *, is_trial: bool, seconds_ago: float) -> None:
        """Record that this process ends with no sound model. The report makes it a fault if no other has one."""
        since = 0 if is_trial else time.time_ns() - round(seconds_ago * 1e9)
        self._outcomes.add("unsound")
        self._events.write(
            LogSection.FAULT, {"type": "unsound", "since": since, "fault": serialize(finding, self.started)}
        )

    @property
    def may_skip(self) -> bool:
        """Return whether the policy allows one more step to be skipped."""
        return self.policy == "skip" and self.skips < self.max_skips

    def skipped(self, finding: Finding) -> None:
        """Record a fault whose step was dropped."""
        with self._lock:
            self.skips += 1
            brief = serialize(finding, self.started, SKIP_BYTES - 64)
            self._events.write(LogSection.SKIP, {"type": "skip", "fault": brief})
            if not self._outcomes:
                self._write_fault(serialize(finding, self.started), "skipped")

    def repaired(self, finding: Finding) -> None:
        """Record a fault that was repaired under `skip`, so that its step could be taken. It is not a skip."""
        finding.notes.append("it was repaired, and the step was taken")
        with self._lock:
            if not self._outcomes:
                self._write_fault(serialize(finding, self.started), "skipped")
        self.warn(
            finding.code,
            f"Repaired, here and whenever it recurs. {finding.cause}",
            step=finding.step,
            location=finding.location,
        )

    def averted(self, finding: Finding, *, repeated: bool = False) -> None:
        """Record a fault that a guard in the program has dealt with. It stops nothing, and is not a skip."""
        with self._lock:
            if not self._outcomes:
                self._write_fault(serialize(finding, self.started), "skipped")
        if not repeated:
            self.warn(finding.code, finding.cause)

    def fact(self, event: dict[str, Any]) -> None:
        """Append an event that describes the run to the event log."""
        self._events.write(LogSection.FACT, event)

    def stop_again(self) -> None:
        """Raise `Stop` again, or exit the process if the program has swallowed it."""
        if threading.current_thread() not in self._told_to_stop:
            self._raise()
        if not _handling_stop():  # else it is cleaning up, and may be saving a checkpoint
            _exit_now()

    def warn(self, code: str, message: str, *, step: int | None = None, location: Frame | None = None) -> None:
        """Record a warning that has no diagnosis. It never raises: under `--fail-on`, the next hook stops the run."""
        if matching_rule(self._rules, code, location):
            return
        self._warn(code, message, step, location)
        if matching_rule(self.settings.fail_on, code, location):
            failed = Message("runtime.failed_on_warning", code=code, cause=message)
            self.fault(Finding.of(failed, "silent", "observed", step=step, location=location), ending=True)
            self.stopped = self.policy != "warn"

    def _warn(self, code: str, message: str, step: int | None, location: Frame | None, quietly: bool = False) -> None:
        if not self._is_new("warning", (code, location or message)):
            return
        warning = plain({"code": code, "message": message, "step": step, "location": place(location)})
        self._events.write(LogSection.WARNING, {"type": "warning", **warning})
        if not quietly:
            write_stderr(text.warning(with_short_paths(warning, self._info()["directory"]), stderr_colour()))

    def unwatched(self, what: str, reason: str = "other", *, framework: str | None = None, blind: bool = False) -> None:
        """List something in `coverage.unwatched`. A shared report gives only the `reason`'s code and the `framework`.

        `blind` is for training that goes on with no check at all, so that the run cannot be called healthy.
        """
        if self._is_new("unwatched", what):
            event = {"what": plain(what), "reason": reason, "framework": framework, "blind": blind}
            self._events.write(LogSection.WARNING, {"type": "unwatched", **event})
            self._say(f"not watching {what}")

    def failed(
        self, what: str | None, error: BaseException, *, framework: str | None = None, blind: bool = False
    ) -> None:
        """Keep the traceback of our own failure, and list `what` as unwatched. `guard` calls this.

        A private run keeps no traceback, as an exception's message can hold values.
        """
        if not self.private:
            keep_traceback(self.folder, error)
        if what is not None:
            self.unwatched(own_failure(what, error), "own-failure", framework=framework, blind=blind)

    def saved(self, kind: str, path: Path, lines: list[str]) -> None:
        """List a saved file in the report, with the lines of Python that load it."""
        event = {"type": "saved", "kind": kind, "path": os.path.abspath(path), "lines": list(lines)}
        self._events.write(LogSection.FACT, event)

    def adopt(self, inner: Report) -> None:
        """Count in the report of a `watch` block that ran inside this session."""
        coverage = inner["coverage"]
        for framework in coverage["frameworks"]:
            self.record(framework)
        if coverage["frameworks"] and (log := self._events.open()):
            log.steps += coverage["steps"]
            log.calls += coverage["model_calls"]
        for fault in (inner["fault"], *inner.get("findings", ())):
            if fault and (name := fault.get("sample_file")):
                from firstfault._store import samples

                samples.copy(name, os.path.join(inner["run"]["directory"], inner["run"]["folder"]), str(self.folder))
        if inner["fault"]:
            self._write_fault(inner["fault"], "raised" if inner["stopped"] else "warned")
        for found in inner.get("findings", ()):
            if self._is_new("finding", (found["code"], repr(found["location"])), MOST_FINDINGS):
                self._events.write(
                    LogSection.SKIP, {"type": "finding", "is_damage": False, "steps": -1, "fault": found}
                )
        for warning in inner["warnings"]:
            if self._is_new("warning", (warning["code"], repr(warning["location"] or warning["message"]))):
                self._events.write(LogSection.WARNING, {"type": "warning", **warning})

    def examine(self, error: BaseException) -> None:
        """Look for a fault behind an exception that nothing caught."""
        import traceback

        with source.as_called_from(reversed([frame for frame, _ in traceback.walk_tb(error.__traceback__)])):
            self.integrations.examine(error)
        if self.damage.open and not self.has_fault:
            guard(_DAMAGE, session=self).call(self.damage.on_exception, error)

    @contextlib.contextmanager
    def catching(self, caught: CaughtError) -> Iterator[None]:
        """Have an exception that `examine` diagnoses in this block put into `caught`, and not made a fault."""
        self.caught_errors[threading.get_ident()] = caught
        try:
            yield
        finally:
            self.caught_errors.pop(threading.get_ident(), None)

    def stop_watching(self) -> None:
        """Make the last checks, as the program or the block has ended."""
        self.integrations.stop()
        if self.damage.open:
            guard(_DAMAGE, session=self).call(self.damage.on_end)
            self.damage = DamageLog()
        if self._frameworks:
            self.fact({"type": "end"})

    def finish(self) -> None:
        """Call when the process ends."""
        self.stop_watching()
        if self.stopped:
            from firstfault._runtime import background_writers

            background_writers.wait(str(self.folder), last_chance=True)
        self._events.restore()
        self.metadata.refresh()
        if self._outcomes & {"stopped", "unsound"} and self._events.lost:
            _exit_now()  # the status is the only way left to tell the launcher

    def _write_fault(self, fault: Mapping[str, Any], outcome: str) -> None:
        """Keep the first fault, the first that raised an exception, and the first that stops the run."""
        with self._lock:
            if self._outcomes & {"stopped", outcome} or (self._outcomes and outcome not in ("stopped", "raised")):
                return
            self._outcomes.add(outcome)
            self._events.write(LogSection.FAULT, {"type": "fault", "outcome": outcome, "fault": fault})
            self._events.restore()
            self._announce()

    def _announce(self) -> None:
        """Print the diagnostic if the event log is lost. Otherwise the launcher prints it."""
        if self._events.lost:
            own = report.assemble([report.Part(str(self.folder), self._info(), [self._events.log])], [])
            if fault := own["stopped_by"] or own["fault"]:
                write_stderr(text.diagnostic(fault, stderr_colour()))

    def _say(self, message: str) -> None:
        say(message)

    def _raise(self) -> NoReturn:
        self._told_to_stop.add(threading.current_thread())
        raise Stop

    def _is_new(self, sort: str, key: object, most: int = _MOST_ENTRIES) -> bool:
        with self._lock:
            seen = self._seen.setdefault(sort, set())
            if key in seen or len(seen) > most:
                return False
            seen.add(key)
            if len(seen) > most:
                self._events.write(LogSection.FACT, {"type": "overflow", "sort": sort})
            return len(seen) <= most

    def _info(self) -> dict[str, Any]:
        try:
            return runs.read_info(str(self.folder))
        except UsageError:
            return {"command": [], "directory": os.getcwd(), "policy": self.policy, "started": "", "exit": None}


def _handling_stop() -> bool:
    error = sys.exc_info()[1]
    while error is not None and not isinstance(error, Stop):
        error = error.__context__
    return error is not None


def _exit_now() -> NoReturn:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with tolerate():
            if stream is not None:
                stream.flush()
    os._exit(FAULT_STATUS)
