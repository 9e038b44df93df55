"""What `compare` may call the same, and how it treats findings."""

import itertools

import pytest
import torch
from torch import nn

import firstfault
from firstfault._base.findings import Finding
from firstfault._diagnosis.federation.tracker import RoundTracker
from firstfault._runtime import process


@pytest.fixture
def recorded(tmp_path, command):
    numbers = itertools.count()

    def watch(program, *arguments, shared=False):
        torch.manual_seed(0)
        with firstfault.watch(out=(out := tmp_path / f"run-{next(numbers)}")):
            program(*arguments)
        assert not shared or command("share", out)[0] == 0
        return out / "share.json" if shared else out

    return watch


def train(columns=30, finding_at=None):
    model = nn.Linear(columns, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model(torch.ones(4, columns)).sum().backward()
    optimizer.step()
    if finding_at is not None:
        process.current().finding(Finding("FF0107", "nan", "0 / 0.", "Avoid it.", "observed", finding_at, op="div"))


def serve(*columns):
    """Leave the ledger of a round, and of each client's visit."""
    tracker = RoundTracker(process.current(), "flwr")
    round = tracker.open(1, "train")
    for client, count in enumerate(columns):
        tracker.ask(round, str(client), f"message-{client}").end("answered")
        tracker.note("visit", node=str(client), client=str(client), message=f"message-{client}")
        tracker.note("farewell", inputs=[f"float32 [?, {count}]"])
    tracker.write(round, round.turns.values())
    tracker.finish()
    train()


def test_sizes_that_were_only_rounded_are_not_the_same(recorded, compared, command):
    a, b = recorded(train, 30, shared=True), recorded(train, 29, shared=True)
    comparison = compared(a, b)
    assert comparison["alike"] == ["the code", "the versions"]
    assert any("batch's shapes" in line and "power of ten" in line for line in comparison["unknown"])
    assert command("compare", a, b)[1].startswith("No difference was found in what could be compared.")


def test_one_client_with_a_column_less(recorded, compared):
    found = compared(recorded(serve, 30, 30, 30), recorded(serve, 30, 30, 29))["differences"][0]
    assert (found["topic"], found["b"]) == ("inputs", "float32 [?, 29] and float32 [?, 30]")


def test_a_shared_report_says_only_that_the_client_differs(recorded, compared):
    a, b = recorded(serve, 30, 30, 30, shared=True), recorded(serve, 30, 30, 29, shared=True)
    assert "has another shape or type than the other clients'" in compared(a, b)["differences"][0]["summary"]
    assert "29]" not in b.read_text()


@pytest.mark.parametrize("shared", [False, True])
def test_findings(recorded, compared, shared):
    healthy, early, again, late = (recorded(train, 30, at, shared=shared) for at in (None, 3, 3, 7))
    found = compared(healthy, early)["differences"]
    assert [one["topic"] for one in found if one["matters"]] == ["outcome", "findings"]
    assert found[0]["summary"] == "A is healthy; B is suspect, with FF0107"
    assert compared(early, again)["same"]
    moved = compared(early, late)["differences"][0]["summary"]
    assert moved == "both have the finding FF0107, and its step is 3 in A and 7 in B"
