"""Decides what a hang, a stall or a timed-out collective means, from a survey of the processes on every host."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding, Frame
from firstfault._base.terminal import printable, write_stderr
from firstfault._diagnosis.crashes import hangs, ipc, ranks
from firstfault._diagnosis.crashes.policy import CrashPolicy
from firstfault._diagnosis.crashes.trials import HUNG
from firstfault._report.formats import _crashes

if TYPE_CHECKING:
    from firstfault._diagnosis.crashes.processes import Process
    from firstfault._diagnosis.crashes.watcher import Watcher
    from firstfault._report.collectives import Explanation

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
        if survey is None or self._conclude("hung", survey, self._policy.ranks.complete(survey)):
            self._policy.end_program()

    def stranded(self, messages: list[tuple[str, int]]) -> None:
        """Handle ranks whose collective has failed. If it timed out while another is elsewhere, that is the fault."""
        is_new = [ipc.take(folder, "stranded", pid) is not None for folder, pid in messages]
        is_explained = False
        if any(is_new) and not self._policy.has_fault() and (survey := self._survey_everywhere("stranded", [])):
            is_explained = self._conclude("stranded", survey, self._policy.ranks.complete(survey))
        for folder, pid in messages:
            ipc.post(folder, ipc.DECISION, pid, {"explained": is_explained})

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
        return {"ends": self._conclude(request["occasion"], self._survey, request["ranks"])}

    def _survey_here(self, occasion: str, programs: list[Process]) -> hangs.Survey | None:
        """Sample the processes of this namespace. Return None if a helper's crash has turned out to be the fault."""
        if occasion == "hung" and any(
            self._policy.is_awaited(crash, programs) for crash in list(self._policy.helper_crashes)
        ):
            return None
        if occasion == "stranded":
            living = self._watcher.living
            pids = [process.pid for process in living if "world" in process.about]
            programs = [other for other in living if (other.about["parent"] if other.is_worker else other.pid) in pids]
        goes_on = occasion == "stalled" or (occasion == "hung" and self._policy.session.policy == "warn")
        survey = hangs.Survey({process: self._policy.step_of(process) for process in programs}, goes_on=goes_on)
        self._policy.ranks.add_to(survey, occasion)
        return survey

    def _survey_everywhere(self, occasion: str, programs: list[Process]) -> hangs.Survey | None:
        if (survey := self._survey_here(occasion, programs)) is None:
            return None
        replies = self._watcher.remote.ask({"occasion": occasion}, self._policy.pause).values()
        survey.elsewhere = [standing for reply in replies for standing in reply.get("standings", ())]
        return None if any(reply.get("explained") for reply in replies) else survey

    def _conclude(self, occasion: str, survey: hangs.Survey, states: list[ranks.State]) -> bool:
        """Report a survey's blocker, through its own monitor. `states` are those of the ranks, if there are any.

        Return whether the program has to be ended or, after a failed collective, whether there is a fault.
        """
        if (explanation := ranks.explain(states, occasion)) is not None:
            _choose(survey, explanation)
        standings = survey.standings
        if not standings or (occasion == "stranded" and explanation is None):
            return False
        if (blocker := survey.blocker) is None:
            namespace = standings[0]["namespace"]
            request = {"occasion": occasion, "elsewhere": [one for one in standings if one["namespace"] != namespace]}
            replies = self._watcher.remote.ask(request | {"ranks": states}, self._policy.pause, [namespace])
            return any(reply.get("ends") for reply in replies.values())
        limit = self._watcher.settings.hang_after
        incident = self._policy.analyzer.examine(blocker, HUNG, None, survey.stacks[blocker])
        key = "crashes.timed_out" if occasion == "stranded" else "crashes.hung"
        message = Message(key, seconds=limit, summary=survey.summary())
        finding = self._policy.finding(
            incident, _worded(explanation, message, standings[0]) if explanation else message
        )
        if explanation is not None:
            _blame(finding, explanation, standings[0])
        finding.processes = survey.entries()
        if occasion == "stranded":
            self._policy.session.fault(finding, fatal=True)
            return True
        finding.hang_limit = limit
        if explanation is None and survey.is_deadlock and "world" in blocker.about:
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


def _choose(survey: hangs.Survey, explanation: Explanation) -> None:
    """Make the blocker an absent rank or a worker of its own, or else a rank that waited."""
    absent = explanation.ranks if explanation.is_absent else []
    if any(standing.get("of_rank") in absent for standing in survey.standings):
        survey.is_chosen = lambda standing: standing.get("of_rank") in absent
    else:
        survey.is_chosen = lambda standing: standing["is_rank"] and standing["of_rank"] == explanation.waiter


def _worded(explanation: Explanation, noticed: Message, blocker: hangs.Standing) -> Message:
    if not explanation.is_absent:
        return explanation.message
    if blocker.get("of_rank") not in explanation.ranks:
        return Message("ranks.absent_elsewhere", summary=explanation.message)
    if explanation.aborted is not None:
        return Message("ranks.aborted", rank=explanation.aborted, summary=explanation.message)
    return noticed.with_parameters(summary=explanation.message)


def _blame(finding: Finding, explanation: Explanation, blocker: hangs.Standing) -> None:
    is_marked = explanation.is_sure and blocker.get("of_rank") in explanation.ranks
    finding.rank, finding.ranks = blocker["of_rank"] if is_marked else explanation.rank, explanation.ranks
    finding.notes += explanation.notes
    if blocker.get("state", {}).get("type") == "rank_end" and (raised := blocker["state"].get("fault")):
        finding.location = raised["location"] and Frame(**raised["location"])  # it has since left that line
        finding.stack, finding.native_stack = [Frame(**frame) for frame in raised["stack"]], []
