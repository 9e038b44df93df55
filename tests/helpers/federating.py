"""Runs real programs of Flower, NVFlare and OpenFL, with no network but loopback."""

import importlib.util
import os
import shutil
import sys

import numpy as np
import offline
import pytest
from paths import ROOT
from support import FIRSTFAULT, execute

EXAMPLE = ROOT / "examples" / "flower"
TIME_LIMIT = 420
needs_flower = pytest.mark.skipif(
    not importlib.util.find_spec("flwr") or not offline.is_available(),
    reason="needs Flower, and a network namespace to keep it in",
)
_PYTHONPATH = os.environ.get("PYTHONPATH", "")  # before a simulation in this process adds to it


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    """Fail every test of a suite that imports this fixture, unless its process can reach nothing but loopback."""
    if not offline.is_inside():
        pytest.fail("run this suite as: python tests/helpers/offline.py python -m pytest ...", pytrace=False)


def nearby(*command, cwd):
    """Run a command in the namespace that this process is in, and with its packages."""
    assert offline.is_inside()
    return execute(command, cwd=cwd, env={"PYTHONPATH": _PYTHONPATH, "COLUMNS": "200", "PYTHONUNBUFFERED": "1"})


def isolated(*command, cwd, env=None):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return execute(offline.wrapped(command), cwd=cwd, env={"PATH": path, **(env or {})}, timeout=TIME_LIMIT)


def watched(*arguments, cwd, launch=isolated, **options):
    return launch(*FIRSTFAULT, "run", "--out", "out", "--grace", "3", *arguments, cwd=cwd, **options)


def copy_example(folder, framework="flower"):
    leftovers = shutil.ignore_patterns("save", "workspace", "__pycache__")
    shutil.copytree(ROOT / "examples" / framework, folder, ignore=leftovers, dirs_exist_ok=True)
    return folder


def training(report):
    return [round for round in report["federation"]["rounds"] if round["stage"] == "train"]


def statuses(round):
    return {turn["client"]: turn["status"] for turn in round["clients"]}


def nan_positions(values):
    """This is kept out of the tests' files, where firstfault would take it for the server's own test for NaN."""
    return np.flatnonzero(np.isnan(values)).tolist()
