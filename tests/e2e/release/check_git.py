"""The package as a user gets it: built from a git URL in an environment of its own, and run outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import torch
from paths import ROOT
from support import execute

SOURCES = ("pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE", "NOTICE", "bindings", "engine", "src")
PROGRAM = "import torch\nwith torch.no_grad():\n    print(torch.nn.Linear(1, 1)(torch.zeros(1).log() * 0).item())\n"


def test_an_install_from_a_git_url_diagnoses_a_program(tmp_path):
    repository, environment = tmp_path / "repository", tmp_path / "environment"
    repository.mkdir()
    for name in (*SOURCES, ".gitignore"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, repository / name)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Copy"]):
        subprocess.run([*git, *command], check=True)

    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    # Without optimisation, as only the packaging is under test here.
    options = ["--quiet", "--config-settings=cmake.build-type=None"]
    subprocess.run([environment / "bin/pip", "install", *options, f"git+{repository.as_uri()}"], check=True)
    shutil.rmtree(repository)

    firstfault = environment / "bin/firstfault"
    assert "logarithm" in execute([firstfault, "explain", "FF0101"], cwd=tmp_path).stdout
    (packages,) = environment.glob("lib/python*/site-packages")
    torch_home = Path(torch.__file__).parents[1]
    (packages / "torch.pth").write_text(f"{torch_home}\n")
    (tmp_path / "train.py").write_text(PROGRAM)
    result = execute([firstfault, "run", "--out", "out", "train.py"], cwd=tmp_path)
    assert (result.status, result.fault["op"]) == (3, "log")
