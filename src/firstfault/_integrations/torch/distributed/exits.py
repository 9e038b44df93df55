"""How each rank ended, so that the report can tell the one that left from those that it left waiting."""

from __future__ import annotations

import os
import re
import time
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from firstfault._base import crash_log
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.crashes import ipc
from firstfault._store.serialize import describe

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.judge import Diagnoser
    from firstfault._integrations.torch.distributed.peers import Peers

_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_PEER_IS_GONE = re.compile(r"closed by (remote )?peer|reset by peer|broken pipe|remote process exited", re.IGNORECASE)
_SECONDS_FOR_LAUNCHER = 20


def examine(judge: Diagnoser, error: BaseException) -> None:
    if judge.peers is not None:
        leave(judge, judge.peers, error)
    elif type(error).__name__ == "SignalException":
        judge.session.fact({"type": "ranks_dismissed"})
    else:
        for pid, status in _statuses(error).items():
            judge.session.fact({"type": "rank_exit", "pid": pid, "status": status})


def leave(judge: Diagnoser, peers: Peers, error: BaseException | None) -> None:
    """Call when the rank gives up its process group, and when it ends."""
    session = judge.session
    how = "stopped" if session.stopped else _how(error)
    if peers.ending not in (None, "finished") or peers.ending == how:
        return
    if how == "stranded" and peers.ending is None and (stop := peers.hearing.stop()) is not None:
        how = "stopped"
        session.fault(stop, fatal=True)
    if how != "stranded" and peers.ending is None:
        peers.rest()
    peers.ending = how
    event: dict[str, Any] = {"type": "rank_end", "rank": peers.rank, "how": how, "steps": judge.context.steps}
    if error is not None and how in ("raised", "stranded"):
        place = Place.of_traceback(error.__traceback__)
        seen = Finding("FF0907", "hang", "", "", "observed", judge.context.steps)
        seen.location, seen.stack, seen.context = place.location, place.stack, place.context
        event |= {"exception": type(error).__name__, "timed_out": bool(_TIMED_OUT.search(str(error)))}
        event["fault"] = describe(seen, session.started, 8192)
    session.fact(event)
    if how == "stranded" and event["timed_out"] and crash_log.is_attended():
        _have_the_others_looked_at()


def _how(error: BaseException | None) -> str:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished"
    text = str(error)
    in_collective = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in text.lower())
    return "stranded" if in_collective and (_TIMED_OUT.search(text) or _PEER_IS_GONE.search(text)) else "raised"


def _have_the_others_looked_at() -> None:
    """Once this process ends, the rank that it waited for is killed, and its stack is lost."""
    ipc.post(crash_log.folder, "stranded", os.getpid(), {})
    give_up = time.monotonic() + _SECONDS_FOR_LAUNCHER
    while ipc.take(crash_log.folder, "verdict", os.getpid()) is None and time.monotonic() < give_up:
        if not crash_log.is_attended():
            return
        time.sleep(0.05)


def _statuses(error: Any) -> dict[int, int]:
    """From what torchrun and torch.multiprocessing raise when a child fails."""
    if type(error).__name__ == "ChildFailedError":
        return {failure.pid: failure.exitcode for failure in error.failures.values()}
    return {error.error_pid: error.exit_code} if type(error).__name__ == "ProcessExitedException" else {}
