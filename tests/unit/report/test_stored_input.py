"""Whatever a stored run holds, the commands that read it answer quickly, with no traceback, and run none of it."""

import json
import os
import random
import shutil
import stat
import tarfile
from pathlib import Path

import pytest
from paths import STORED
from support import run

from firstfault import _native
from firstfault._cli import main
from firstfault._store import event_log

READERS = [
    *(["report", "run", "--format", each] for each in ("text", "json", "html", "markdown")),
    ["share", "run", "--out", "shared"],
    *(["compare", "run", "sound", "--format", each] for each in ("text", "html")),
]
ODD = [None, True, -1, 10**400, 1e308, float("nan"), "", "\ud800\0", [], [[]], [None], {}, {"": {}}]
LANES = {
    "fault": _native.LogSection.FAULT,
    "warning": _native.LogSection.WARNING,
    "unwatched": _native.LogSection.WARNING,
}


@pytest.fixture(autouse=True)
def sound(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with tarfile.open(STORED / "ledgers.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    os.rename("server", "sound")
    afresh()


def afresh():
    shutil.rmtree("run", ignore_errors=True)
    shutil.copytree("sound", "run")


def stored(pattern):
    return max(Path("run/attempt-1").glob(pattern), key=lambda path: len(path.read_bytes().replace(b"\0", b"")))


def write_record(path, payloads):
    path.unlink()
    record = _native.EventLogWriter(os.fsencode(path))
    for lane, payload in payloads:
        record.append(lane, payload.encode())


def rewrite(pattern, change):
    """`change` is given the list of the file's JSON values. A record gets the right checksums."""
    path = stored(pattern)
    if path.suffix == ".ffrec":
        events = change(event_log.load(str(path)).events)
        sorts = [str(each.get("type")) if isinstance(each, dict) else "" for each in events]
        lanes = [LANES.get(sort, _native.LogSection.FACT) for sort in sorts]
        write_record(path, zip(lanes, map(json.dumps, events), strict=True))
    else:
        values = change([json.loads(line) for line in path.read_text().splitlines()])
        path.write_text("".join(f"{json.dumps(each)}\n" for each in values))


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated(values, chance):
    holder, key = chance.choice(list(places(values)))
    if chance.random() < 0.2:
        del holder[key]
    else:
        holder[key] = chance.choice(ODD)
    return values


def status_of(arguments, capsys):
    status, (_, said) = main.main(arguments), capsys.readouterr()
    assert status == 0 or (status, said.count("\n")) == (2, 1), said
    return status


@pytest.mark.parametrize("pattern", ["run.json", "*.ffrec", "federation-*.jsonl"])
def test_a_run_with_any_value_changed_is_shown_or_refused(capsys, pattern):
    statuses = set()
    for seed in range(int(os.environ.get("MUTATIONS", 30))):
        afresh()
        rewrite(pattern, lambda values, seed=seed: mutated(values, random.Random(seed)))
        statuses |= {status_of(arguments, capsys) for arguments in READERS}
    assert statuses == {0, 2}


def test_a_shared_report_with_any_value_changed_is_compared_or_refused(capsys):
    statuses, text = set(), (STORED / "share.json").read_text()
    for seed in range(5 * int(os.environ.get("MUTATIONS", 30))):
        Path("share.json").write_text(json.dumps(mutated(json.loads(text), random.Random(seed))))
        statuses.add(status_of(["compare", "share.json", "sound"], capsys))
    assert statuses == {0, 2}


def endless(path):
    path.unlink()
    os.mkfifo(path)


def nested(path):
    if path.suffix == ".ffrec":
        write_record(path, [(_native.LogSection.FAULT, "[" * 200_000)])
    else:
        path.write_text("[" * 200_000 + "\n")


def huge(path):
    path.write_bytes(b"")
    os.truncate(path, 1 << 40)


@pytest.mark.parametrize("harm", [endless, nested, huge])
@pytest.mark.parametrize("pattern", ["run.json", "*.ffrec", "federation-*.jsonl"])
def test_what_is_beyond_a_limit_is_refused_by_name(capsys, pattern, harm):
    harm(path := stored(pattern))
    assert main.main(["report", "run"]) == 2
    assert path.name in capsys.readouterr().err
    assert {status_of(arguments, capsys) for arguments in READERS} <= {0, 2}


def test_a_pipe_in_place_of_a_minor_file_holds_nothing_up(capsys):
    for name in ("lock", "unwatched-1.txt"):
        Path("run/attempt-1", name).unlink(missing_ok=True)
        os.mkfifo(Path("run/attempt-1", name))
    assert {status_of(arguments, capsys) for arguments in READERS} == {0}


def test_nothing_in_a_run_is_executed(capsys):
    """Pickles, modules, templates and shell words, each of which would make the folder `ran`."""
    template = "{{ cycler.__init__.__globals__.os.mkdir('ran') }} $(mkdir ran) __import__('os').mkdir('ran')"
    free_text = ("cause", "fix", "op", "module", "function", "file", "label", "reason", "client", "what", "directory")

    def planted(values):
        for holder, key in places(values):
            if key in free_text and isinstance(holder[key], str):
                holder[key] = template
        return values

    for pattern in ("run.json", "*.ffrec", "federation-*.jsonl"):
        rewrite(pattern, planted)
    shutil.copytree(STORED / "capsule", "run/attempt-1/capsule-1")
    for name in ("capsule-1/objects.pickle", "last-good-1.pt"):
        Path("run/attempt-1", name).write_bytes(b"cos\nmkdir\n(Vran\ntR.")
    for name in ("train.py", "sitecustomize.py", "jinja2.py"):
        Path("run/attempt-1", name).write_text("import os; os.mkdir('ran')")
    assert {status_of(arguments, capsys) for arguments in READERS} == {0}
    assert main.main(["scan", "run"]) in (0, 2, 3)
    assert main.main(["report", "run"]) == 0 and "cycler.__init__" in capsys.readouterr().out
    assert not Path("ran").exists()


def test_nobody_else_can_enter_an_attempt_or_read_the_report(tmp_path):
    (tmp_path / "out").mkdir(0o777)
    crash = "import ctypes, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); ctypes.string_at(0)"
    assert run(crash, cwd=tmp_path, umask=0).status == 3
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out").iterdir()}
    assert modes == {"attempt-1": 0o700, "report.json": 0o600, ".gitignore": 0o600}
