"""Whatever a stored run holds, the commands that read it answer quickly, with no traceback, and run none of it."""

import json
import os
import random
import shutil
import stat
from pathlib import Path

import pytest
from paths import STORED
from stored_runs import write_everything, write_log
from support import run

from firstfault._cli import main
from firstfault._store import event_log

READERS = [
    *(["report", "run", "--format", form] for form in ("text", "json", "html", "markdown")),
    ["share", "run", "--out", "shared"],
    *(["compare", "run", "sound", "--format", form] for form in ("text", "html")),
]
ODD = [None, True, -1, 10**400, 1e308, float("nan"), "", "\ud800\0", [], [[]], [None], {}, {"": {}}]


@pytest.fixture(autouse=True)
def sound(hosts):
    os.rename("server", "sound")
    afresh()


def afresh():
    shutil.rmtree("run", ignore_errors=True)
    shutil.copytree("sound", "run")


def stored(pattern):
    return max(Path("run/attempt-1").glob(pattern), key=lambda path: len(path.read_bytes().replace(b"\0", b"")))


def rewrite(pattern, change):
    """`change` is given the list of the file's JSON values. An event log gets the right checksums."""
    path = stored(pattern)
    if path.suffix == ".ffrec":
        write_log(path, map(json.dumps, change(event_log.load(str(path)).events)))
    else:
        text = path.read_text()
        values = change([json.loads(line) for line in ([text] if path.suffix == ".json" else text.splitlines())])
        path.write_text("".join(f"{json.dumps(value)}\n" for value in values))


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
@pytest.mark.slow
def test_a_run_with_any_value_changed_is_shown_or_refused(capsys, pattern):
    statuses = set()
    for seed in range(int(os.environ.get("MUTATIONS", 30))):
        afresh()
        rewrite(pattern, lambda values, seed=seed: mutated(values, random.Random(seed)))
        statuses |= {status_of(arguments, capsys) for arguments in READERS}
    assert statuses == {0, 2}


@pytest.mark.parametrize(("private", "pattern"), [(False, "*.ffrec"), (False, "*.jsonl"), (True, "share.json")])
@pytest.mark.slow
def test_so_is_a_run_with_every_sort_of_event(capsys, private, pattern):
    shutil.rmtree("sound")
    write_everything("sound", private)
    afresh()
    assert {status_of(arguments, capsys) for arguments in READERS} == {0}
    statuses = set()
    for seed in range(int(os.environ.get("MUTATIONS", 30))):
        afresh()
        rewrite(pattern, lambda values, seed=seed: mutated(values, random.Random(seed)))
        if (status := status_of(READERS[0], capsys)) == 0:
            statuses |= {status_of(arguments, capsys) for arguments in READERS[1:]}
        statuses.add(status)
    assert statuses == {0, 2}


@pytest.mark.slow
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
        write_log(path, ["[" * 200_000])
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
