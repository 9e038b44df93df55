"""Stored files are checked against the model once, and our own bugs are never blamed on them."""

import json
from pathlib import Path

import msgspec
import pytest
from stored_runs import write_log

from firstfault._base.findings import stored_fields
from firstfault._cli import main
from firstfault._report import federation, formats, loading, model
from firstfault._report.compare import render
from firstfault._report.formats import text
from firstfault._report.share import page
from firstfault._store import event_log


def test_a_fault_has_every_field_of_a_finding():
    fields = {field.name for field in stored_fields()}
    assert set(model.FaultEntry.__annotations__) == fields | {"source", "written_names"}


def test_an_old_run_gains_the_later_fields(hosts):
    report, damage = loading.salvage(*hosts)
    assert (damage, report["fault"]["ended_by_program"], report["fault"]["ranks"]) == ([], False, None)
    assert msgspec.convert(report, model.Report).keys() == report.keys()


@pytest.mark.parametrize(
    ("pattern", "old", "new", "field"),
    [
        ("run.json", '"policy": "stop"', '"policy": 4', "$.policy"),
        ("run.json", '"SIGTERM"', "[]", "$.exit.signal"),
        ("run.json", '"started"', '"begun"', "`started`"),
        ("*.ffrec", '"line": 37', '"line": "37"', "$.fault.location.line"),
        ("*.ffrec", '"kind": "dropped"', '"kind": "lost"', "$.fault.kind"),
        ("*.ffrec", '"cause"', '"reason"', "`cause`"),
        ("*.jsonl", '"asked":2', '"asked":"two"', "$.asked"),
        ("*.jsonl", '"seconds":76.525', '"seconds":"long"', "$.clients[0].seconds"),
    ],
)
def test_the_error_names_the_file_and_the_field(hosts, capsys, pattern, old, new, field):
    (path,) = Path("server/attempt-1").glob(pattern)
    if path.suffix == ".ffrec":
        write_log(path, [json.dumps(event).replace(old, new) for event in event_log.load(str(path)).events])
    else:
        path.write_text(path.read_text().replace(old, new))
    assert main.main(["report", "server"]) == 2
    error = capsys.readouterr().err
    assert f"{path} is damaged" in error and field in error


@pytest.mark.parametrize(("value", "status"), [('{"later": [1.5]}', 0), ("NaN", 2), ("[" * 500 + "]" * 500, 2)])
def test_a_field_of_a_later_version_passes_if_it_can_be_written_again(hosts, value, status):
    (path,) = Path("server/attempt-1").glob("*.ffrec")
    events = map(json.dumps, event_log.load(str(path)).events)
    write_log(path, [event.replace('"code"', f'"new": {value}, "code"') for event in events] + ['{"type": "new"}'])
    assert main.main(["report", "server", "--format", "json"]) == status


def test_a_line_of_a_ledger_that_is_not_json_is_named(hosts, capsys):
    (path,) = Path("server/attempt-1").glob("*.jsonl")
    path.write_text(path.read_text().replace('"type"', "type", 1))
    assert main.main(["report", "server"]) == 2
    assert f"line 2 of {path} is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "owner", "name"),
    [
        (["report", "server"], text, "closing"),
        (["report", "server"], federation, "TURN_FIELDS"),
        (["share", "server"], page, "sections"),
        (["compare", "server", "site-0"], render, "_headline"),
    ],
)
def test_a_bug_of_ours_is_called_ours_and_not_damage(hosts, monkeypatch, capsys, arguments, owner, name):
    monkeypatch.setattr(owner, name, None)
    with pytest.raises(TypeError):
        main.main(arguments)
    error = capsys.readouterr().err
    assert "firstfault failed: TypeError" in error and "damaged" not in error


def test_a_new_format_is_one_new_file(hosts, tmp_path, monkeypatch, capsys):
    (tmp_path / "terse.py").write_text("def render(report, colour=False): return report['fault']['code']")
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    assert main.main(["report", "server", "--format", "terse"]) == 0
    assert capsys.readouterr().out == "FF1107"
