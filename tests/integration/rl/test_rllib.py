"""RLlib, with a learner in the program's process and with one in a Ray actor."""

import functools
import math
from pathlib import Path

import offline
import pytest
import support
from verdicts import check, fault_of, outcome

PROGRAM = Path(__file__).with_name("rllib_training.py")
LEAN = {"RLLIB_TEST_NO_TF_IMPORT": "1", "RLLIB_TEST_NO_JAX_IMPORT": "1"}  # RLlib imports whatever is installed
pytestmark = pytest.mark.skipif(not offline.is_inside(), reason="Ray is started only under tests/helpers/offline.py")


@pytest.fixture(scope="module")
def program():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LEAN.items():
            patch.setenv(name, value)
        from integration.rl import rllib_training

        rllib_training.start_ray()
        yield rllib_training
        rllib_training.ray.shutdown()


@pytest.fixture(scope="module")
def faults(program):
    flaws = ("forward", "backward", "reward", "observation", "huge")
    return {flaw: fault_of(functools.partial(program.train, flaw), on_fault="stop") for flaw in flaws}


def test_a_healthy_run_is_unchanged(program):
    plain = program.train(None)
    watched, report = outcome(lambda: program.train(None), on_fault="stop")
    assert (report["verdict"], report["warnings"], report["coverage"]["unwatched"]) == ("healthy", [], [])
    assert (report["coverage"]["steps"], watched["weights"]) == (2, plain["weights"])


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
def test_a_fault_is_named(faults, flaw, expected):
    fault = faults[flaw]
    check(fault, step=1, weights_intact=True, **expected)
    environment = {"env": 0, "env_step": 45} if expected["phase"] == "input" else {}
    assert fault["context"] == {"flaw": flaw, "iteration": 1, **environment}
    assert not environment or "step 5 of its episode" in fault["cause"]


def test_a_bad_step_can_be_skipped(program):
    _, report = outcome(lambda: program.train("backward"), on_fault="skip")
    assert (len(report["skips"]), report["coverage"]["steps"]) == (1, 1)


def test_the_safe_learner_clips_what_rllib_leaves_huge(program, faults):
    from firstfault.guards.rllib import with_safe_clip

    assert "with_safe_clip" in faults["huge"]["fix"]
    result, report = outcome(lambda: program.train("huge", learner=with_safe_clip(program.Planted)), on_fault="stop")
    assert report["verdict"] == "healthy"
    assert 1e20 < result["norm"] < math.inf


def test_a_remote_learner_has_its_clip_caught_at_the_line_of_the_library(tmp_path):
    command = offline.wrapped([*support.FIRSTFAULT, "run", "--out", "out", PROGRAM, "huge"])
    result = support.execute(command, cwd=tmp_path, env=LEAN, timeout=600)
    check(result.fault, code="FF0601", step=1, line="torch.norm(")
    assert (result.status, Path(result.fault["location"]["file"]).name) == (3, "torch_utils.py")
