"""Federations, as the product's own tracker logs them."""

import itertools

import pytest

import firstfault
from firstfault._diagnosis.federation import causes
from firstfault._diagnosis.federation.tracker import RoundTracker
from firstfault._runtime import process

SETTING = "the timeout of Strategy.start"


@pytest.fixture
def federation(tmp_path, monkeypatch, command):
    """Each round is a list of clients' seconds, or statuses. Every call is another owner, with other node ids."""
    numbers = itertools.count(1)

    def watch(*rounds, limit=3600, norms=None, shared=True):
        out = tmp_path / f"run-{(number := next(numbers))}"
        monkeypatch.setenv("XDG_STATE_HOME", str(out) + "-state")
        with firstfault.watch(out=out, on_fault="warn"):
            tracker = RoundTracker(session := process.current(), "flwr")
            for position, clients in enumerate(rounds, 1):
                round = tracker.open(position, "train")
                round.limit, round.setting, round.outcome = limit, SETTING, "aggregated"
                round.result = norms and {"norm": norms[position - 1]}
                for client, fate in enumerate(clients):
                    turn = tracker.ask(round, f"{number}00{client}")
                    turn.status, turn.seconds = (fate, limit) if isinstance(fate, str) else ("answered", fate)
                    turn.ran = turn.seconds
                tracker.write(round, round.turns.values())
                if absent := round.having("late", "died"):
                    session.fault(causes.absent(round, absent))
                tracker.finish()
        if shared:
            assert command("share", out)[0] == 0
        return out / "share.json" if shared else out

    return watch


@pytest.fixture
def differences(compared):
    """All but the one time that is really measured here, and so depends on the machine."""
    return lambda a, b: [found for found in compared(a, b)["differences"] if "the whole run" not in found["summary"]]


@pytest.mark.parametrize("shared", [True, False])
def test_a_timeout(federation, differences, shared):
    (found,) = differences(federation([40], [38], shared=shared), federation(["late"], ["late"]))
    assert found["summary"] == (
        "round 1: in A the client answered after 40 s; in B it was still training when the server stopped waiting at "
        "3,600 s"
    )
    assert SETTING in found["fix"] and "likely reason" not in found["cause"]


def test_a_lower_limit_is_the_cause_on_either_side(federation, differences):
    found = differences(federation([5, "late", 6], limit=30), federation([5, 41, 6]))[0]
    assert found["cause"] == "The limit in A, 30 s, is less than the 41 s that B needed too."
    assert "in A 1 of 3 clients (" in found["summary"] and "in B all 3 clients answered" in found["summary"]


def test_the_first_round_that_differs_leads(federation, differences):
    found = differences(federation([1, 1], [1, 1], [1, 1]), federation([1, 1], [1, "died"], ["late", 1]))[0]
    assert (found["topic"], found["round"]) == ("clients", 2)
    assert found["summary"].endswith("died") and "memory" in found["fix"]


def test_names_and_jitter_are_no_difference(federation, differences):
    assert differences(federation([40, 3], [41, "late"]), federation([4, 55], ["late", 30])) == []


def test_a_much_slower_round_matters(federation, differences):
    (found,) = differences(federation([40], [42]), federation([2000], [2100]))
    assert (found["matters"], found["summary"]) == (True, "a usual round takes 40 s in A and 2,000 s in B")


def test_full_runs_first_differ_at_a_round_and_not_at_rounding(federation, differences):
    a, b = (federation([1], [1], [1], norms=norms, shared=False) for norms in ([5, 6, 7], [5.000001, 6.5, 9]))
    (found,) = differences(a, b)
    assert (found["topic"], found["round"], found["a"], found["b"]) == ("numbers", 2, 6, 6.5)
