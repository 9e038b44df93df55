"""Implements a private run. Its processes write to a folder in memory, and only the shared report is copied to disk.

So an integration need not know that a run is private: whatever it leaves in its session's folder ends with the run.
"""

from __future__ import annotations

import os
import resource
import sys
from typing import TYPE_CHECKING, Any

from firstfault._base import debug, terminal
from firstfault._report.formats import _wording as wording
from firstfault._report.formats import json, text
from firstfault._report.live import LiveAttempt
from firstfault._report.report import shorten
from firstfault._report.share import store, vocabulary
from firstfault._report.share.explaining import as_report
from firstfault._report.share.pseudonyms import Pseudonyms
from firstfault._store import attempts, runs
from firstfault._store.memory_folder import MemoryFolder

if TYPE_CHECKING:
    from firstfault._base.settings import Settings
    from firstfault._report.model import Report, WarningEntry

_NO_CORE = 1  # too small for a file, and the one limit that also stops a dump into a pipe


class PrivateAttempt(LiveAttempt):
    """Keeps an attempt in memory, and publishes only its shared report."""

    refresh_seconds = 60.0  # if the launcher is killed, there are no event logs to read afterwards

    def __init__(self, out: str | None, command: list[str], settings: Settings) -> None:
        self._memory = MemoryFolder()
        try:
            super().__init__(self._memory.path, command, settings.policy)
            self._disk = attempts.Attempt(out, [], settings.policy, private=True)
        except BaseException:
            self._memory.remove()
            raise
        self.public_folder = self._disk.run_folder
        self._strict = settings.strict
        self._pseudonyms = Pseudonyms()
        self._warnings: list[WarningEntry] = []
        self._closed = False
        self._was_discreet, terminal.discreet = terminal.discreet, True
        self._core = soft, hard = resource.getrlimit(resource.RLIMIT_CORE)
        resource.setrlimit(resource.RLIMIT_CORE, (_NO_CORE if hard else soft, hard))

    def finish(self, ending: dict[str, Any]) -> None:
        self.note_exit(ending)  # the disk learns of it with the last report, and the locks are kept until then

    def publish(self, current: Report) -> None:
        if self._closed:  # a thread has outlived its `watch` block, and the event logs are gone
            return
        try:
            self._publish(current)
        except Exception as error:  # the program is to go on, and the message could hold values
            if debug.raises():
                raise
            if not self._complained:
                terminal.say(f"cannot make the shared report (firstfault failed: {type(error).__name__})", safe=True)
            self._complained = True

    def _publish(self, full: Report) -> None:
        counts = {"steps": full["coverage"]["steps"], "model_calls": full["coverage"]["model_calls"]}
        self._disk.info["counts"] = {**counts, "ignored": full["ignored"]["count"]}
        if (ending := self.info["exit"]) is not None:
            raised = ending.get("exception") and (vocabulary.exception_in(ending["exception"]) or "Exception")
            self._disk.info["exit"] = {**ending, "exception": raised}
        shared = store.build(full, self._pseudonyms, strict=self._strict)
        for name, contents in store.files(shared).items():
            self._disk.put(name, contents)
        public = as_report(shared, self._disk.info, ".")  # its own path may name a user or a study
        self._warnings = wording.other_warnings(public)
        self._disk.put("report.json", json.render(public))
        self._disk.save_info()

    def public(self, current: Report) -> Report:
        shared = store.build(current, self._pseudonyms, strict=self._strict)
        return as_report(shared, self._disk.info, self._shown_folder())

    def shown(self, current: Report) -> Report:
        if not terminal.is_screen(sys.stderr):
            return self.public(current)
        return {**current, "saved": [], "run": {**current["run"], "folder": self._shown_folder()}}

    def close(self) -> None:
        self._closed = True
        self._memory.remove()
        os.close(self._lock)
        if self._disk.info["exit"] is not None:
            self._disk.finish(self._disk.info["exit"])
            self._print_advice()
        terminal.discreet = self._was_discreet
        resource.setrlimit(resource.RLIMIT_CORE, self._core)

    def _print_advice(self) -> None:
        unshown = [] if terminal.is_screen(sys.stderr) else self._warnings
        folder = self._shown_folder()
        lines = ["", "firstfault kept nothing of the data.", *store.advice(folder, [folder], private=True)]
        advice = "".join(f"{terminal.printable(line)}\n" for line in lines)
        terminal.write_stderr("".join(map(text.warning, unshown)) + advice, safe=True)

    def _shown_folder(self) -> str:
        return shorten(runs.address(self._disk.folder), self.info["directory"])
