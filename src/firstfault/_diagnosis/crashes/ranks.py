"""Adds to a survey what each rank has done, and finds from that the rank that the others wait for."""

from __future__ import annotations

import re
import signal
import time
from typing import TYPE_CHECKING, Any

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._diagnosis.crashes import flight_recorder, hangs, ipc
from firstfault._diagnosis.crashes.stacks import Stacks
from firstfault._report import collectives
from firstfault._report.collectives import BUSY, ON_DEVICE, SILENT, STRANDED, UNSEEN, WAITING, Explanation
from firstfault._store import event_log
from firstfault._store.serialize import serialize

if TYPE_CHECKING:
    from firstfault._diagnosis.crashes.policy import CrashPolicy
    from firstfault._diagnosis.crashes.processes import Process
    from firstfault._diagnosis.crashes.watcher import Watcher
    from firstfault._native import Evidence

State = dict[str, Any]
# The exceptions with which NCCL's watchdog ends a rank because of another, and gloo one that is sent the wrong size.
_TIMED_OUT = re.compile(r"collective operation timeout|milliseconds before timing out")
_PEER_IS_GONE = re.compile(r"remote process exit|ncclRemoteError")
_WRONG_SIZE = re.compile(r"op\.preamble\.length <= op\.nbytes")
_IN_A_COLLECTIVE = ("/torch/distributed/distributed_c10d.py", "/distributed/channel.py", "/distributed/exits.py")
_SECONDS_TO_ANSWER = 3.0
_SECONDS_TO_MOVE = 2.0
_SECONDS_TO_END = 0.5
_OLDEST_DUMP_SECONDS = 900  # NCCL's watchdog aborts a minute after the dumps, and its monitor eight minutes after
_STATE_BYTES = 3072


class RankStates:
    """Collects the state of each rank: from its stack, its event log, its own answer and its dump."""

    def __init__(self, watcher: Watcher, policy: CrashPolicy) -> None:
        self._watcher, self._policy = watcher, policy

    def takes_crash(self, process: Process, evidence: Evidence) -> bool:
        """Return whether a rank's abort follows, or may follow, from waiting for another rank.

        The process is then held until the launcher has surveyed all ranks, and this is asked again.
        """
        folder = self._watcher.folder
        if process.awaits_decision:
            process.awaits_decision = False
            decision = ipc.take(folder, ipc.DECISION, process.pid) or {}
            if _is_ended_by_peer(evidence) or decision.get("explained"):
                process.settled = True
                process.log.release()
            return process.settled
        is_rank = "world" in process.about and process in self._watcher.living
        if is_rank and (_is_ended_by_peer(evidence) or (_may_be_watchdog(process) and self._stands_still(process))):
            process.awaits_decision = ipc.post(folder, "stranded", process.pid, {})
        return process.awaits_decision

    def add_to(self, survey: hangs.Survey, occasion: str) -> None:
        """Give the standing of each rank of this namespace its `state`, and log that for the report.

        At a stall the program is not disturbed, and only the ranks that do not wait are logged: if the ranks of a host
        with another launcher time out, that is all that will be known of them.
        """
        if not (ranks := [process for process in survey.here if "world" in process.about]):
            return
        if occasion == "stranded":
            self._wait(_SECONDS_TO_END)  # a rank that has just timed out too is in no collective, and has yet to say so
        logs = self._policy.logs(self._watcher.namespace)
        ended = {log.pid: state for log in logs for state in _endings([log]).values()}
        seen = {process: self._state(process, survey, logs) for process in ranks if process.pid not in ended}
        if occasion != "stalled":
            self._ask(seen)
        for process in ranks:
            survey.here[process]["state"] = state = seen.get(process) or ended[process.pid]
            if process in seen and (occasion != "stalled" or state["how"] == BUSY):
                self._policy.session.fact({"type": "rank_state", **state})
        for process, standing in survey.here.items():
            owner = process.about["parent"] if process.is_worker else process.pid
            standing["of_rank"] = next((int(rank.about["rank"]) for rank in ranks if rank.pid == owner), None)

    def complete(self, survey: hangs.Survey) -> list[State]:
        """Return the states of a survey's ranks, of those that have ended, and of those that only a dump tells of."""
        if not (seen := [standing["state"] for standing in survey.standings if "state" in standing]):
            return []
        logs, _ = event_log.load_all(self._watcher.attempt)
        joined = [event for log in logs for event in log.events if event["type"] == "rank"]
        states = _endings(logs) | {state["rank"]: state for state in seen}
        prefixes = dict.fromkeys(prefix for event in joined for prefix in event.get("dumps", ()))
        began = self._policy.session.started
        after = max(began, time.time() - _OLDEST_DUMP_SECONDS)
        for rank in range(world := max((event["world"] for event in joined), default=len(states))):
            state = states.setdefault(rank, {"rank": rank, "how": UNSEEN})
            if state["how"] != "finished" and not state.get("collectives"):
                state["collectives"] = flight_recorder.read_file(prefixes, rank, after, began)
        return [state | {"world": world} for state in states.values() if state["how"] != UNSEEN or state["collectives"]]

    def _state(self, process: Process, survey: hangs.Survey, logs: list[event_log.Log]) -> State:
        stacks, crash = survey.stacks[process], process.log.crash()
        if crash is not None and _is_ended_by_peer(crash):
            how = STRANDED
        elif hangs.is_in_collective(stacks) or stacks.waits_in(*_IN_A_COLLECTIVE):
            how = WAITING
        else:
            how = ON_DEVICE if hangs.waits_for_device(stacks) else BUSY if stacks.frames or stacks.native else SILENT
        finding = Finding("FF0907", "hang", "", "", "observed", survey.here[process]["step"], pid=process.pid)
        finding.location, finding.stack = stacks.place.location, stacks.place.stack
        finding.host, finding.namespace = process.about.get("host"), process.namespace
        state = {"rank": int(process.about["rank"]), "pid": process.pid, "how": how, "work": _work(logs, process)}
        state["fault"] = serialize(finding, self._policy.session.started, _STATE_BYTES)
        state["timed_out"] = bool(crash and _TIMED_OUT.search(crash.reason))
        if process.awaits_decision and how != STRANDED:
            thread = Stacks.of(crash)
            state["aborted"] = str(thread.place) or (thread.own and thread.own["function"]) or "native code"
        return state

    def _ask(self, states: dict[Process, State]) -> None:
        """Add what each rank says of its collectives and batches, if it can answer."""
        folder, give_up = self._watcher.folder, time.monotonic() + _SECONDS_TO_ANSWER
        for process in states:
            ipc.take(folder, "progress", process.pid)  # an answer that came too late for an earlier survey
        asked = [process for process in states if ipc.wake(folder, process.pid)]
        while asked and time.monotonic() < give_up:
            self._policy.pause()
            for process in list(asked):
                if (answer := ipc.take(folder, "progress", process.pid)) is not None:
                    states[process] |= answer
                    asked.remove(process)

    def _stands_still(self, process: Process) -> bool:
        """Return whether a rank that is held in its signal handler makes no progress on its other threads either."""

        def progress() -> object:
            return process.log.progress, _work(self._policy.logs(self._watcher.namespace), process)

        before = progress()
        self._wait(_SECONDS_TO_MOVE)
        return progress() == before

    def _wait(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self._policy.pause()


def explain(states: list[State], occasion: str) -> Explanation | None:
    """Return what the states show, if that is a fault to record now. The report explains other failed collectives."""
    by_rank = {state["rank"]: state for state in states}
    explanation = collectives.explain(by_rank, states[0]["world"]) if states else None
    if explanation is None or occasion == "hung":
        return explanation
    waiting = collectives.waiting_ranks(by_rank) - set(explanation.ranks if explanation.is_absent else ())
    aborted = [rank for rank in sorted(waiting) if by_rank[rank].get("aborted")]
    if aborted and explanation.message.key != "ranks.unfinished":  # or the abort itself may be why it did not finish
        explanation.aborted = aborted[0]
        explanation.notes.append(Message("ranks.abort", rank=aborted[0], where=by_rank[aborted[0]]["aborted"]).cause)
        return explanation
    return explanation if explanation.is_absent and any(state.get("timed_out") for state in states) else None


def _is_ended_by_peer(evidence: Evidence) -> bool:
    return evidence.signal == signal.SIGABRT and any(it.search(evidence.reason) for it in (_TIMED_OUT, _PEER_IS_GONE))


def _may_be_watchdog(process: Process) -> bool:
    """Return whether another thread than the main one has aborted the process, with no reason of its own."""
    evidence = process.log.crash()
    if evidence is None or evidence.thread == process.pid:
        return False
    return evidence.reason_code == "abort" or bool(_WRONG_SIZE.search(evidence.reason))


def _work(logs: list[event_log.Log], process: Process) -> int:
    return sum(log.steps + log.calls for log in logs if log.pid == process.pid)


def _endings(logs: list[event_log.Log]) -> dict[int, State]:
    """Return how each rank has left its process group, unless it has joined another since."""
    events = [event for log in logs for event in log.events if event["type"] in ("rank", "rank_end")]
    latest = {event["rank"]: event for event in sorted(events, key=lambda event: event["time"])}
    return {rank: event for rank, event in latest.items() if event["type"] == "rank_end"}
