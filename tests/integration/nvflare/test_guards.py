"""The guards among NVFlare's own components, without the network."""

import subprocess
import sys
import weakref

import numpy as np
import pytest
from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FilterKey, FLContextKey, ReservedKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import make_reply
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.aggregators import InTimeAccumulateWeightedAggregator
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.shareablegenerators import FullModelShareableGenerator
from paths import ROOT

from firstfault.guards.nvflare import GuardedAggregator, UpdateFilter

WEIGHTS, DIFF = DataKind.WEIGHTS, DataKind.WEIGHT_DIFF
METHODS = ["mean", "median", "trimmed_mean", "krum", "similarity"]


def tensors(w, variance=1.0, dtype="float32"):
    return {"w": np.array(w, dtype), "bn.running_var": np.array([variance], dtype)}


def listed(model):
    return {name: tensor.tolist() for name, tensor in model.items()}


def rejections(guard):
    return [(round, client, reason.code, reason.tensor) for round, client, reason in guard.rejected]


def context(model):
    fl_ctx = FLContext()
    fl_ctx.set_prop(AppConstants.CURRENT_ROUND, 7, sticky=False)
    fl_ctx.set_prop(AppConstants.GLOBAL_MODEL, make_model_learnable(model, {}), sticky=False)
    fl_ctx.set_prop(FLContextKey.FILTER_DIRECTION, FilterKey.IN, sticky=False)
    return fl_ctx


def reply(client, data, kind=WEIGHTS, steps=1, round=7, **meta):
    shareable = DXO(kind, data, {MetaKey.NUM_STEPS_CURRENT_ROUND: steps, **meta}).to_shareable()
    shareable.set_peer_props({ReservedKey.IDENTITY_NAME: client})
    shareable.add_cookie(AppConstants.CONTRIBUTION_ROUND, round)
    return shareable


def play(aggregator, model, *replies, filter=None):
    """One round as ScatterAndGather plays it. Gives the next model."""
    fl_ctx = context(model)
    aggregator.handle_event(EventType.START_RUN, fl_ctx)
    for sent in replies:
        aggregator.accept(filter.process(sent, fl_ctx) if filter else sent, fl_ctx)
    result = aggregator.aggregate(fl_ctx)
    aggregator.reset(fl_ctx)
    return FullModelShareableGenerator().shareable_to_learnable(result, fl_ctx)["weights"]


@pytest.fixture(params=["mean", "median", "filter"])
def guarded(request):
    """A round through either guard, with the rejections that it made."""

    def round(model, *replies):
        if request.param == "filter":
            guard, kind = UpdateFilter(), from_shareable(replies[0]).data_kind
            result = play(InTimeAccumulateWeightedAggregator(expected_data_kind=kind), model, *replies, filter=guard)
        else:
            result = play(guard := GuardedAggregator(request.param), model, *replies)
        return listed(result), rejections(guard)

    return round


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_four_clients_that_send_118_give_118(method, dtype):
    replies = [reply(name, {"t": np.array([118], dtype)}, steps=3 + ord(name)) for name in "abcd"]
    result = play(GuardedAggregator(method), {"t": np.zeros(1, "float32")}, *replies)["t"]
    assert (result.tolist(), result.dtype) == ([118], dtype)


@pytest.mark.parametrize(
    ("bad", "code", "tensor"),
    [
        (lambda: reply("bad", tensors([1, np.nan])), "FF1101", "w"),
        (lambda: reply("bad", tensors([1, np.inf]), steps=0), "FF1101", "w"),
        (lambda: reply("bad", tensors([9, 9], -0.8765)), "FF1101", "bn.running_var"),
        (lambda: reply("bad", tensors([9])), "FF1102", "w"),
        (lambda: reply("bad", tensors([9, 9]), steps=-1), "FF1103", None),
        (lambda: reply("bad", tensors([9, 9]), steps="many"), "FF1103", None),
    ],
)
def test_a_bad_update_is_left_out_and_named(guarded, caplog, bad, code, tensor):
    result = guarded(tensors([0, 0]), bad(), reply("a", tensors([2, 2])), reply("b", tensors([4, 4])))
    assert result == (listed(tensors([3, 3])), [(7, "bad", code, tensor)])
    assert f"[{code}]: The update of client bad was left out of round 7" in caplog.text
    assert "876" not in caplog.text


def test_a_variance_may_shrink_but_not_below_0(guarded):
    replies = [reply(name, tensors([1, 1], step), DIFF) for name, step in {"a": -0.5, "b": -1, "c": -1.5}.items()]
    assert guarded(tensors([1, 2]), *replies) == (listed(tensors([2, 3], 0.25)), [(7, "c", "FF1101", "bn.running_var")])


@pytest.mark.parametrize("kind", [WEIGHTS, DIFF])
def test_a_round_with_no_valid_update_keeps_the_model(guarded, kind):
    assert guarded(tensors([1, 2]), reply("a", tensors([np.nan, 0]), kind))[0] == listed(tensors([1, 2]))


def test_what_nvflare_accepts_is_not_rejected(guarded):
    mixed = reply("a", tensors([2, 2], dtype="float64")), reply("b", tensors([4, 4], dtype="float16"))
    assert guarded(tensors([0, 0]), *mixed) == (listed(tensors([3, 3])), [])
    parts = [reply(name, {"w": np.array([step, step])}, DIFF) for name, step in {"a": 1.0, "b": 3.0}.items()]
    assert guarded(tensors([1, 1]), *parts) == (listed(tensors([3, 3])), [])
    masked = [reply(name, {"table": np.array([-np.inf, step])}) for name, step in {"a": 1.0, "b": 3.0}.items()]
    assert guarded({"table": np.array([-np.inf, 0], "float32")}, *masked) == ({"table": [-np.inf, 2]}, [])


@pytest.fixture(scope="module")
def torch():
    """Borrow PyTorch from the project's own environment."""
    code = "import importlib.util, pathlib; print(pathlib.Path(importlib.util.find_spec('torch').origin).parents[1])"
    sys.path.append(subprocess.check_output([ROOT / ".venv/bin/python", "-c", code], text=True).strip())
    import torch

    return torch


def test_pytorch_tensors(guarded, torch):
    def state(w, variance, dtype=torch.bfloat16):
        return {"w": torch.tensor([w], dtype=dtype), "bn.running_var": torch.tensor([variance], dtype=dtype)}

    replies = [reply("a", state(1, -0.5), DIFF), reply("b", state(torch.nan, 0), DIFF), reply("c", state(3, 0), DIFF)]
    expected = {"w": [3], "bn.running_var": [0.75]}, [(7, "b", "FF1101", "w")]
    assert guarded(state(1, 1, torch.float32), *replies) == expected
    mixed = reply("a", state(2, 1)), reply("b", state(4, 1, torch.float32))
    assert guarded(tensors([0]), *mixed) == (listed(tensors([3])), [])
    result = play(GuardedAggregator(), tensors([0]), reply("a", state(2, 1)))
    assert result["w"].dtype == torch.bfloat16


def test_a_healthy_round_gives_what_nvflares_aggregator_gives():
    random = np.random.default_rng(0)
    updates = {name: {"w": random.normal(size=50), "private": random.normal(size=2)} for name in "abc"}
    settings = {"exclude_vars": "^priv", "aggregation_weights": {"a": 0.25}}
    results = [
        play(aggregator, dict(updates["a"]), *(reply(name, updates[name], steps=ord(name)) for name in updates))
        for aggregator in (
            GuardedAggregator(**settings),
            InTimeAccumulateWeightedAggregator(**settings, expected_data_kind=WEIGHTS),
        )
    ]
    assert results[0].keys() == results[1].keys() == {"w"}
    np.testing.assert_allclose(results[0]["w"], results[1]["w"], atol=1e-14)


@pytest.mark.parametrize(
    ("odd", "text"),
    [
        (lambda: reply("odd", {"w": np.ones(2)}), "it lacks bn.running_var"),
        (lambda: reply("odd", {**tensors([9, 9]), "more": np.ones(1)}), "it has more, which the other updates lack"),
        (lambda: reply("odd", tensors([9, 9]), DIFF), "it holds differences, where the other updates hold weights"),
        (lambda: reply("odd", {"more": np.ones(1)}, DIFF), "it has a difference for more, which is not in the model"),
        (lambda: reply("odd", {**tensors([9, 9]), "w": "secret"}), "w is not an array of numbers"),
        (lambda: reply("odd", {"accuracy": 0.5}, DataKind.METRICS), "it holds no tensor"),
    ],
)
def test_the_first_to_answer_does_not_decide_the_form(odd, text):
    guard = GuardedAggregator()
    result = play(guard, tensors([0, 0]), odd(), reply("a", tensors([2, 2])), reply("b", tensors([4, 4])))
    assert (listed(result), guard.rejected) == (listed(tensors([3, 3])), [(7, "odd", text)])


def test_late_repeated_and_failed_answers_are_not_used():
    others = reply("a", tensors([9, 9])), reply("b", tensors([9, 9]), round=6), make_reply(ReturnCode.TASK_ABORTED)
    assert play(GuardedAggregator(), tensors([0, 0]), reply("a", tensors([2, 2])), *others)["w"].tolist() == [2, 2]


def test_weights_that_are_all_0_keep_the_model(caplog):
    assert play(GuardedAggregator(), tensors([1, 2]), reply("a", tensors([9, 9]), steps=0))["w"].tolist() == [1, 2]
    assert "kept after round 7, because every valid update has a weight of 0" in caplog.text


def test_metrics_are_those_of_the_clients_in_the_result_and_the_mean_keeps_no_update():
    guard = GuardedAggregator()
    for name, w, loss, steps in ("a", 1, 1.0, 3), ("b", np.nan, 100.0, 1), ("c", 1, 5.0, 1), ("d", 1, np.nan, 1):
        meta = {"client_name": name, MetaKey.NUM_STEPS_CURRENT_ROUND: steps}
        model = FLModel(params=tensors([w, w]), metrics={"loss": loss, "host": "7"}, meta=meta)
        array = weakref.ref(model.params["w"])
        guard.accept_model(model)
        del model
        assert array() is None
    assert guard.aggregate_model().metrics == {"loss": 2.0}


def test_wrong_settings_fail_as_the_job_is_built():
    with pytest.raises(ValueError, match="trim is an option of"):
        GuardedAggregator("median", trim=0.1)


def test_the_filter_empties_every_part_of_a_collection():
    parts = {"good": DXO(DIFF, tensors([1, 1])), "bad": DXO(DIFF, tensors([1, np.nan]))}
    guard = UpdateFilter()
    result = from_shareable(guard.process(reply("a", parts, DataKind.COLLECTION), context({})))
    assert [part.data for part in result.data.values()] == [{}, {}]
    assert rejections(guard) == [(7, "a", "FF1101", "w")]


def test_the_filter_passes_what_it_cannot_check(caplog):
    def passes(guard, *arguments, **meta):
        return bool(from_shareable(guard.process(reply("a", *arguments, **meta), context(tensors([0, 0])))).data)

    assert passes(UpdateFilter(), {"w": b"encrypted", "x": np.array(["text"]), "y": np.ones(1, "longdouble")})
    assert "w is not an array of numbers, so it passes unchecked" in caplog.text
    assert passes(UpdateFilter(), tensors([9], -1, "int8"), **{MetaKey.PROCESSED_ALGORITHM: "quantized"})
    assert passes(UpdateFilter(), {"loss": np.nan}, DataKind.METRICS)
    assert passes(UpdateFilter(check_shapes=False), tensors([1, 2, 3]))


def test_on_a_client_the_filter_knows_the_masks_of_the_task_and_sends_no_values():
    guard, fl_ctx = UpdateFilter(), FLContext()
    task = DXO(WEIGHTS, {"table": np.array([-np.inf, 0]), "w": np.zeros(1)}).to_shareable()
    fl_ctx.set_prop(FLContextKey.TASK_DATA, task, sticky=False)
    guard.handle_event(EventType.AFTER_TASK_DATA_FILTER, fl_ctx)

    def sent(w):
        return guard.process(reply("a", {"table": np.array([-np.inf, 1]), "w": np.array([w])}), fl_ctx)

    assert from_shareable(sent(1.0)).data.keys() == {"table", "w"}
    withheld = from_shareable(shareable := sent(np.nan))
    assert (withheld.data, withheld.meta["firstfault_withheld"]) == ({}, {"kind": "nan", "tensor": "w"})
    play(server := GuardedAggregator(), {"w": np.zeros(1)}, shareable)
    assert server.rejected == [(7, "a", "its own filter found that w holds NaN")]
