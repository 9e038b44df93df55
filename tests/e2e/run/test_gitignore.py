"""`git add .` takes the user's files from a run folder, and none of ours."""

import subprocess

import pytest
import support

import firstfault
from firstfault._cli import main

pytestmark = pytest.mark.quick


@pytest.fixture
def git(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"):
        monkeypatch.setenv(name, "/dev/null")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    return lambda *words: subprocess.run(["git", *words], check=True, capture_output=True, text=True).stdout


def added(git):
    git("add", ".")
    return set(git("ls-files").splitlines())


def record(out):
    with firstfault.watch(out=out) as watch:
        pass
    assert (watch.folder / "report.json").exists()
    (max(watch.folder.glob("attempt-*")) / "last-good-1.pt").write_text("weights")


@pytest.mark.parametrize("has_rules", [False, True])
@pytest.mark.parametrize("out", [".", "results", "deep/run [1]"])
def test_an_existing_folder_keeps_its_own_files_and_rules(git, tmp_path, out, has_rules):
    git("init")
    (folder := tmp_path / out).mkdir(parents=True, exist_ok=True)
    own = {"notes.txt": "", **({".gitignore": "*.log"} if has_rules else {})}
    for name, text in own.items():
        (folder / name).write_text(text)
    record(out)
    record(out)
    (folder / "later.csv").touch()
    assert added(git) == {str((folder / name).relative_to(tmp_path)) for name in (*own, "later.csv")}
    assert {name: (folder / name).read_text() for name in own} == own


def test_a_repository_that_is_made_after_the_run(git, tmp_path):
    (tmp_path / ".gitignore").write_text("*.log")
    (tmp_path / "train.log").touch()
    (tmp_path / "firstfault-runs").mkdir()
    for out in (".", "new", None):
        record(out)
    git("init")
    assert added(git) - {"firstfault-runs/latest"} == {".gitignore"}


def test_a_folder_that_the_program_clears_and_writes_to(git, tmp_path):
    git("init")
    program = "import os, shutil; shutil.rmtree('out'); os.mkdir('out'); open('out/model.pt', 'w')"
    assert support.run(program, cwd=tmp_path).report
    assert added(git) == {"train.py", "out/model.pt"}


def test_clean_leaves_nothing_of_ours(git, tmp_path):
    record("out")
    assert main.main(["clean", "out", "--keep", "0", "--older-than", "0"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == []
