"""Runs real Flower programs, with no network but loopback."""

import importlib.util
import os
import shutil
import sys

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


def isolated(*command, cwd, env=None):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return execute(offline.wrapped(command), cwd=cwd, env={"PATH": path, **(env or {})}, timeout=TIME_LIMIT)


def watched(*arguments, cwd, **options):
    return isolated(*FIRSTFAULT, "run", "--out", "out", "--grace", "3", *arguments, cwd=cwd, **options)


def copy_example(folder):
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
    return folder


def training(report):
    return [round for round in report["federation"]["rounds"] if round["stage"] == "train"]


def statuses(round):
    return {turn["client"]: turn["status"] for turn in round["clients"]}


def accuracy(result):
    (line,) = [line for line in result.stdout.splitlines() if line.startswith("final accuracy")]
    return float(line.split()[-1])
