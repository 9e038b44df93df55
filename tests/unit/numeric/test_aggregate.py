"""`firstfault.aggregate`: its methods, and the containers and arrays that it takes and gives."""

import pickle
import sys
from collections import OrderedDict, namedtuple
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import scipy.stats
import support
import torch

import firstfault
from firstfault.aggregation import RunningMean

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
METHODS = ["mean", "median", "trimmed_mean", "krum", "similarity", "running"]


def combine(updates, weights=None, method="mean", **options):
    if method != "running":
        return firstfault.aggregate(updates, weights, method, **options).result
    mean = RunningMean(**options)
    for update, weight in zip(updates, weights or [1] * len(updates), strict=True):
        assert mean.add(update, weight) is None
    return mean.finish().result


def normal(count, *shape, dtype="float32"):
    return np.random.default_rng(count).standard_normal((count, *shape)).astype(dtype)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 16, 17, 131])
def test_methods_agree_with_numpy_and_scipy(count):
    values, weights = normal(count, 7, 331), list(range(1, count + 1))
    exact = values.astype("float64")
    for method in ("mean", "running"):
        np.testing.assert_allclose(combine(values, weights, method), np.average(exact, 0, weights), 1e-7, 1e-12)
    np.testing.assert_array_equal(combine(values, weights, "median"), np.median(values, 0))
    np.testing.assert_array_equal(combine(exact, weights, "median"), np.median(exact, 0))
    for trim in (0, 0.1, 0.2, 0.49):
        result = combine(values, weights, "trimmed_mean", trim=trim)
        np.testing.assert_allclose(result, scipy.stats.trim_mean(exact, trim), 1e-7, 1e-12)


@pytest.mark.parametrize("scale", [1, 1e-200, 1e300])
def test_krum_chooses_the_updates_nearest_to_their_neighbours(scale):
    values = normal(9, 100, dtype="float64") * np.arange(9, 0, -1)[:, None]
    distances = np.sort(((values[:, None] - values[None]) ** 2).sum(2))
    ranking = np.argsort(distances[:, 1:6].sum(1))
    updates = [{"w": row * scale, "steps": np.array(10**6 * index)} for index, row in enumerate(values)]
    one = firstfault.aggregate(updates, method="krum", malicious=2)
    assert one.selected == [ranking[0]]
    np.testing.assert_equal(one.result, updates[ranking[0]])
    three = firstfault.aggregate(updates, range(9), "krum", malicious=2, select=3)
    assert (three.selected, three.notes) == (sorted(ranking[:3]), [])
    np.testing.assert_allclose(three.result["w"], np.average(values[ranking[:3]], 0, ranking[:3]) * scale)
    assert "needs 11 valid updates" in firstfault.aggregate(updates, method="krum", malicious=4).notes[0]


def test_similarity_weights_each_tensor_by_nearness_to_its_mean():
    values, weights = normal(4, 50, dtype="float64") * [[1], [1], [2], [5]], np.array([1, 2, 3, 4])
    distances = np.linalg.norm(values - values.mean(0), axis=1)
    nearness = 1 / (distances + 1e-5 * distances.max())
    shares = (nearness / nearness.sum() + weights / weights.sum()) / 2
    result = combine([{"w": row, "frozen": np.array([118.0])} for row in values], weights, "similarity")
    np.testing.assert_allclose(result["w"], shares @ values)
    assert result["frozen"] == [118]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", FLOATS + INTEGERS + ["bool", "complex64", ">f4"])
def test_equal_updates_come_back_bit_for_bit(name, method):
    bits = np.frombuffer(np.random.default_rng(0).bytes(8 * 300), name) if name != "bool" else np.arange(9) > 4
    with np.errstate(invalid="ignore"):
        values = np.concatenate([bits[np.isfinite(bits)], np.array([-0.0, 118]).astype(name)]).astype(name)
    result = combine([values.copy() for _ in range(7)], [0.1, 3, 7, 1e-9, 0, 11, 1e9], method)
    assert (result.dtype, result.tobytes()) == (values.dtype, values.tobytes())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", FLOATS)
def test_the_largest_values_and_weights_do_not_overflow(name, method):
    top = float(ml_dtypes.finfo(name).max)
    rows = [[top, top, -top], [top, top / 2, top], [top, top, -top], [top, top / 2, top]]
    result = combine(np.array(rows).astype(name), [sys.float_info.max] * 4, method).astype("float64")
    wanted = rows[0] if method == "krum" else [top, 0.75 * top, 0]
    np.testing.assert_allclose(result / top, np.array(wanted) / top, atol=float(ml_dtypes.finfo(name).eps))


@pytest.mark.parametrize("method", ["mean", "running"])
@pytest.mark.parametrize("name", INTEGERS)
def test_integers_are_exact_and_rounded_to_even(name, method):
    limits, weights = np.iinfo(name), [1, 1000, 3, 996]
    values = np.random.default_rng(1).integers(limits.min, limits.max, (4, 70), name, endpoint=True)
    values[:, 0], values[:, 1] = [limits.max, limits.max - 1, limits.max, limits.max], [0, 1, 0, 0]
    wanted = [round(Fraction(sum(map(int.__mul__, column, weights)), 2000)) for column in values.T.tolist()]
    assert combine(values, weights, method).tolist() == wanted
    assert combine([torch.from_numpy(row) for row in values], weights, method).tolist() == wanted
    medians = [round(Fraction(sum(sorted(column)[1:3]), 2)) for column in values.T.tolist()]
    assert combine(values, method="median").tolist() == medians


def test_booleans_are_voted_on():
    votes = np.array([[1, 1, 0], [1, 0, 0], [0, 0, 1]], bool)
    assert combine(votes).tolist() == combine(votes, method="median").tolist() == [True, False, False]
    assert combine(votes, [1, 1, 5]).tolist() == [False, False, True]


def unaligned(values):
    return np.frombuffer(b"x" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)


@pytest.mark.parametrize("method", METHODS)
def test_any_mix_of_layouts_and_frameworks_gives_the_same_bits_and_is_left_alone(method):
    values = normal(7, 5, 33, 41)
    values[3] = values[3, :1]
    forms = [
        unaligned(values[0]),
        np.asfortranarray(values[1]),
        values[2, ::-1, :, ::-1].copy()[::-1, :, ::-1],
        np.broadcast_to(values[3, 0], values[3].shape),
        torch.nn.Parameter(torch.tensor(values[4]).permute(2, 0, 1).contiguous().permute(1, 2, 0)),
        values[5].astype(">f4"),
        torch.tensor(values[6]).to_sparse(),
    ]
    before = values.copy()
    result = combine(forms, method=method)
    np.testing.assert_array_equal(result, combine(values, method=method))
    np.testing.assert_array_equal(values, before)
    np.testing.assert_array_equal(forms[4].detach(), before[4])
    assert result.flags.writeable
    assert not np.shares_memory(combine(values[:1], method=method), values)


Pair = namedtuple("Pair", "scale shift")


@pytest.mark.parametrize("method", METHODS)
def test_the_result_has_the_structure_of_an_update(method):
    def update():
        pair = Pair(np.float16(2), np.array(3))
        lists = [np.empty((0, 3)), (1.5, 7, True), torch.ones(2, dtype=torch.bfloat16), np.ones((1,) * 17)]
        return OrderedDict(z=pair, a={5: lists}, c=torch.tensor([1 + 2j]), s=np.complex64(1j), u=np.uint64(2**64 - 1))

    assert repr(combine([update(), update(), update()], method=method)) == repr(update())


def test_a_module_can_load_the_result():
    nets = [torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)) for _ in range(3)]
    for index, net in enumerate(nets):
        net[1].num_batches_tracked += 117 + index
    outcome = firstfault.aggregate([net.state_dict() for net in nets], like=nets[0])
    wanted = sum(net[0].weight for net in nets) / 3
    nets[0].load_state_dict(outcome.result)
    torch.testing.assert_close(nets[0][0].weight, wanted)
    assert (nets[0][1].num_batches_tracked, outcome.notes, outcome.warnings) == (118, [], [])
    assert outcome.result._metadata == nets[0].state_dict()._metadata


def test_jax_and_keras(tmp_path):
    source = """
        import firstfault, jax, jax.numpy as jnp, keras, numpy as np
        from firstfault.aggregation import FedAvgM
        def tree(x, var):
            return {"params": {"k": jnp.full((2, 2), x, "bfloat16")}, "batch_stats": {"bn": {"var": jnp.array([var])}}}
        outcome = firstfault.aggregate([tree(1, 1.0), tree(9, -1.0), tree(2, 2.0)])
        kernel = outcome.result["params"]["k"]
        print(isinstance(kernel, jax.Array), kernel.dtype, kernel[0, 0], outcome.rejected[1].tensor)

        model = keras.Sequential([keras.Input((2,)), keras.layers.BatchNormalization(name="bn")], name="net")
        update = [np.full(2, 0.25, "float32")] * 4
        outcome = FedAvgM(model, lr=2).step([update, [*update[:3], -update[3]]])
        print([float(array[0]) for array in outcome.result], outcome.rejected[1].tensor, outcome.notes)
    """
    result = support.plain(source, cwd=tmp_path, env={"JAX_PLATFORMS": "cpu", "KERAS_BACKEND": "jax"})
    assert result.stdout.splitlines() == [
        "True bfloat16 1.5 batch_stats/bn/var",
        "[-0.5, 0.5, 0.25, 0.25] net/bn/moving_variance []",
    ], result.stderr


def test_an_outcome_can_be_pickled():
    outcome = pickle.loads(pickle.dumps(firstfault.aggregate([{"w": np.ones(1)}, {"w": np.full(1, np.nan)}])))
    assert (outcome.rejected[1].code, outcome.rejected[1].tensor, outcome.result["w"]) == ("FF1101", "w", [1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "avg"}, ValueError, "method must be one of mean, median"),
        ({"weights": [1]}, ValueError, "2 updates but 1 weights"),
        ({"weights": 3}, TypeError, "weights must be a list"),
        ({"updates": {"w": np.ones(1)}}, TypeError, "updates must be a list"),
        ({"trim": 0.1}, ValueError, "trim is an option of the method 'trimmed_mean'"),
        ({"method": "trimmed_mean", "trim": 0.5}, ValueError, "below 0.5"),
        ({"method": "krum", "select": 0}, ValueError, "select must be 1 or more"),
        ({"method": "krum", "malicious": 1.5}, TypeError, "malicious must be an integer"),
        ({"threads": -1}, ValueError, "threads must be 0 or more"),
        ({"like": "model"}, TypeError, "like must be a model"),
        ({"roles": {"w": "bias"}}, ValueError, "must be one of parameter"),
        ({"roles": {"v": "variance"}}, ValueError, "'v', which is not a tensor"),
        ({"roles": ["a", "b"]}, ValueError, "neither by name nor by position"),
        ({"roles": 3}, TypeError, "roles must be"),
    ],
)
def test_misuse_gets_a_clear_error(options, error, message):
    with pytest.raises(error, match=message):
        firstfault.aggregate(**{"updates": [{"w": np.ones(1)}] * 2, **options})


def test_a_flat_mapping_of_numpy_arrays_gets_every_check_that_a_nested_one_does():
    ones = np.ones(2, "float32")
    updates = [{1: ones}, {1: ones, "1": ones}, {}, {1: ones.astype("U3")}, {1: (3 * ones).astype(">f4")}]
    outcome = firstfault.aggregate(updates)
    assert outcome.result[1].tolist() == [2, 2] and list(outcome.rejected) == [1, 2, 3]
    assert "two of its tensors are named 1" in outcome.rejected[1]
    assert firstfault.aggregate([[np.ones((1,) * 17)]] * 2).result[0].ndim == 17
