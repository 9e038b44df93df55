"""One report of the folders of several hosts."""

import json

import clusters
import support


def test_the_rank_that_knows_the_origin_leads_a_merged_report_whenever_it_spoke(tmp_path):
    hosts = clusters.generate(tmp_path, 16, 8, origin=5)
    merged = json.loads(support.firstfault("report", *hosts, "--format", "json", cwd=tmp_path).stdout)
    assert (merged["fault"]["rank"], merged["fault"]["op"], merged["stopped_by"]) == (5, "log", None)
    assert (len(merged["hosts"]), merged["coverage"]["processes"]) == (16, 128)
    assert len(support.firstfault("report", *hosts, cwd=tmp_path).stdout.splitlines()) < 40


def test_a_host_that_heard_only_the_echo_blames_no_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    other, _ = clusters.generate(tmp_path, 2, 2, origin=0)
    alone = json.loads(support.firstfault("report", other, "--format", "json", cwd=tmp_path).stdout)
    assert (alone["fault"]["code"], alone["fault"]["rank"]) == ("FF0002", None)
