"""A run of the first release, which stored only sentences, is shared as that release shared it."""

import json
from pathlib import Path

import pytest
from paths import STORED
from stored_runs import write_log

from firstfault import load_shared
from firstfault._cli import main
from firstfault._report import formats, loading
from firstfault._report.share import store, vocabulary
from firstfault._store import event_log

ATTEMPT = Path("server/attempt-1")
CRASHES = {
    "use of a null pointer (address 0x8)": "use of a null pointer",
    "floating-point overflow, with traps enabled": "floating-point overflow",
    "a mapped file is cut short: byte 9 of a.bin was needed": "a mapped file is cut short",
    "the signal was sent by process 12": "another process sent the signal",
    "Assertion `x' failed": "a native assertion failed",
    "free(): invalid pointer": None,
}
GAPS = {
    "torch from step 3 on (firstfault failed: KeyError: 1)": "torch: firstfault itself failed there",
    "crashes and hangs (firstfault failed: OSError: 1)": "firstfault itself failed there",
    "jax 0.4 (its adapter is for version 0.10 and later)": "jax: a version that has no adapter",
    "keras in /bin/python, which cannot load this firstfault (x)": "keras: an interpreter could not load firstfault",
    "jax after step 4 (an ignored fault reached the weights)": "jax: the steps after an ignored fault",
    "crashes and hangs after the run's folder was deleted": "what was lost when the run's folder was deleted",
    "a jitted step whose arrays span several hosts": "a step whose arrays span several hosts",
    "a nested run, which is recorded in /home/ann/out": "a nested run",
    "the steps that a CUDA graph replays": "a part that only the full report names",
}


@pytest.fixture
def shared(hosts):
    """Give a function that changes the server's fault, adds events, and returns the shared report."""

    def share(*events, **fields):
        (path,) = ATTEMPT.glob("*.ffrec")
        fault, *others = event_log.load(str(path)).events
        fault["fault"] |= fields
        write_log(path, map(json.dumps, [fault, *others, *events]))
        return store.build(loading.load("server"))

    return share


@pytest.mark.parametrize("reason", CRASHES)
def test_the_reason_for_a_crash(shared, reason):
    cause = f"DataLoader worker 0 (pid 7) got SIGSEGV: {reason}."
    assert shared(code="FF0901", kind="crash", cause=cause)["fault"]["crash"] == CRASHES[reason]


def test_every_reason_that_may_be_shared_is_recognised(shared):
    reworded = {"sent", "assertion"}  # the test above has these
    for words in (words for code, words in vocabulary.CRASHES.items() if code not in reworded):
        assert shared(code="FF0901", kind="crash", cause=f"It got SIGBUS: {words}.")["fault"]["crash"] == words


def test_the_limit_of_a_hang_and_a_sample_that_was_cleared(shared):
    test = "5 of Bones was in flight, but alone it failed 0 of 3 times, so the hang does not depend on this record"
    fault = shared(code="FF0904", kind="hang", cause="Nothing has moved for 2.5 s: a is busy.", sample_test=test)[
        "fault"
    ]
    assert (fault["limit"], fault["setting"], fault["record_cleared"]) == (2.5, "--hang-after", True)


@pytest.mark.parametrize(("raised", "exception"), [("KeyError: 'age'", "KeyError"), ("WardError: 7", None)])
def test_what_a_client_raised(shared, raised, exception):
    assert shared(cause=f"Client 3 raised {raised}")["fault"]["exception"] == exception


@pytest.mark.parametrize("where", ["event log", "note", "run.json"])
def test_what_was_not_watched(shared, where):
    events = [{"type": "unwatched", "what": what} for what in GAPS if where == "event log"]
    if where == "note":
        (ATTEMPT / "unwatched-1.txt").write_text("\n".join(GAPS))
    if where == "run.json":
        info = json.loads((ATTEMPT / "run.json").read_text())
        (ATTEMPT / "run.json").write_text(json.dumps({**info, "unwatched": list(GAPS)}))
    assert shared(*events)["coverage"]["unwatched"] == list(GAPS.values())
    assert loading.load("server")["coverage"]["unwatched"] == list(GAPS)


def test_the_sentences_of_a_newer_run_are_not_read(shared):
    info = json.loads((ATTEMPT / "run.json").read_text())
    (ATTEMPT / "run.json").write_text(json.dumps({**info, "gaps": {}}))
    assert shared(code="FF0901", kind="crash", cause="It got SIGSEGV: stack overflow.")["fault"]["crash"] is None


def holds(new, old):
    """Return whether every value of `old` is in `new`, in the same place."""
    if isinstance(old, dict):
        return all(holds(new[name], value) for name, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def test_a_shared_report_loses_nothing():
    stored = json.loads((STORED / "share.json").read_text())
    assert holds(load_shared(STORED / "share.json"), stored)


@pytest.mark.parametrize("form", main.public_modules(formats))
def test_a_private_run_opens_in_every_format(hosts, capsys, form):
    info = json.loads((ATTEMPT / "run.json").read_text())
    info |= {"private": True, "command": [], "directory": "", "counts": {"steps": 7, "model_calls": 7, "ignored": 0}}
    (attempt := Path("private/attempt-1")).mkdir(parents=True)
    (attempt / "run.json").write_text(json.dumps(info))
    (attempt / "share.json").write_bytes((STORED / "share.json").read_bytes())
    assert main.main(["report", "private", "--format", form]) == 0
    assert "FF1106" in capsys.readouterr().out
    assert main.main(["share", "private", "--out", "sent"]) == 0
    assert load_shared("sent") == load_shared(STORED / "share.json")
