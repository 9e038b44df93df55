"""Runs programs in the environments that `make test` creates for OpenFL and NVFlare."""

import shutil
from pathlib import Path

import offline
import pytest
from paths import ROOT
from support import FIRSTFAULT, execute

import firstfault
from firstfault import _native


class Framework:
    def __init__(self, name, packages, folder):
        self.name, self.folder = name, folder
        self.python = ROOT / "build/frameworks" / name / "bin/python"
        self._env = {"PYTHONPATH": str(packages), "COLUMNS": "200", "PYTHONUNBUFFERED": "1"}
        self._env["PYTHONDONTWRITEBYTECODE"] = ""  # the environments are installed without bytecode

    def run(self, *arguments, watched=False, env=None):
        command = [self.python, *arguments]
        if watched:
            command = [*FIRSTFAULT, "run", "--out", "out", "--", *command]
        result = execute(offline.wrapped(command), cwd=self.folder, env={**self._env, **(env or {})}, timeout=400)
        assert result.status == 0, result.stdout[-20_000:] + result.stderr[-5_000:]
        return result

    def copy_example(self):
        leftovers = shutil.ignore_patterns("save", "workspace", "__pycache__")
        shutil.copytree(ROOT / "examples" / self.name, self.folder, ignore=leftovers, dirs_exist_ok=True)

    def check(self, **options):
        """Run the tests of checks/, which import the framework."""
        checks = Path(__file__).parent / "checks"
        settings = ["-q", "--tb=short", "-p", "no:cacheprovider", "--confcutdir", checks, "-o", "pythonpath="]
        self.run("-m", "pytest", *settings, checks / f"{self.name}_guard.py", **options)


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """firstfault as a wheel would lay it out, with the extension that is already built, and nothing else."""
    folder = tmp_path_factory.mktemp("packages")
    shutil.copytree(Path(firstfault.__file__).parent, folder / "firstfault")
    shutil.copy(_native.__file__, folder / "firstfault")
    return folder


def _framework(name, packages, folder):
    if not (ROOT / "build/frameworks" / name / ".ready").exists():
        pytest.skip(f"needs `make build/frameworks/{name}/.ready`")
    if not offline.is_available():
        pytest.skip("needs a network namespace")
    return Framework(name, packages, folder)


@pytest.fixture
def openfl(packages, tmp_path):
    return _framework("openfl", packages, tmp_path)


@pytest.fixture
def nvflare(packages, tmp_path):
    return _framework("nvflare", packages, tmp_path)
