"""Writes run folders without a framework, for the tests of what reads them."""

import os

from firstfault import _native
from firstfault._base.findings import Finding, Frame
from firstfault._base.settings import Settings
from firstfault._report import live
from firstfault._runtime.session import Session
from firstfault._store.ledger import Ledger
from firstfault._store.serialize import serialize


class Array:
    shape, dtype = (4, 3), "float32"


def write_log(path, payloads):
    """Replace an event log with one of these JSON texts, with the right checksums."""
    path.unlink(missing_ok=True)
    log = _native.EventLogWriter(os.fsencode(path))
    for payload in payloads:
        assert log.append(_native.LogSection.FAULT, payload.encode())


def finding(code, kind="nan", **fields):
    here = Frame("train", __file__, 3, 0, 6)
    return Finding(code, kind, "why", "how", "observed", 2, "forward", "log", location=here, stack=[here], **fields)


def crash():
    process = {"name": "rank 0", "state": "waiting", "location": "a.py:1", "python_stack": ["f"], "native_stack": ["g"]}
    return finding(
        "FF0901",
        "crash",
        signal="SIGSEGV",
        crash_reason="null-pointer",
        native_stack=[{"function": "f", "file": "f.c", "line": 1, "module": "f.so", "offset": 8, "runtime": False}],
        worker={"id": 0, "seed": 1},
        memory={"history": [{"seconds_before": 1.5, "bytes": 9}], "limit": 99, "oom_kills": 0},
        processes=[process, process],
        operands=[{"name": "x", "dtype": "float32", "shape": [2], "nan": 1, "inf": 0, "min": 0.5, "max": "inf"}],
    )


def write_everything(out, private=False):
    """Record a run with an event of every type, and a fault with the fields of a crash, a hang and a NaN."""
    settings = Settings("skip", ignore=["FF0107"], private=private)
    attempt = live.begin(out, ["train.py"], settings)
    session, steps = Session(attempt.folder, settings), _native.History()
    session.record("torch").steps = 20
    session.metadata.attach(steps, ["head.weight"], [Array])
    session.metadata.inputs([Array])
    session.metadata.dataset("Reviews", 60)
    session.fault(crash(), fatal=True)
    session.skipped(finding("FF0101"))
    session.finding(finding("FF0102", module="head", sample=3))
    session.ignores(finding("FF0107"))
    session.unwatched("a step", "pmap", framework="jax")
    session.saved("checkpoint", session.folder / "last-good.pt", ["load()"])
    session.fact({"type": "rank", "rank": 0, "world": 2})
    session.fact({"type": "rank_end", "rank": 0, "how": "finished", "steps": 20})
    _write_rounds(Ledger(attempt.folder))
    attempt.finish({"status": 3})
    attempt.publish(attempt.gather()[0])
    attempt.close()


def _write_rounds(ledger):
    origin = serialize(finding("FF0103"), float("inf"))
    for number, status in enumerate(("answered", "late"), 1):
        who = {"node": "1", "client": "north", "message": f"message-{number}"}
        turn = {**who, "status": status, "seconds": 2.5, "ran": 2.0, "weight": 9, "update": {"norm": 1.5}}
        heading = {"serial": number, "round": number, "stage": "train", "limit": 2.5, "asked": 1, "answered": 1}
        ledger.write({"type": "round", **heading, "outcome": "aggregated", "result": {"norm": 1.5}, "clients": [turn]})
        ledger.write({"type": "visit", **who, "round": number, "stage": "train", "steps": 0})
        ledger.write(
            {"type": "farewell", "seconds": 2.0, "inputs": ["float32 [?, 3]"], "sent": "NaN", "origin": origin}
        )
    ledger.write({"type": "server", "state": "finished"})
