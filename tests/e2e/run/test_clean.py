"""`firstfault clean` deletes old attempts, and nothing else."""

import os
import time

import pytest
from support import FIRSTFAULT, firstfault, script, started

from firstfault._cli import main
from firstfault._store import attempts

pytestmark = pytest.mark.quick


def stored(out, days_ago):
    attempt = attempts.Attempt(out and str(out), ["train.py"], "stop")
    attempt.put("report.json", "{}")
    attempt.finish({"status": 0})
    then = time.time() - days_ago * 86_400
    for entry in os.scandir(attempt.folder):
        os.utime(entry.path, (then, then))
    return os.path.relpath(attempt.folder)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("options", "gone"),
    [
        ([], 2),
        (["--older-than", "50"], 1),
        (["--older-than", "0"], 3),
        (["--older-than", "0", "--keep", "3"], 1),
        (["--older-than", "0", "--keep", "0"], 4),
    ],
)
def test_the_oldest_go_and_a_dry_run_lists_the_same(capsys, options, gone):
    made = [stored(None, days) for days in (90, 40, 20, 1)]
    assert main.main(["clean", "--dry-run", *options]) == 0
    listed = capsys.readouterr().out.splitlines()
    assert listed[:-1] == made[:gone] and all(map(os.path.exists, made))
    assert main.main(["clean", *options]) == 0
    assert capsys.readouterr().out.splitlines() == [line.replace("would delete", "deleted") for line in listed]
    assert [os.path.exists(os.path.dirname(path)) for path in made] == [False] * gone + [True] * (4 - gone)
    assert os.path.lexists("firstfault-runs/latest") == (gone < 4)


def test_nothing_of_the_users_is_deleted(tmp_path):
    stored("out", 90)
    elsewhere = stored(tmp_path / "far/away", 90)
    (tmp_path / "out/attempt-7").mkdir()
    theirs = [tmp_path / name for name in ("out/model.pt", "out/attempt-7/run.json", "far/data.csv")]
    for path in theirs:
        path.write_text('{"loss": 1}')
    (tmp_path / "out/attempt-1/data").symlink_to(tmp_path / "far")
    (tmp_path / "out/attempt-2").symlink_to(tmp_path / elsewhere)
    (tmp_path / "out/other").symlink_to(tmp_path / "far/away")
    assert main.main(["clean", "out", "--older-than", "0", "--keep", "0"]) == 0
    assert not os.path.exists("out/attempt-1")
    assert all(path.exists() for path in theirs) and os.path.exists(f"{elsewhere}/run.json")


def test_a_folder_that_was_cleaned_can_be_used_again(tmp_path):
    stored("out", 90)
    (tmp_path / "out/model.pt").touch()
    assert main.main(["clean", "out", "--keep", "0"]) == 0
    assert os.listdir("out") == ["model.pt"] and stored("out", 0) == "out/attempt-1"


def test_a_run_that_is_going_stays(cwd):
    with started([*FIRSTFAULT, "run", "--out", "out", script("print(flush=True); input()", cwd)], cwd=cwd) as going:
        going.stdout.readline()
        result = firstfault("clean", "out", "--older-than", "0", "--keep", "0", cwd=cwd)
        assert (result.status, result.stdout) == (0, "deleted 0 of 1 attempt, 0.0 MB\n")


@pytest.mark.parametrize("arguments", [["absent"], [".", "--keep", "-1"], [".", "--older-than", "nan"]])
def test_wrong_usage_gets_one_line(capsys, arguments):
    assert (main.main(["clean", *arguments]), capsys.readouterr().err.count("\n")) == (2, 1)
