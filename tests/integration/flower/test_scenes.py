"""What the server makes of each sort of round, with real strategies and clients. scenes.py plays them."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from federating import isolated, needs_flower, statuses, training
from paths import HELPERS

pytestmark = [needs_flower, pytest.mark.xdist_group("scenes")]
OTHERS = 0.02 * (1 + np.mean([0, 1, 3, 4]) / 10)  # what two rounds without client 2 add to each weight


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    here = Path(__file__).parent
    result = isolated(sys.executable, here / "scenes.py", cwd=folder, env={"PYTHONPATH": str(HELPERS)})
    assert result.status == 0, result.stderr[-4000:]
    return json.loads((folder / "scenes.json").read_text())


def warned(scene):
    return [warning["code"] for warning in scene["report"]["warnings"]]


@pytest.mark.parametrize(
    ("name", "warnings"),
    [
        ("healthy", []),
        ("mask", []),
        ("personal models", []),
        ("models of two sizes", []),
        ("metrics only", []),
        ("differences", []),
        ("variance", ["FF1101"]),
        ("part of the model", []),
        ("by hand", []),
        ("older", []),
        ("no evaluate function", ["FF1107"]),
        ("far", ["FF1110"]),
        ("careful", ["FF1101"]),
        ("a sum that stays finite", ["FF1111"]),
        ("guard: differences", []),
        ("guard: two sizes", []),
    ],
)
def test_healthy_runs_go_to_their_end(scenes, name, warnings):
    scene = scenes[name]
    verdict = "suspect" if warnings else "healthy"
    assert (scene["error"], scene["report"]["verdict"], warned(scene)) == (None, verdict, warnings)
    assert scene["report"]["coverage"]["unwatched"] == []
    assert not np.isnan(scene["final"]["fc.weight"]).any()


@pytest.mark.parametrize("name", ["healthy", "older", "by hand"])
def test_each_round_is_recorded(scenes, name):
    first, second = training(scenes[name]["report"])[:2]
    assert (first["round"], second["round"], first["asked"], first["answered"]) == (1, 2, 5, 5)
    assert (first["outcome"], first["result"]["count"], first["result"]["nan"]) == ("aggregated", 77, 0)
    assert all(turn["weight"] == 10 and turn["update"]["max"] == 118 for turn in first["clients"])
    assert all(turn["seconds"] > 0 for turn in first["clients"])


@pytest.mark.parametrize(
    ("name", "code", "round", "tensor"),
    [
        ("nan at weight 0", "FF1101", 2, "fc.weight"),
        ("inf", "FF1101", 2, "fc.weight"),
        ("own mean: nan", "FF1101", 2, "fc.weight"),
        ("own mean: raise", "FF1107", 2, None),
        ("ignore: tensor", "FF1101", 2, "fc.weight"),
        ("nothing", "FF1102", 2, None),
        ("median", "FF1101", 2, "fc.weight"),
        ("saving", "FF1101", 2, "fc.weight"),
        ("shape", "FF1102", 2, "bn.bias"),
        ("missing", "FF1102", 2, "bn.bias"),
        ("negative", "FF1103", 2, None),
        ("raise", "FF1107", 2, None),
        ("by hand: nan", "FF1101", 2, "fc.weight"),
        ("older: nan", "FF1101", 2, "0"),
        ("older: strict", "FF1107", 2, None),
        ("older: late", "FF1106", 2, None),
    ],
)
def test_the_client_is_named(scenes, name, code, round, tensor):
    report = scenes[name]["report"]
    fault = report["fault"]
    assert (fault["code"], fault["round"], fault["tensor"], report["stopped"]) == (code, round, tensor, True)
    assert (fault["client"], scenes["nodes"][fault["node"]]) == ("2", 2)


@pytest.mark.parametrize(
    ("name", "code", "round", "tensor"),
    [
        ("bad start", "FF0603", 1, "bn.bias"),
        ("weightless", "FF1105", 1, None),
        ("ignore: all raise", "FF1105", 1, None),
        ("ignore: strict", "FF1105", 2, None),
        ("echo", "FF1109", 2, None),
        ("careful momentum", "FF1104", 2, "bn.running_var"),
        ("by hand: spoiled", "FF1104", 2, "bn.running_var"),
        ("older: momentum", "FF1104", 2, "4.running_var"),
    ],
)
def test_no_client_is_blamed_for_what_none_did(scenes, name, code, round, tensor):
    fault = scenes[name]["report"]["fault"]
    assert (fault["code"], fault["round"], fault["tensor"], fault["client"]) == (code, round, tensor, None)


def test_details_of_the_causes(scenes):
    def fault(name):
        return scenes[name]["report"]["fault"]

    assert "FileNotFoundError: no site.csv" in fault("raise")["cause"]
    assert (fault("order")["code"], fault("order")["round"]) == ("FF1102", 1)
    assert "limit of 8 s" in fault("older: late")["cause"]
    assert "round_timeout" in fault("older: late")["fix"]
    assert "ZeroDivisionError" in fault("weightless")["notes"][0]
    assert scenes["saving"]["saved"] == 1


def test_an_exception_in_any_check_changes_nothing(scenes):
    assert scenes["our failures"] is None


def test_warn_changes_nothing(scenes):
    scene = scenes["warn: nan"]
    assert (scene["error"], scene["report"]["fault"]["code"]) == (None, "FF1101")
    assert np.flatnonzero(np.isnan(scene["final"]["fc.weight"])).tolist() == [5]


def moved_by(scene):
    return np.array(scene["final"]["fc.weight"]) - np.linspace(-1, 1, 64)


@pytest.mark.parametrize(("name", "later"), [("nan", 1), ("raise", 1), ("older", 1), ("by hand", 2), ("pulled", 2)])
def test_skip_leaves_the_client_out(scenes, name, later):
    scene = scenes[f"skip: {name}"]
    assert (scene["error"], [skip["round"] for skip in scene["report"]["skips"]]) == (None, [2, 3][:later])
    np.testing.assert_allclose(moved_by(scene), 0.012 + later * OTHERS / 2, atol=1e-6)
    assert sorted(statuses(training(scene["report"])[1]).values()).count("answered") == 4


def test_skipping_every_round_ends_in_an_empty_model(scenes):
    report = scenes["skip: all raise"]["report"]
    assert (report["fault"]["code"], report["stopped_by"]["code"]) == ("FF1107", "FF1109")
    assert "empty" in report["stopped_by"]["cause"]


@pytest.mark.parametrize(
    "name",
    [
        "nan",
        "shape",
        "missing",
        "negative",
        "variance",
        "nothing",
        "pickled",
        "complex",
        "older",
        "older variance",
        "older missing",
    ],
)
def test_the_guard_gives_what_the_others_give_alone(scenes, name):
    scene = scenes[f"guard: {name}"]
    fault = scene["report"]["fault"]
    assert (scene["error"], scene["report"]["stopped"], fault["round"], fault["client"]) == (None, False, 2, "2")
    np.testing.assert_allclose(moved_by(scene), 0.012 + OTHERS / 2, atol=1e-6)
    assert repr(scene["final"]["bn.num_batches_tracked"]) == "118"


@pytest.mark.parametrize("name", ["momentum", "older momentum", "order", "adam", "mask"])
def test_the_guard_keeps_server_momentum_off_statistics(scenes, name):
    scene = scenes[f"guard: {name}"]
    assert (scene["error"], warned(scene)) == (None, ["FF1101"] if name == "adam" else [])
    np.testing.assert_allclose(scene["final"]["bn.running_var"], 1 / 25, rtol=1e-5)
    if "momentum" in name or name == "order":
        np.testing.assert_allclose(moved_by(scene), 0.012 * 2.9, atol=1e-6)
        np.testing.assert_allclose(scene["final"]["bn.bias"], 0.012 * 2.9, atol=1e-6)


def test_the_guard_keeps_the_noise_of_a_private_strategy(scenes):
    scene = scenes["guard: private"]
    assert (scene["error"], scene["report"]["verdict"]) == (None, "healthy")
    assert min(scene["final"]["bn.running_var"]) >= 0
    assert len(set(scene["final"]["bn.running_mean"])) == 3


def test_the_guard_returns_no_empty_model(scenes):
    assert scenes["off: guard with nothing"]["error"].startswith("Fault: fault[FF1109]")


def test_the_client_mod_withholds_a_bad_update(scenes):
    scene = scenes["mod"]
    fault = scene["report"]["fault"]
    assert (scene["error"], fault["code"], fault["client"], fault["tensor"]) == (None, "FF1101", "2", "fc.weight")
    assert "withheld" in fault["cause"]
    np.testing.assert_allclose(moved_by(scene), 0.012 + OTHERS / 2, atol=1e-6)


def test_a_sum_is_blamed_and_not_the_client_that_overflows(scenes):
    fault = scenes["a sum"]["report"]["fault"]
    assert (fault["code"], fault["phase"], fault["round"], fault["client"]) == ("FF1111", "aggregate", 1, None)
    assert fault["location"]["function"] == "aggregate_train"


def test_a_clients_error_is_kept_whole(scenes):
    error = "RuntimeError: Error(s) in loading the table:\n\tcolumn: age is missing\nfound: 29 of 30"
    assert scenes["raise lines"]["report"]["fault"]["cause"].endswith(f"answering: {error}")


def test_a_subclass_saves_the_statistics_that_the_guard_has_put_right(scenes):
    scene = scenes["guard: saving"]
    assert (scene["error"], scene["saved"]) == (None, 2)
    assert scene["variance"] == pytest.approx(min(scene["final"]["bn.running_var"])) == pytest.approx(0.04)
