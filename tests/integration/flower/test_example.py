"""The app in examples/flower, with the troubles that its server can see, in one shared simulation of 48 clients."""

import contextlib
import re
import sys
from types import SimpleNamespace

import pytest
import support
import tomllib
from federating import EXAMPLE, statuses, training
from integration.flower.apps import working_batch_norm

import firstfault

sys.path.append(str(EXAMPLE))
from digits import client_app, server_app

DEFAULTS = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]


@pytest.fixture(scope="module")
def grid(simulation):
    with simulation(client_app.app, 48, workers=2) as grid:
        yield grid


@pytest.fixture(scope="module")
def nodes(grid, tmp_path_factory):
    """Return the node ids in the order of their partitions, which a watched round reveals."""
    with firstfault.watch(out=tmp_path_factory.mktemp("nodes")) as block:
        server_app.serve(grid, DEFAULTS | {"clients": 48, "rounds": 1})
    turns = sorted(training(block.report)[0]["clients"], key=lambda turn: int(turn["client"]))
    return [int(turn["node"]) for turn in turns]


@pytest.fixture
def serve(grid, nodes, tmp_path, monkeypatch, capsys):
    """Return a function that watches the example's server, with the first `clients` of the nodes."""

    def serve(clients, **settings):
        monkeypatch.chdir(EXAMPLE)
        monkeypatch.setattr(grid, "get_node_ids", lambda: nodes[:clients])
        block = firstfault.watch(out=tmp_path / "out")
        with contextlib.suppress(firstfault.Fault), block:
            server_app.serve(grid, DEFAULTS | {"clients": clients, **settings})
        # A late client keeps its worker, which the next test needs.
        turns = [turn for round in training(block.report) for turn in round["clients"]]
        for message in (turn["message"] for turn in turns if turn["status"] == "late"):
            support.wait_until(lambda message=message: grid.pull_messages([message]))
        accuracy = re.search(r"final accuracy (.*)", capsys.readouterr().out)
        return SimpleNamespace(
            report=block.report, fault=block.report["fault"], accuracy=accuracy and float(accuracy[1])
        )

    return serve


def test_stock_fedavgm_makes_a_variance_negative(serve):
    with working_batch_norm():
        result = serve(4, trouble="momentum")
    fault, rounds = result.fault, training(result.report)
    assert (result.accuracy, fault["code"], fault["kind"], fault["phase"]) == (None, "FF1104", "silent", "aggregate")
    assert (fault["tensor"], fault["client"], fault["round"]) == ("norm.running_var", None, len(rounds))
    assert "FedAvgM" in fault["cause"]
    assert [round["outcome"] for round in rounds] == ["aggregated"] * (len(rounds) - 1) + ["invalid"]


def test_one_of_48_clients_sends_nan(serve, tmp_path):
    result = serve(48, trouble="nan", culprit=17)
    fault = result.fault
    assert (result.report["stopped"], fault["code"], fault["kind"]) == (True, "FF1101", "nan")
    assert (fault["round"], fault["client"], fault["tensor"]) == (2, "17", "hidden.weight")
    first, second = training(result.report)
    assert (first["asked"], first["answered"], first["result"]["nan"], second["result"]["nan"]) == (48, 48, 0, 5)
    assert {turn["client"]: turn["update"]["nan"] for turn in second["clients"] if turn["update"]["nan"]} == {"17": 5}
    assert all(turn["weight"] == 25 and 0 < turn["ran"] <= turn["seconds"] for turn in first["clients"])
    text = support.firstfault("report", "out", cwd=tmp_path).stdout
    assert "fault[FF1101]: client 17 sent a bad update in round 2" in text
    assert "rejected: 17" in text


def test_with_the_guard_a_nan_client_or_momentum_costs_under_a_point(grid, nodes, serve, capsys, monkeypatch):
    def in_order(messages, timeout):  # else the order of the replies would move the accuracy
        replies = type(grid).send_and_receive(grid, messages, timeout=timeout)
        return sorted(replies, key=lambda reply: nodes.index(reply.metadata.src_node_id))

    monkeypatch.setattr(grid, "send_and_receive", in_order)
    server_app.serve(grid, DEFAULTS | {"clients": 48})
    clean = float(capsys.readouterr().out.split()[-1])

    result = serve(48, trouble="nan", culprit=17, guard=True)
    fault = result.fault
    assert (result.report["stopped"], fault["code"], fault["round"], fault["client"]) == (False, "FF1101", 2, "17")
    assert len(result.report["warnings"]) == 1
    assert result.accuracy >= clean - 0.01 > 0.85

    result = serve(48, trouble="momentum", guard=True)
    assert (result.report["verdict"], result.report["warnings"]) == ("healthy", [])
    assert result.accuracy >= clean - 0.01


def test_one_client_outlasts_the_timeout(serve):
    result = serve(3, trouble="some-slow", timeout=2, rounds=2)
    fault = result.fault
    assert (result.report["stopped"], fault["code"], fault["round"], fault["client"]) == (True, "FF1106", 2, "1")
    round = training(result.report)[1]
    assert statuses(round) == {"0": "answered", "1": "late", "2": "answered"}
    (late,) = [turn for turn in round["clients"] if turn["client"] == "1"]
    assert f"had been running for {late['ran']:.1f} s" in fault["cause"]
    assert 0 < late["ran"] <= late["seconds"]
    assert late["seconds"] >= round["limit"] == 2


def test_every_client_outlasts_the_timeout(serve):
    result = serve(2, trouble="all-slow", timeout=1, rounds=2)
    fault = result.fault
    assert (result.accuracy, fault["code"], fault["kind"], fault["round"]) == (None, "FF1106", "dropped", 1)
    assert "limit of 1 s" in fault["cause"]
    assert "timeout of Strategy.start" in fault["fix"]
    assert "none of the 2 clients answered, so round 1 had nothing to aggregate" in fault["notes"]
    line = support.line_of(EXAMPLE / "digits/server_app.py", "strategy.start(")
    assert (fault["location"]["file"], fault["location"]["line"]) == ("digits/server_app.py", line)
    assert statuses(training(result.report)[0]) == {"0": "late", "1": "late"}
