"""Stored ledgers. ledgers.tar.gz holds the three folders of a real deployment, which every later version must open."""

import json
import tarfile

import pytest
from paths import STORED
from support import firstfault

from firstfault._base.settings import Settings
from firstfault._diagnosis.federation.tracker import RoundTracker
from firstfault._report.federation import Federation
from firstfault._runtime.session import Session
from firstfault._store import ledger

HOSTS = ("server", "site-0", "site-1")


@pytest.fixture
def hosts(tmp_path):
    with tarfile.open(STORED / "ledgers.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def merged(folder, *names):
    result = firstfault("report", *names, "--format", "json", cwd=folder)
    assert result.status == 0, result.stderr
    return json.loads(result.stdout)


def servers_ledger(folder):
    (path,) = folder.glob("server/attempt-1/federation-*.jsonl")
    return path


@pytest.mark.parametrize("names", [HOSTS, HOSTS[::-1], (*HOSTS, "./server")])
def test_the_sample_opens_in_any_order(hosts, names):
    report = merged(hosts, *names)
    assert (report["fault"]["op"], report["fault"]["round"], report["stopped_by"]) == ("sqrt", 2, None)
    assert [(round["asked"], round["answered"]) for round in report["federation"]["rounds"]] == [(2, 2), (2, 1)]
    assert (len(report["hosts"]), report["run"]["folder"], report["federation"]["messages"]) == (3, "server", 4)


def test_a_line_cut_short_by_a_death_is_ignored(hosts):
    before = merged(hosts, "server")
    with servers_ledger(hosts).open("a") as file:
        file.write('{"type":"rou')
    assert merged(hosts, "server") == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":1', '"format":2', "has format 2"),
        ('"type":"round"', '"type":round', "is damaged"),
        ('"clients":[', '"clients":[3,', "is damaged"),
        ('"asked":2', '"asked":"two"', "is damaged"),
        ('"status":"answered"', '"status":[]', "is damaged"),
    ],
)
def test_damage_gets_one_line_and_the_fault_is_still_shown(hosts, old, new, message):
    path = servers_ledger(hosts)
    path.write_text(path.read_text().replace(old, new))
    result = firstfault("report", *HOSTS, cwd=hosts)
    assert (result.status, result.stderr.count("\n"), "FF0103" in result.stdout) == (2, 1, True)
    assert message in result.stderr


def test_a_clients_name_stays_text(hosts):
    path = servers_ledger(hosts)
    path.write_text(path.read_text().replace('"client":"', '"client":"\\u001b[2J'))
    assert "\x1b" not in firstfault("report", "server", cwd=hosts).stdout


def test_a_long_run_keeps_its_counts_and_its_troubles_in_bounded_room(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "ROUTINE_BYTES", 20_000)
    tracker = RoundTracker(Session(str(tmp_path), Settings()), "flwr")
    for number in range(1, 51):
        round = tracker.open(number, "train")
        for node in range(100):
            tracker.ask(round, str(node)).end("late" if node == 7 else "answered")
        tracker.write(round, round.turns.values())
    tracker.finish()
    (path,) = tmp_path.glob("federation-*")
    last = Federation([[str(path)]], []).summary()["rounds"][-1]
    assert (last["round"], last["answered"], [turn["client"] for turn in last["clients"]]) == (50, 99, ["7"])
    assert path.stat().st_size < 45_000
