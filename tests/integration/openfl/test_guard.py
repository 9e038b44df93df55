"""Rounds of OpenFL's own Aggregator, without the network."""

import numpy as np
import pytest
from openfl.component import Aggregator, RandomGroupedAssigner
from openfl.federated import Plan
from openfl.pipelines import NoCompressionPipeline, TensorCodec
from openfl.protocols.utils import construct_named_tensor
from openfl.utilities import LocalTensor, TensorKey

import firstfault
from firstfault.guards.openfl import GuardedAggregation

METHODS = ["mean", "median", "trimmed_mean", "krum", "similarity"]
MODEL = {"w": [1, 1], "bn.running_var": [1], "bn.num_batches_tracked": 0}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def update(w, variance=1, **more):
    return {"w": w, "bn.running_var": [variance], "bn.num_batches_tracked": 118, **more}


class Federation:
    def __init__(self, clients, model=MODEL, **settings):
        plan, guard = Plan(), {"template": "firstfault.guards.openfl.GuardedAggregation", "settings": settings}
        plan.config = {"tasks": {"train": {"aggregation_type": guard}}}
        tasks = plan.get_tasks()
        self.clients, self.guard = list(clients), tasks["train"]["aggregation_type"]
        groups = [{"name": "learning", "percentage": 1.0, "tasks": ["train"]}]
        assigner = RandomGroupedAssigner(groups, tasks=tasks, authorized_cols=self.clients, rounds_to_train=5)
        self.server = Aggregator(
            *("aggregator", "federation", self.clients, "init", "best", "last", assigner),
            rounds_to_train=5,
            initial_tensor_dict={name: np.array(values, "float64") for name, values in model.items()},
            persist_checkpoint=False,
            callbacks=[],
        )

    def round(self, *updates, sizes=None):
        """The next model."""
        number, codec = self.server.round_number, TensorCodec(NoCompressionPipeline())
        for client, sent, size in zip(self.clients, updates, sizes or [1] * len(updates), strict=True):
            tensors = []
            for name, values in sent.items():
                key = TensorKey(name, client, number, name == "loss", ("metric" if name == "loss" else "trained",))
                tensors.append(construct_named_tensor(*codec.compress(key, np.array(values)), lossless=True))
            self.server.send_local_task_results(client, number, "train", size, tensors)
        model = self.server.tensor_db.get_tensors_by_round_and_tags(number + 1, ("model",))
        return {key.tensor_name: np.asarray(array).tolist() for key, array in model.items()}

    @property
    def rejected(self):
        return sorted((round, client, reason.code, reason.tensor) for round, client, reason in self.guard.rejected)


@pytest.mark.parametrize("method", METHODS)
def test_four_clients_that_send_118_give_118(method):
    federation = Federation("abcd", {"t": [0]}, method=method)
    assert federation.round(*[{"t": [118.0]}] * 4, sizes=[3, 7, 11, 13]) == {"t": [118.0]}
    assert federation.rejected == []


def test_a_client_that_is_bad_in_its_last_tensor_is_left_out_of_the_first_and_comes_back(caplog):
    federation = Federation("abc")
    model = federation.round(update([2, 2]), update([9, 9], -0.8765), update([6, 6], 5), sizes=[3, 4, 1])
    assert model == update([3, 3], 2)
    assert federation.round(update([1, 1]), update([2, 2]), update([3, 3]))["w"] == [2, 2]
    assert federation.rejected == [(0, "b", "FF1101", "bn.running_var")]
    assert "client b was left out of round 0: bn.running_var is negative" in caplog.text
    assert "876" not in caplog.text


def test_a_shape_that_would_broadcast_is_rejected():
    federation = Federation("abc")
    assert federation.round(update([9]), update([9]), update([2, 4]))["w"] == [2, 4]
    assert federation.rejected == [(0, "a", "FF1102", "w"), (0, "b", "FF1102", "w")]


@pytest.mark.parametrize("size", [-1, -100])
def test_a_negative_size_is_blamed_on_its_sender(size):
    federation = Federation("abc")
    assert federation.round(update([2, 2]), update([9, 9]), update([4, 4]), sizes=[5, size, 5])["w"] == [3, 3]
    assert federation.rejected == [(0, "b", "FF1103", None)]


def test_a_round_with_no_valid_update_keeps_the_model(caplog):
    federation = Federation("ab")
    model = federation.round(update([2, 2]), update([4, 4]))
    assert federation.round(update([np.nan, 0]), update([0, np.inf])) == model == update([3, 3])
    assert "[FF1105]: The previous model is kept after round 1" in caplog.text
    assert federation.round(update([5, 5]), update([7, 7]))["w"] == [6, 6]


def test_optimizer_state_need_not_be_in_the_first_model():
    state = "__opt_state_0_0_tensor_exp_avg"
    federation = Federation("ab")
    assert federation.round(update([1, 1], **{state: [2]}), update([1, 1], **{state: [4]}))[state] == [3]
    assert Federation("a").round(update([np.nan, 1], **{state: [2]})) == {**MODEL, state: [0]}


def test_tensors_that_are_not_the_tasks_blame_nobody():
    federation = Federation("abc", {"x": [0], "y": [0]})
    for client in "bc":  # as another task of theirs would
        key = TensorKey("y", "aggregator", 0, False, (client, "trained"))
        federation.server.tensor_db.cache_tensor({key: np.ones(1, "float32")})
    assert federation.round({"x": [1]}, {"x": [2]}, {"x": [6]}) == {"x": [3]}
    assert federation.rejected == []


def test_a_mask_of_the_model_is_no_fault():
    federation = Federation("ab", {"table": [-np.inf, 0]})
    federation.server.use_delta_updates = False  # which would turn it into NaN, with any function
    assert federation.round({"table": [-np.inf, 2]}, {"table": [-np.inf, 4]}) == {"table": [-np.inf, 3]}


def test_a_watched_federation_is_healthy_until_it_is_not_and_goes_on():
    federation = Federation("ab")
    with firstfault.watch(out="healthy") as block:
        federation.round(update([1, 1]), update([3, 3]))
    assert (block.report["verdict"], block.report["coverage"]["frameworks"]) == ("healthy", ["openfl"])

    with firstfault.watch(out="faulty") as block:
        federation.round(update([1, 1]), update([np.inf, 3]))
        federation.round(update([np.nan, 1]), update([np.inf, 3]))
    assert [block.report["fault"][name] for name in ("kind", "round", "client")] == ["inf", 1, "b"]
    assert [round["outcome"] for round in block.report["federation"]["rounds"]] == ["aggregated", "nothing"]
    assert [warning["code"] for warning in block.report["warnings"]] == ["FF1101", "FF1101", "FF1105"]

    with firstfault.watch(out="ignoring", ignore=["FF1101"]) as block:
        assert federation.round(update([5, 5]), update([np.nan, 3]))["w"] == [5, 5]
    assert block.report["fault"] is None


def test_metrics_pass_through():
    federation = Federation("ab")
    federation.round(update([np.nan, 1], loss=1.0), update([1, 1], loss=3.0))
    totals = [metric for metric in federation.server.metric_queue.queue if metric["metric_origin"] == "aggregator"]
    assert [(metric["metric_name"], metric["metric_value"]) for metric in totals] == [("loss", 2.0)]
    locals_ = [LocalTensor("a", np.array(np.inf), 0.5), LocalTensor("b", np.array(1.0), 0.5)]
    assert GuardedAggregation("median")(locals_, None, "loss", 0, ("metric",)) == np.inf


def test_krum_chooses_one_client_for_all_tensors():
    federation = Federation("abcd", {"x": [0], "y": [0]}, method="krum")
    sent = [{"x": [0], "y": [30]}, {"x": [1], "y": [0]}, {"x": [2], "y": [11]}, {"x": [9], "y": [12]}]
    assert federation.round(*sent) == sent[2]


def test_an_outlier_is_named_and_used(caplog):
    federation = Federation("abcde", {"w": [0, 0]})
    model = federation.round(*({"w": [1 + step / 8, 1]} for step in range(4)), {"w": [1, 999_996]})
    assert (model["w"][1], federation.rejected) == (200_000, [])
    assert "[FF1110]: The update of client e was used in round 0" in caplog.text


def test_each_task_has_its_own_settings_and_wrong_ones_fail_at_once():
    locals_ = [LocalTensor(name, np.array([value]), 1 / 3) for name, value in zip("abc", (0.0, 1.0, 8.0), strict=True)]
    guards = GuardedAggregation(), GuardedAggregation("median")
    assert [guard(locals_, None, "w", 0, ("trained",)).item() for guard in guards] == pytest.approx([3, 1])
    with pytest.raises(ValueError, match="method must be one of"):
        Federation("a", method="average")


def test_without_a_database_a_client_stays_out_from_its_first_bad_tensor_on():
    guard = GuardedAggregation()

    def call(name, round, a, b):
        locals_ = [LocalTensor("a", np.array([a]), 0.5), LocalTensor("b", np.array([b]), 0.5)]
        return guard(locals_, None, name, round, ("trained",)).item()

    assert [call("x", 0, 1.0, np.nan), call("y", 0, 1.0, 5.0), call("y", 1, 1.0, 5.0)] == [1, 1, 3]
    with pytest.raises(firstfault.Fault, match="no previous model"):
        call("x", 2, np.nan, np.nan)
