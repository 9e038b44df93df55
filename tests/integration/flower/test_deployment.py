"""A real SuperLink and two SuperNodes, each under a `firstfault run` of its own."""

import json
import sys
from pathlib import Path

from federating import copy_example, isolated, statuses, training
from support import firstfault, read_report


def test_three_hosts_give_one_fault_and_the_server_learns_nothing_of_the_data(tmp_path):
    result = isolated(sys.executable, Path(__file__).with_name("deploy.py"), cwd=copy_example(tmp_path))
    assert result.status == 0, result.stderr[-4000:]
    server, healthy, faulty = (read_report(tmp_path / name) for name in ("server", "site-0", "site-1"))

    assert (healthy["verdict"], healthy["federation"]["messages"]) == ("healthy", 2)
    assert (faulty["fault"]["op"], faulty["fault"]["round"], faulty["fault"]["sample"]) == ("sqrt", 2, 7)
    node = faulty["fault"]["node"]
    assert (server["fault"]["code"], server["fault"]["round"], server["fault"]["client"]) == ("FF1107", 2, node)
    assert sorted(statuses(training(server)[1]).values()) == ["answered", "stopped"]
    stored = b"".join(path.read_bytes() for path in (tmp_path / "server").rglob("*") if path.is_file())
    stored += (tmp_path / "server.log").read_bytes()
    assert b"FF0103" in stored
    assert b"TensorDataset" not in stored
    assert faulty["fault"]["cause"].encode() not in stored

    merged = json.loads(firstfault("report", "site-0", "server", "site-1", "--format", "json", cwd=tmp_path).stdout)
    fault = merged["fault"]
    assert (fault["code"], fault["round"], fault["client"], fault["sample"]) == ("FF0103", 2, node, 7)
    assert "1 of the 2 clients answered in round 2" in fault["notes"]
    assert (merged["stopped"], merged["stopped_by"], merged["run"]["folder"]) == (True, None, "server")
    assert "firstfault replay site-1" in firstfault("report", "server", "site-1", cwd=tmp_path).stdout
    assert not any("changed" in note for note in fault["notes"])
    assert [host["folder"] for host in merged["hosts"]] == ["site-0", "server", "site-1"]
    assert all(turn["ran"] < turn["seconds"] for turn in training(merged)[0]["clients"])
