"""Decides what a hang, a stall or a timed-out collective means, from a survey of the processes on every host."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, Frame
from firstfault._base.terminal import printable, write_stderr
from firstfault._diagnosis.crashes import hangs, ipc
from firstfault._diagnosis.crashes.policy import CrashPolicy, has_left
from firstfault._diagnosis.crashes.trials import HUNG
from firstfault._report.formats import _crashes

if TYPE_CHECKING:
    from firstfault._diagnosis.crashes.processes import Process
    from firstfault._diagnosis.crashes.watcher import Watcher

_MOST_STALLS = 5


class HangPolicy:
    """Runs in the launcher, which asks for the survey, and in each remote monitor, which answers."""

    def __init__(self, watcher: Watcher, policy: CrashPolicy) -> None:
        self._watcher, self._policy = watcher, policy
        self._stalls = 0
        self._survey: hangs.Survey | None = None  # the latest that the launcher asked a remote monitor for

    def hung(self, programs: list[Process]) -> None:
        """Handle a program that has not moved for as long as --hang-after allows."""
        survey = self._survey_everywhere("hung", programs)
        if survey is None or self._conclude("hung", survey):
            self._policy.end_program()

    def stranded(self, messages: list[tuple[str, int]]) -> None:
        """Handle ranks whose collective has timed out. If another is still elsewhere, that one is the fault."""
        is_new = [ipc.take(folder, "stranded", pid) is not None for folder, pid in messages]
        if any(is_new) and not self._policy.has_fault() and (survey := self._survey_everywhere("stranded", [])):
            self._conclude("stranded", survey)
        for folder, pid in messages:
            ipc.post(folder, ipc.DECISION, pid, {})

    def stalled(self, programs: list[Process]) -> None:
        """Warn of an unusually long pause, with the stacks of every process."""
        self._stalls += 1
        if self._stalls > _MOST_STALLS or self._policy.session.rule_for(Finding("FF0905", "hang", "", "", "observed")):
            return
        if not (survey := self._survey_everywhere("stalled", programs)) or not survey.standings:
            return
        stacks = "".join(f"{printable(line)}\n" for line in _crashes.all_stacks(survey.entries()))
        path = os.path.join(self._watcher.attempt, f"stall-{self._stalls}.txt")
        with contextlib.suppress(OSError), open(path, "w", encoding="utf-8") as file:
            file.write(stacks)
        message = Message(
            "crashes.stalled", seconds=round(self._watcher.clock.seconds), summary=survey.summary(), path=path
        )
        blocker = survey.standings[0]
        location = blocker["location"] and Frame(**blocker["location"])
        self._policy.session.warn(message.code, message.cause, step=blocker["step"], location=location)
        write_stderr(stacks)

    def answer(self, request: dict[str, Any], programs: list[Process]) -> dict[str, Any]:
        """Do a remote monitor's part of a survey, or of its conclusion, and return the reply for the launcher."""
        if "elsewhere" not in request:
            self._survey = self._survey_here(request["occasion"], programs)
            return {"standings": list(self._survey.here.values())} if self._survey else {"explained": True}
        assert self._survey is not None
        self._survey.elsewhere = request["elsewhere"]
        return {"ends": self._conclude(request["occasion"], self._survey)}

    def _survey_here(self, occasion: str, programs: list[Process]) -> hangs.Survey | None:
        """Sample the processes of this namespace. Return None if a helper's crash has turned out to be the fault."""
        if occasion == "hung" and any(
            self._policy.is_awaited(crash, programs) for crash in list(self._policy.helper_crashes)
        ):
            return None
        if occasion == "stranded":
            living, left = (
                self._watcher.living,
                {log.pid for log in self._policy.logs(self._watcher.namespace) if has_left(log)},
            )
            ranks = [process.pid for process in living if "world" in process.about and process.pid not in left]
            programs = [other for other in living if (other.about["parent"] if other.is_worker else other.pid) in ranks]
        goes_on = occasion == "stalled" or (occasion == "hung" and self._policy.session.policy == "warn")
        return hangs.Survey({process: self._policy.step_of(process) for process in programs}, goes_on=goes_on)

    def _survey_everywhere(self, occasion: str, programs: list[Process]) -> hangs.Survey | None:
        if (survey := self._survey_here(occasion, programs)) is None:
            return None
        replies = self._watcher.remote.ask({"occasion": occasion}, self._policy.pause).values()
        survey.elsewhere = [standing for reply in replies for standing in reply.get("standings", ())]
        return None if any(reply.get("explained") for reply in replies) else survey

    def _conclude(self, occasion: str, survey: hangs.Survey) -> bool:
        """Report a survey's blocker, through its own monitor. Return whether the program has to be ended."""
        standings = survey.standings
        if not standings or (occasion == "stranded" and survey.is_deadlock):
            return False
        if (blocker := survey.blocker) is None:
            namespace = standings[0]["namespace"]
            request = {"occasion": occasion, "elsewhere": [one for one in standings if one["namespace"] != namespace]}
            replies = self._watcher.remote.ask(request, self._policy.pause, [namespace])
            return any(reply.get("ends") for reply in replies.values())
        limit = self._watcher.settings.hang_after
        incident = self._policy.analyzer.examine(blocker, HUNG, None, survey.stacks[blocker])
        key = "crashes.timed_out" if occasion == "stranded" else "crashes.hung"
        finding = self._policy.finding(incident, Message(key, seconds=limit, summary=survey.summary()))
        finding.processes = survey.entries()
        if occasion == "stranded":
            self._policy.session.fault(finding, fatal=True)
            return False
        finding.hang_limit = limit
        if survey.is_deadlock and "world" in blocker.about:
            finding.rank, finding.ranks = None, []
        if self._policy.session.ignores(finding):
            return False
        if self._policy.session.policy == "warn":
            self._policy.session.fault(finding)
            return False
        blocker.settled = True
        self._policy.skip_or_stop(incident, finding)
        if blocker.is_worker:
            blocker.kill()  # its parent raises, and so cleans up
        return not blocker.is_worker
