"""Two ranks under DDP, FSDP2, FSDP1 with flat and with original parameters, and with an all-reduce of their own."""

import json
from pathlib import Path

import pytest
import support

PROGRAM = Path(__file__).with_name("two_ranks.py")
WRAPS = ("ddp", "fsdp", "flat", "orig")
ORIGINS = {
    "forward": ("forward", "log", ".log()\n"),
    "backward": ("backward", "sqrt", "other = "),
    "input": ("input", None, None),
}
SKIPS = ("forward", "backward", "loss")

CASES = {}
for wrap in WRAPS:
    CASES |= {
        f"{wrap}-{name}": {"wrap": wrap, **options}
        for name, options in {
            "plain": {"norm": True, "clip": "torch"},
            "healthy-stop": {"norm": True, "clip": "torch", "policy": "stop"},
            "healthy-skip": {"norm": True, "clip": "torch", "policy": "skip"},
            **{fault: {"fault": fault, "policy": "stop", "saves": True} for fault in ORIGINS},
            "norm": {"fault": "forward", "norm": True, "policy": "stop"},
            "without": {"norm": True, "without": 3},
            **{f"skip-{fault}": {"fault": fault, "norm": True, "policy": "skip"} for fault in SKIPS},
            "unwatched": {"fault": "backward"},
            "warn": {"fault": "backward", "policy": "warn"},
            "ignore": {"fault": "loss", "policy": "skip", "ignore": ["FF0101"]},
            "huge": {"fault": "huge", "clip": "torch", "policy": "stop"},
            "huge-skip": {"fault": "huge", "clip": "torch", "policy": "skip"},
            "huge-safe": {"fault": "huge", "clip": "safe", "policy": "stop"},
        }.items()
    }
CASES |= {
    "bfloat16": {"wrap": "fsdp", "fault": "forward", "bfloat16": True, "policy": "stop", "saves": True},
    "none": {"wrap": "none", "fault": "forward", "policy": "stop"},
    "gather": {"wrap": "ddp", "fault": "forward", "gather": True, "policy": "stop"},
    "by-hand": {"wrap": "ddp", "fault": "backward", "by_hand": True, "policy": "stop"},
    "by-hand-skip": {"wrap": "ddp", "fault": "backward", "by_hand": True, "policy": "skip"},
    "unloadable-skip": {"wrap": "ddp", "loads": False, "fault": "loss", "gather": True, "policy": "skip"},
    "by-hand-without": {"wrap": "ddp", "by_hand": True, "without": 3},
}


def run(cases, folder, **env):
    env = {"GLOO_SOCKET_IFNAME": "lo", **env}
    result = support.plain(PROGRAM, cwd=folder, args=[json.dumps(cases)], env=env, timeout=300)
    assert result.status == 0, result.stderr
    ranks = [json.loads(Path(folder, f"seen-{rank}.json").read_text()) for rank in (0, 1)]
    return {name: [rank[name] for rank in ranks] for name in cases}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def seen(folder):
    return run(CASES, folder)


def weights(ranks):
    return json.dumps([rank["weights"] for rank in ranks])


def agreed(ranks):
    first, second = (rank["report"] for rank in ranks)
    assert first["coverage"]["unwatched"] == second["coverage"]["unwatched"] == []
    own = dict.fromkeys(("notes", "sample_file", "commands"))  # the rank that has the sample writes its files
    assert first["fault"] | own == second["fault"] | own
    assert first["stopped"] == second["stopped"]
    return first["fault"]


def check_origin(ranks, name):
    fault, (phase, op, text) = agreed(ranks), ORIGINS[name]
    assert (fault["rank"], fault["ranks"], fault["step"], fault["phase"], fault["op"]) == (1, [1], 3, phase, op), fault
    assert text is None or text in PROGRAM.read_text().splitlines(keepends=True)[fault["location"]["line"] - 1]
    return fault


@pytest.mark.parametrize("policy", ["stop", "skip"])
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_healthy_run_is_bit_identical(seen, wrap, policy):
    ranks = seen[f"{wrap}-healthy-{policy}"]
    assert weights(ranks) == weights(seen[f"{wrap}-plain"])
    for report in (rank["report"] for rank in ranks):
        assert (report["verdict"], report["warnings"], report["coverage"]["unwatched"]) == ("healthy", [], [])


@pytest.mark.parametrize("name", ORIGINS)
@pytest.mark.parametrize("wrap", WRAPS)
def test_both_ranks_stop_and_name_the_one_where_it_originated(seen, wrap, name):
    ranks = seen[f"{wrap}-{name}"]
    fault = check_origin(ranks, name)
    assert (fault["sample"], fault["context"]["step"], fault["confidence"]) == (27, 3, "reproduced")
    assert fault["module"] == (None if name == "input" else "0")
    assert not any("weights" in rank for rank in ranks)
    assert [len(rank["report"]["saved"]) for rank in ranks] == [wrap != "ddp", 2]
    assert name != "backward" or fault["path"][-1] == "the gradient of 0.scale"


@pytest.mark.parametrize("case", [*(f"{wrap}-norm" for wrap in WRAPS), "bfloat16", "none", "gather"])
def test_buffers_casts_and_the_programs_own_collectives_do_not_hide_the_origin(seen, case):
    check_origin(seen[case], "forward")


def test_a_sharded_models_capsule_is_replayed_in_one_process(seen, folder):
    result = support.firstfault("replay", "fsdp-backward-1", cwd=folder)
    assert result.status == 3, result.stderr
    assert "sqrt" in result.stdout + result.stderr


@pytest.mark.parametrize("name", SKIPS)
@pytest.mark.parametrize("wrap", WRAPS)
def test_both_ranks_skip_a_step_that_only_one_may_see_to_be_bad(seen, wrap, name):
    ranks = seen[f"{wrap}-skip-{name}"]
    assert agreed(ranks)["rank"] == 1
    assert [len(rank["report"]["skips"]) for rank in ranks] == [1, 1]
    assert weights(ranks) == weights(seen[f"{wrap}-without"])


@pytest.mark.parametrize("wrap", WRAPS)
def test_warn_changes_nothing(seen, wrap):
    check_origin(seen[f"{wrap}-warn"], "backward")
    assert weights(seen[f"{wrap}-warn"]) == weights(seen[f"{wrap}-unwatched"])


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_rule_accepts_a_fault_on_every_rank(seen, wrap):
    for report in (rank["report"] for rank in seen[f"{wrap}-ignore"]):
        assert (report["verdict"], report["ignored"]["count"], report["coverage"]["steps"]) == ("healthy", 1, 6)


def test_a_clip_that_overflows_blames_no_rank_and_gives_the_norm_of_all_shards(seen):
    faults = [agreed(seen[f"{wrap}-huge"]) for wrap in ("ddp", "fsdp")]
    assert [(fault["phase"], fault["step"], fault["rank"], fault["ranks"]) for fault in faults] == [
        ("clip", 3, None, [0, 1])
    ] * 2
    assert faults[0]["label"] == faults[1]["label"]


@pytest.mark.parametrize("wrap", ["flat", "orig"])
def test_an_overflow_in_the_clip_of_fsdp1_names_a_real_parameter(seen, wrap):
    fault = agreed(seen[f"{wrap}-huge"])
    assert (fault["code"], fault["step"]) == ("FF0601", 3)
    assert fault["tensor"] in ("0.scale", "1.weight", "1.bias", "3.weight", "3.bias")


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_skip_repairs_that_clip_with_the_safe_one(seen, wrap):
    repaired, safe = seen[f"{wrap}-huge-skip"], seen[f"{wrap}-huge-safe"]
    assert [rank["report"]["verdict"] for rank in (*repaired, *safe)] == ["fault", "fault", "healthy", "healthy"]
    for one, other in zip(repaired, safe, strict=True):
        assert one["weights"] == pytest.approx(other["weights"], abs=1e-4)


def test_an_update_with_no_optimizer(seen):
    check_origin(seen["by-hand"], "backward")
    assert weights(seen["by-hand-skip"]) == weights(seen["by-hand-without"])


def test_a_rank_that_is_not_watched_hangs_nobody(tmp_path):
    cases = {"plain": {"wrap": "fsdp"}, "half": {"wrap": "fsdp", "policy": "skip", "absent": 1}}
    seen = run(cases, tmp_path, FIRSTFAULT_VOTE_SECONDS="0.2")
    assert weights(seen["half"]) == weights(seen["plain"])
    (unwatched,) = seen["half"][0]["report"]["coverage"]["unwatched"]
    assert "agreement of the ranks" in unwatched


def test_a_rank_that_drops_a_sample_keeps_its_batch_size_and_still_agrees_with_the_other(seen):
    ranks = seen["unloadable-skip"]
    skips = [[(skip["code"], skip["step"], skip["rank"]) for skip in rank["report"]["skips"]] for rank in ranks]
    assert skips == [[("FF1302", 1, 0), ("FF0101", 3, 1)], [("FF0101", 3, 1)]]
    assert ranks[0]["weights"] == ranks[1]["weights"]
