"""Which updates aggregation rejects, which it only warns of, and which it must leave in peace."""

import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch

import firstfault
from firstfault.aggregation import RunningMean, find_outliers, inspect_update, is_statistic

METHODS = ["mean", "median", "trimmed_mean", "krum", "similarity", "running"]
INF = np.inf


def run(updates, weights=None, method="mean", **options):
    if method != "running":
        return firstfault.aggregate(updates, weights, method, **options)
    mean = RunningMean(**options)
    for update, weight in zip(updates, weights or [1] * len(updates), strict=True):
        mean.add(update, weight)
    return mean.finish()


def client(seed, drift=0.01):
    start, noise = np.random.default_rng(0), np.random.default_rng(seed + 1)
    return {
        "fc.weight": (start.standard_normal((50, 70)) + drift * noise.standard_normal((50, 70))).astype("float32"),
        "bn.running_var": noise.uniform(0.5, 2, 50).astype("float32"),
        "bn.num_batches_tracked": np.array(100 + seed),
    }


def with_last(name, value):
    update = client(9)
    update[name].flat[-1] = value
    return update


BAD = [
    (with_last("fc.weight", np.nan), 1, "FF1101", "nan", "fc.weight", "NaN in 1 of its 3,500 values"),
    (with_last("fc.weight", np.nan), 0, "FF1101", "nan", "fc.weight", "NaN"),
    (with_last("fc.weight", -INF), 1, "FF1101", "inf", "fc.weight", "-Inf"),
    (with_last("bn.running_var", INF), 1, "FF1101", "inf", "bn.running_var", "Inf"),
    (with_last("bn.running_var", -0.85), 1, "FF1101", "state", "bn.running_var", "-0.85"),
    ({**client(9), "more": np.ones(1)}, 1, "FF1102", "names", "more", "has more"),
    (dict(list(client(9).items())[1:]), 1, "FF1102", "names", "fc.weight", "lacks fc.weight"),
    ({**client(9), "bn.running_var": np.ones(1, "f")}, 1, "FF1102", "shape", "bn.running_var", "(1,), against (50,)"),
    ({**client(9), "bn.running_var": np.ones(50)}, 1, "FF1102", "type", "bn.running_var", "float64, against float32"),
    ({**client(9), "fc.weight": np.array(["1"])}, 1, "FF1102", "type", "fc.weight", "cannot be aggregated"),
    ({**client(9), "fc.weight": torch.ones(1, device="meta")}, 1, "FF1102", "type", "fc.weight", "cannot be read"),
    ({**client(9), "fc.weight": torch.nn.UninitializedParameter()}, 1, "FF1102", "type", "fc.weight", "cannot be read"),
    (None, 1, "FF1102", "type", None, "NoneType"),
    ({}, 1, "FF1102", "names", None, "no tensor"),
    (client(9), -1, "FF1103", "weight", None, "negative"),
    (client(9), np.nan, "FF1103", "weight", None, "not finite"),
    (client(9), 10**400, "FF1103", "weight", None, "not finite"),
    (client(9), np.complex64(1), "FF1103", "weight", None, "not a number"),
    (client(9), "3", "FF1103", "weight", None, "not a number"),
]


@pytest.mark.parametrize("case", range(len(BAD)))
def test_a_bad_update_is_named_and_leaves_no_trace(case):
    bad, weight, code, kind, tensor, text = BAD[case]
    good, weights = [client(seed) for seed in range(5)], [3, 1, 4, 1, 5]
    for method in METHODS:
        alone = run(good, weights, method)
        for at, like in ((0, None), (2, None), (5, client(0))):
            outcome = run([*good[:at], bad, *good[at:]], [*weights[:at], weight, *weights[at:]], method, like=like)
            assert list(outcome.rejected) == [at]
            reason = outcome.rejected[at]
            assert (reason.code, reason.kind, reason.tensor) == (code, kind, tensor)
            assert text in reason
            assert [a.tobytes() for a in outcome.result.values()] == [a.tobytes() for a in alone.result.values()]
    assert inspect_update(bad, weight, like=client(0)).reason == reason


@pytest.mark.parametrize("method", METHODS)
def test_names_match_by_name(method):
    updates = [{"a": np.array([1.0]), "b": np.array([5.0])}, {"b": np.array([5.0]), "a": np.array([1.0])}]
    assert run(updates, method=method).result == {"a": 1, "b": 5}
    assert list(run(updates, method=method, like=updates[1]).result.items()) == [("a", 1), ("b", 5)]


@pytest.mark.parametrize("method", ["mean", "running"])
def test_only_valid_updates_have_a_say_in_the_structure(method):
    broken = {"w": np.full(3, np.nan)}
    outcome = run([broken, broken, {"w": np.ones(2)}], method=method)
    assert (list(outcome.rejected), outcome.notes) == ([0, 1], [])
    tied = run([{"w": np.ones(3)}, {"w": np.ones(2)}], method=method)
    assert list(tied.rejected) == [1]
    assert "which is right is unknown" in tied.notes[0]
    outvoted = run([{"w": np.ones(3)}] * 2 + [{"w": np.ones(2)}], method=method, like={"w": np.zeros(2)})
    assert list(outvoted.rejected) == [0, 1]


def test_a_rejected_update_does_not_choose_the_array_type():
    assert type(run([np.full(2, np.nan, "float32"), torch.ones(2)]).result) is torch.Tensor


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("updates", "weights", "text", "rejected"),
    [
        ([], [], "no update", []),
        ([[np.full(1, np.nan)], [np.full(1, INF)]], [1, 1], "update 0: tensor 0 holds NaN", [0, 1]),
        ([{"w": np.full(2, INF)}] * 5, [1] * 5, "and 2 more", [0, 1, 2, 3, 4]),
        ([[np.ones(1)], [np.full(1, np.nan)], [np.ones(1)]], [0, 1, 0], "add up to zero", [1]),
    ],
)
def test_nothing_to_aggregate_is_a_fault(updates, weights, text, rejected, method):
    with pytest.raises(firstfault.Fault, match=text) as raised:
        run(updates, weights, method)
    report = raised.value.report
    assert (report["fault"]["code"], report["fault"]["phase"]) == ("FF1105", "aggregate")
    assert list(report["rejected"]) == rejected


def causal(dtype="float32"):
    return np.triu(np.full((9, 9), -INF), 1).astype(dtype)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize(("name", "has_model"), [("attn_mask", False), ("7", False), ("attn.bias", True)])
def test_a_mask_is_healthy(name, has_model, dtype, method):
    updates = [{**client(seed), name: causal(dtype)} for seed in range(5)]
    like = updates[0] if has_model else None
    outcome = run(updates, [1, 0, 2, 3, 4], method, like=like)
    assert (outcome.rejected, outcome.outliers, inspect_update(updates[1], like=like).reason) == ({}, {}, None)
    np.testing.assert_array_equal(outcome.result[name], causal(dtype))
    plain = run([client(seed) for seed in range(5)], [1, 0, 2, 3, 4], method)
    np.testing.assert_array_equal(outcome.result["fc.weight"], plain.result["fc.weight"])


@pytest.mark.parametrize("value", [-INF, INF, np.nan])
@pytest.mark.parametrize("like", [None, {"attn_mask": causal()}])
def test_damage_inside_a_mask_is_not(like, value):
    updates = [{"attn_mask": causal()} for _ in range(3)]
    updates[0]["attn_mask"][5, 0] = value
    outcome = run(updates, like=like)
    assert list(outcome.rejected) == [0]
    np.testing.assert_array_equal(outcome.result["attn_mask"], causal())


def test_a_stray_infinity_needs_the_model_or_every_client_behind_it():
    banned, open_ = {"head.bias": np.array([1, -INF, 2])}, {"head.bias": np.ones(3)}
    assert run([banned] * 3).rejected == run([banned], like=banned).rejected == {}
    assert list(run([banned, banned, open_]).rejected) == [0, 1]
    assert list(run([banned, open_], method="running").rejected) == [0]
    with pytest.raises(firstfault.Fault):
        run([banned] * 3, like=open_)
    overflowed = {"fc.weight": np.array([1, INF])}
    assert inspect_update(overflowed, like=overflowed).reason.kind == "inf"


def test_inspection_measures_the_whole_update():
    seen = inspect_update({"a": np.array([3, np.nan], "float16"), "b": torch.tensor([-4, INF]), "c": np.array(0)})
    assert (seen.count, seen.nan, seen.inf, seen.min, seen.max, seen.norm) == (5, 1, 1, -4, 3, 5)
    assert inspect_update([np.array([3.0, 4.0])], like=[np.ones(3)]).norm == 5


def test_a_list_gets_its_roles_from_a_model_or_from_names():
    net = torch.nn.BatchNorm1d(2)
    good = [tensor.numpy().copy() for tensor in net.state_dict().values()]
    bad = [*good[:3], -good[3], good[4]]
    blind = run([good, good, bad])
    assert blind.rejected == {}
    assert "roles of unnamed tensors are unknown (4 here)" in blind.notes[0]
    for options in ({"like": net}, {"like": net.state_dict()}, {"roles": net}, {"roles": list(net.state_dict())}):
        outcome = run([good, good, bad], **options)
        assert (outcome.rejected[2].tensor, outcome.notes, type(outcome.result)) == ("running_var", [], list)
    for roles in ({3: "variance"}, ["parameter", "parameter", "statistic", "variance", "counter"]):
        assert run([good, good, bad], roles=roles).rejected[2].tensor == "3"
    assert inspect_update(good[:4], roles=net).reason.kind == "names"
    assert "lists 4 tensors, against 5" in run([good, good[:4]], like=net).rejected[1]


@pytest.mark.parametrize("method", ["mean", "running"])
def test_the_change_of_a_variance_may_be_negative(method):
    updates = [{"bn.running_var": np.array([-0.5])}, {"bn.running_var": np.array([-0.25])}]
    with pytest.raises(firstfault.Fault, match="pass deltas=True"):
        run(updates, method=method)
    assert run(updates, method=method, deltas=True).result == {"bn.running_var": -0.375}
    assert inspect_update(updates[0], deltas=True).reason is None


def test_statistics_are_known_by_name():
    statistics = "bn1.running_mean 1.running_var bn.num_batches_tracked bn/moving_variance:0 batch_stats/Norm_0/mean"
    assert all(map(is_statistic, [*statistics.split(), "bn/var/value", "normalization/count"]))
    assert not any(map(is_statistic, ["bn.weight", "bn/gamma", "running_head.bias", "log_var", "3", "", "\udc80"]))


@pytest.mark.parametrize("method", METHODS[:-1])
@pytest.mark.parametrize("drift", [0.5, 1e30])
def test_far_updates_are_named_whatever_their_place_and_weight(drift, method):
    for far in ([0], [6], [2, 3, 4]):
        updates = [client(seed, drift if seed in far else 0.01) for seed in range(7)]
        weights = [4 if seed in far else 1 for seed in range(7)]
        outcome = run([None, *updates], [1, *weights], method)
        assert list(outcome.outliers) == [seed + 1 for seed in far]
        assert outcome.outliers == find_outliers([None, *updates], weights=[1, *weights])
        assert outcome.warnings[0].startswith(f"update {far[0] + 1} is far from its peers")
        assert outcome.warnings[0].endswith("above all in fc.weight")


def test_statistics_are_far_only_by_orders_of_magnitude():
    updates = [client(seed) for seed in range(5)]
    updates[1]["bn.running_var"] *= 50
    updates[3]["bn.running_var"] *= 255**2
    updates[4]["bn.num_batches_tracked"] *= 10**6
    outliers = find_outliers(updates)
    assert list(outliers) == [3]
    assert outliers[3].endswith("above all in bn.running_var")


def test_among_few_or_equal_values_only_a_gross_difference_counts():
    assert find_outliers([[1.0], [1.001], [1.02]]) == find_outliers([[1.0], [1.0], [1.5]]) == {}
    assert list(find_outliers([[1.0], [1.1], [0.9], [1e3]])) == list(find_outliers([[1.0]] * 3 + [[1e3]])) == [3]


def test_clients_with_unlike_data_are_not_outliers():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.ReLU(), torch.nn.Linear(16, 6))
    start = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    steps, updates = [1, 2, 2, 3, 10, 100], []
    for label, count in enumerate(steps):
        net.load_state_dict(start)
        optimizer = torch.optim.SGD(net.parameters(), 0.02)
        for _ in range(count):
            optimizer.zero_grad()
            inputs = torch.randn(16, 8) * 3**label
            torch.nn.functional.cross_entropy(net(inputs), torch.full((16,), label)).backward()
            optimizer.step()
        updates.append({name: tensor.clone() for name, tensor in net.state_dict().items()})
    assert run(updates, steps).warnings == run([list(update.values()) for update in updates], steps).warnings == []


def test_a_running_mean_keeps_no_update_and_does_not_grow():
    mean, update = RunningMean(), np.ones(100)
    watcher = weakref.ref(update)
    mean.add({"w": update})
    del update
    assert watcher() is None
    tracemalloc.start()
    try:
        for _ in range(999):
            mean.add({"w": np.full(100, 2.0)})
        assert tracemalloc.get_traced_memory()[0] < 20_000
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(mean.finish().result["w"], 1.999)


def test_a_running_mean_answers_at_once_and_can_go_on():
    mean = RunningMean()
    assert [mean.add([np.ones(size)]) is None for size in (3, 2, 2, 3)] == [True, False, True, True]
    assert mean.add([np.full(2, 4.0)]) is None
    assert (list(mean.finish().rejected), mean.finish().result[0].tolist()) == ([0, 3], [2, 2])
    mean.add([np.full(2, 6.0)], 3)
    assert mean.finish().result[0].tolist() == [4, 4]


def test_a_running_mean_outlives_the_memory_of_its_model():
    mask = torch.nn.Parameter(torch.full((10_000_000,), -INF), requires_grad=False)
    mean, update = RunningMean({"w": mask}), {"w": torch.tensor(-INF).expand(len(mask))}
    mask.data = torch.zeros(1)
    assert mean.add(update, 0) is None


def test_a_running_mean_takes_updates_from_many_threads():
    mean = RunningMean()
    threads = [threading.Thread(target=mean.add, args=(np.full(300_000, float(i)),)) for i in range(9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_allclose(mean.finish().result, 4)
