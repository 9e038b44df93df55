"""Logs how each rank ended, so that the report can tell the one that left from those that it left waiting."""

from __future__ import annotations

import os
import re
import time
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from firstfault._base import crash_log, debug
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.crashes import ipc
from firstfault._store.serialize import serialize

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.diagnoser import Diagnoser
    from firstfault._integrations.torch.distributed.peers import Peers
    from firstfault._runtime.session import Session

_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_PEER_IS_GONE = re.compile(r"closed by (remote )?peer|reset by peer|broken pipe|remote process exited", re.IGNORECASE)
_SECONDS_FOR_LAUNCHER = 20


def examine_launcher(session: Session, error: Any) -> None:
    """Log what an exception of torchrun or torch.multiprocessing says of their ranks."""
    if (kind := type(error).__name__) == "SignalException":
        session.fact({"type": "ranks_dismissed"})
    elif kind == "ProcessExitedException":
        session.fact({"type": "rank_exit", "pid": error.error_pid, "status": error.exit_code})
    elif kind == "ChildFailedError":
        for failure in error.failures.values():
            session.fact({"type": "rank_exit", "pid": failure.pid, "status": failure.exitcode})


def leave(diagnoser: Diagnoser, peers: Peers, error: BaseException | None) -> None:
    """Log how this rank ends, when it gives up its process group and when it exits."""
    session = diagnoser.session
    how = "stopped" if session.stopped else how_it_ends(error)
    if peers.ending not in (None, "finished") or peers.ending == how:
        return
    if how == "stranded" and peers.ending is None and (stop := peers.exchange.stop()) is not None:
        how = "stopped"
        session.fault(stop, fatal=True)
    if how != "stranded" and peers.ending is None:
        peers.close()
    peers.ending = how
    event: dict[str, Any] = {"type": "rank_end", "rank": peers.rank, "how": how, "steps": diagnoser.context.steps}
    if how == "finished":
        event |= peers.progress.describe(None)
    if error is not None and how in ("raised", "stranded"):
        place = Place.of_traceback(error.__traceback__)
        seen = Finding("FF0907", "hang", "", "", "observed", diagnoser.context.steps)
        seen.location, seen.stack, seen.context = place.location, place.stack, place.context
        event |= {"exception": type(error).__name__, "timed_out": bool(_TIMED_OUT.search(str(error)))}
        event["fault"] = serialize(seen, session.started, 8192)
        with debug.tolerate():  # the device may have failed
            event |= peers.progress.describe(place) if how == "stranded" else {}
    session.fact(event)
    if how == "stranded" and crash_log.is_attended():
        _report_stranded()


def how_it_ends(error: BaseException | None) -> str:
    """Return "finished", "raised", or "stranded" if a collective failed because another rank did not take part."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished"
    text = str(error)
    in_collective = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in text.lower())
    return "stranded" if in_collective and (_TIMED_OUT.search(text) or _PEER_IS_GONE.search(text)) else "raised"


def _report_stranded() -> None:
    """Have the launcher read the other ranks' stacks. Once this process ends, they are killed."""
    ipc.post(crash_log.folder, "stranded", os.getpid(), {})
    give_up = time.monotonic() + _SECONDS_FOR_LAUNCHER
    while ipc.take(crash_log.folder, ipc.DECISION, os.getpid()) is None and time.monotonic() < give_up:
        if not crash_log.is_attended():
            return
        time.sleep(0.05)
