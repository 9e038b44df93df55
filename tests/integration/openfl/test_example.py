"""The example's aggregator and collaborators, over gRPC."""

import ast
import re

import pytest
from federating import copy_example, nearby, watched

REJECTION = "The update of client south was left out of round 1: weight holds NaN in all 3 of its values."


def test_a_federation_survives_a_nan_client_and_names_it(tmp_path):
    result = watched("run.py", cwd=copy_example(tmp_path, "openfl"), launch=nearby)
    assert result.status == 0, result.stdout[-20_000:] + result.stderr[-5_000:]

    starts = re.findall(r"north starts round (\d) from (\{.*\})", result.stdout)
    models = {int(round): ast.literal_eval(model) for round, model in starts}
    assert models[1]["steps"] == models[2]["steps"] == [118.0]
    assert models[2]["weight"] + models[2]["bias"] == pytest.approx([2, -1, 0.5, 3], abs=0.05)
    assert re.findall(r"firstfault\[(\w+)\]: (.*\.)  ", result.stdout) == [("FF1101", REJECTION)]

    fault = result.fault
    assert [fault[name] for name in ("code", "round", "client", "tensor")] == ["FF1101", 1, "south", "weight"]
    assert not result.report["stopped"]
    rounds = result.report["federation"]["rounds"]
    assert [(entry["round"], entry["answered"], entry["outcome"]) for entry in rounds] == [
        (round, 4, "aggregated") for round in range(3)
    ]
    left_out = [[turn["client"] for turn in entry["clients"] if turn["status"] == "rejected"] for entry in rounds]
    assert left_out == [[], ["south"], []]
