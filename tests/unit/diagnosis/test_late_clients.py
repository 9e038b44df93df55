"""What the server says of a client that had not answered by the limit."""

import pytest

from firstfault._diagnosis.federation import causes
from firstfault._store.rounds import Round, Turn


@pytest.mark.parametrize(
    ("simulated", "ran", "words"),
    [
        (True, 0.0, "had been running for 0.0 s"),
        (True, None, "was still queued for a worker of the simulation"),
        (False, None, "had been asked 30.2 s before, and had not answered"),
    ],
)
def test_the_cause_says_how_far_the_client_got(simulated, ran, words):
    turn = Turn("8125", "3", status="late", seconds=30.21, ran=ran)
    round = Round(0, 2, "train", simulated=simulated, limit=30.0, setting="the ttl", turns={turn.node: turn})
    finding = causes.absent(round, [turn])
    assert finding.cause == f"Client 3 {words} when the server stopped waiting, at its limit of 30 s."
    assert finding.fix.startswith("Raise the limit, which is the ttl,")
    assert (finding.code, finding.kind, finding.phase, finding.node) == ("FF1106", "dropped", None, "8125")
