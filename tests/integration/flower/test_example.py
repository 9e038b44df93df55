"""The app in examples/flower, simulated on Ray, with each of its troubles."""

import sys

import pytest
from federating import EXAMPLE, accuracy, copy_example, isolated, needs_flower, statuses, training, watched
from support import firstfault, line_of

pytestmark = needs_flower


def simulate(folder, *settings, options=()):
    return watched(*options, "simulate.py", *settings, cwd=copy_example(folder))


def place(file, fragment):
    return f"digits/{file}", line_of(EXAMPLE / "digits" / file, fragment)


def located(fault):
    return fault["location"]["file"], fault["location"]["line"]


def test_every_client_outlasts_the_timeout(tmp_path):
    result = simulate(tmp_path, "trouble=all-slow", "timeout=2", "rounds=2")
    fault = result.fault
    assert (result.status, fault["code"], fault["kind"], fault["round"]) == (3, "FF1106", "dropped", 1)
    assert "limit of 2 s" in fault["cause"]
    assert "timeout of Strategy.start" in fault["fix"]
    assert "none of the 2 clients answered, so round 1 had nothing to aggregate" in fault["notes"]
    assert located(fault) == place("server_app.py", "strategy.start(")
    assert statuses(training(result.report)[0]) == {"0": "late", "1": "late"}
    assert "final accuracy" not in result.stdout


def test_one_client_outlasts_the_timeout(tmp_path):
    result = simulate(tmp_path, "trouble=some-slow", "clients=3", "timeout=8", "rounds=2")
    fault = result.fault
    assert (result.status, fault["code"], fault["round"], fault["client"]) == (3, "FF1106", 2, "1")
    round = training(result.report)[1]
    assert statuses(round) == {"0": "answered", "1": "late", "2": "answered"}
    (late,) = [turn for turn in round["clients"] if turn["client"] == "1"]
    assert f"had been running for {late['ran']:.1f} s" in fault["cause"]
    assert 0 < late["ran"] <= late["seconds"]
    assert late["seconds"] >= round["limit"] == 8


def test_stock_fedavgm_makes_a_variance_negative(tmp_path):
    result = simulate(tmp_path, "trouble=momentum", "clients=4")
    fault, rounds = result.fault, training(result.report)
    assert (result.status, fault["code"], fault["kind"], fault["phase"]) == (3, "FF1104", "silent", "aggregate")
    assert (fault["tensor"], fault["client"], fault["round"]) == ("norm.running_var", None, len(rounds))
    assert "FedAvgM" in fault["cause"]
    assert [round["outcome"] for round in rounds] == ["aggregated"] * (len(rounds) - 1) + ["invalid"]


def test_one_of_48_clients_sends_nan(tmp_path):
    result = simulate(tmp_path, "trouble=nan", "clients=48", "culprit=17")
    fault = result.fault
    assert (result.status, fault["code"], fault["kind"]) == (3, "FF1101", "nan")
    assert (fault["round"], fault["client"], fault["tensor"]) == (2, "17", "hidden.weight")
    first, second = training(result.report)
    assert (first["asked"], first["answered"], first["result"]["nan"], second["result"]["nan"]) == (48, 48, 0, 5)
    assert {turn["client"]: turn["update"]["nan"] for turn in second["clients"] if turn["update"]["nan"]} == {"17": 5}
    assert all(turn["weight"] == 25 and 0 < turn["ran"] <= turn["seconds"] for turn in first["clients"])
    text = firstfault("report", "out", cwd=tmp_path).stdout
    assert "fault[FF1101]: client 17 sent a bad update in round 2" in text
    assert "rejected: 17" in text


def test_a_death_blames_only_the_client_that_was_running(tmp_path):
    result = simulate(tmp_path, "trouble=death", "clients=12", "culprit=5")
    fault = result.fault
    assert (result.status, fault["code"], fault["round"], fault["client"]) == (3, "FF1108", 2, "5")
    after = statuses(training(result.report)[1])
    assert after.pop("5") == "died"
    assert set(after.values()) <= {"answered", "lost"}
    assert any("never finished" in note for note in fault["notes"])


def test_a_fault_inside_a_client_is_one_fault_with_its_line(tmp_path):
    result = simulate(tmp_path, "trouble=bad-record", "clients=4", "culprit=2")
    fault = result.fault
    assert (result.status, fault["code"], fault["op"], fault["sample"]) == (3, "FF0103", "sqrt", 7)
    assert (fault["round"], fault["client"], located(fault)) == (2, "2", place("task.py", "pixels.sqrt()"))
    assert result.report["stopped_by"] is None
    assert result.stderr.count("fault[") == 1


@pytest.fixture(scope="module")
def clean_accuracy(tmp_path_factory):
    folder = copy_example(tmp_path_factory.mktemp("clean"))
    return accuracy(isolated(sys.executable, "simulate.py", "clients=48", cwd=folder))


@pytest.mark.xdist_group("accuracy")
def test_with_the_guard_a_nan_client_costs_under_a_point(tmp_path, clean_accuracy):
    result = simulate(tmp_path, "trouble=nan", "clients=48", "culprit=17", "guard=true")
    assert (result.status, result.fault["code"], result.fault["round"], result.fault["client"]) == (
        0,
        "FF1101",
        2,
        "17",
    )
    assert len(result.report["warnings"]) == 1
    assert accuracy(result) >= clean_accuracy - 0.01 > 0.85


@pytest.mark.xdist_group("accuracy")
def test_with_the_guard_fedavgm_trains_as_well_as_a_clean_run(tmp_path, clean_accuracy):
    result = simulate(tmp_path, "trouble=momentum", "clients=48", "guard=true")
    assert (result.status, result.report["verdict"], result.report["warnings"]) == (0, "healthy", [])
    assert accuracy(result) >= clean_accuracy - 0.01
