"""Makes a machine whose names all bear markers."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import markers
import pytest


@pytest.fixture(autouse=True)
def own_key(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@dataclass
class Site:
    """An owner's machine, on which the user, the project's folder and the data all bear markers."""

    root: Path
    project: Path
    env: dict

    def files(self):
        return {path for path in self.root.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture(scope="session")
def make_site(tmp_path_factory):
    def make():
        root = tmp_path_factory.mktemp("site")
        home = root / markers.TEXTS["user"]
        project = home / markers.TEXTS["folder"]
        for folder in (project / "data", root / "tmp"):
            folder.mkdir(parents=True)
        for program in (*Path(__file__).parent.glob("study*.py"), Path(markers.__file__)):
            shutil.copy(program, project)
        for number in range(16):
            (project / "data" / f"{markers.TEXTS['file']}-{number}.csv").write_text(markers.TEXTS["label"])
        env = {"HOME": str(home), "TMPDIR": str(root / "tmp"), "XDG_STATE_HOME": ""}
        env |= dict.fromkeys(("USER", "LOGNAME", "HOSTNAME"), markers.TEXTS["user"])
        return Site(root, project, {**env, "STUDY": markers.TEXTS["environment"]})

    return make
