"""RLlib, with a learner in the program's process and with one in a Ray actor."""

import json
import math
import sys
from pathlib import Path

import offline
import pytest
import support
from verdicts import check

SCENES = Path(__file__).with_name("rllib_scenes.py")
LEAN = {"RLLIB_TEST_NO_TF_IMPORT": "1", "RLLIB_TEST_NO_JAX_IMPORT": "1"}  # RLlib imports whatever is installed
pytestmark = [
    pytest.mark.skipif(not offline.is_available(), reason="Ray is started only in a network namespace"),
    pytest.mark.xdist_group("rllib"),
]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    command = offline.wrapped([sys.executable, SCENES, "local"])
    result = support.execute(command, cwd=tmp_path_factory.mktemp("rllib"), env=LEAN, timeout=900)
    assert result.status == 0, result.stderr[-4000:]
    return json.loads(next(line for line in result.stdout.splitlines() if line.startswith('{"plain"')))


def test_a_healthy_run_is_unchanged(scenes):
    report = scenes["healthy"]["report"]
    assert (report["verdict"], report["warnings"], report["coverage"]["unwatched"]) == ("healthy", [], [])
    assert (report["coverage"]["steps"], scenes["healthy"]["weights"]) == (2, scenes["plain"]["weights"])


@pytest.mark.parametrize(
    ("flaw", "expected"),
    [
        ("forward", {"phase": "forward", "op": "log", "line": "torch.log("}),
        ("backward", {"phase": "backward", "op": "sqrt", "line": ".sqrt()"}),
        ("reward", {"code": "FF0505", "phase": "input", "line": 'float("nan")'}),
        ("observation", {"code": "FF0505", "phase": "input", "line": "= math.nan"}),
        ("huge", {"code": "FF0601", "kind": "silent", "phase": "clip"}),
    ],
)
def test_a_fault_is_named(scenes, flaw, expected):
    fault = scenes[flaw]["report"]["fault"]
    check(fault, step=1, weights_intact=True, **expected)
    environment = {"env": 0, "env_step": 45} if expected["phase"] == "input" else {}
    assert fault["context"] == {"flaw": flaw, "iteration": 1, **environment}


def test_a_bad_step_can_be_skipped(scenes):
    report = scenes["skip"]["report"]
    assert (len(report["skips"]), report["coverage"]["steps"]) == (1, 1)


def test_the_safe_learner_clips_what_rllib_leaves_huge(scenes):
    assert "with_safe_clip" in scenes["huge"]["report"]["fault"]["fix"]
    assert scenes["safe"]["report"]["verdict"] == "healthy"
    assert 1e20 < scenes["safe"]["norm"] < math.inf


def test_a_remote_learner_has_its_clip_caught_at_the_line_of_the_library(tmp_path):
    command = offline.wrapped([*support.FIRSTFAULT, "run", "--out", "out", SCENES, "huge"])
    result = support.execute(command, cwd=tmp_path, env=LEAN, timeout=900)
    check(result.fault, code="FF0601", step=1, line="torch.norm(")
    assert (result.status, Path(result.fault["location"]["file"]).name) == (3, "torch_utils.py")
