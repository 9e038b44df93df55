"""The server optimizers."""

import io
import pickle

import numpy as np
import pytest
import torch
from paths import STORED

import firstfault
from firstfault.aggregation import FedAdagrad, FedAdam, FedAvgM, FedYogi

OPTIMIZERS = [FedAvgM, FedAdam, FedYogi, FedAdagrad]


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))


def trained(state, seed):
    """What a client sends whose activations vary far less than BatchNorm at first assumes."""
    random = torch.Generator().manual_seed(seed)
    update = {name: value + 0.05 * torch.randn(value.shape, generator=random) for name, value in state.items()}
    update["1.running_var"] = 0.01 + 0.01 * torch.rand(4, generator=random)
    update["1.num_batches_tracked"] = state["1.num_batches_tracked"] + 118
    return update


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("form", ["module", "names", "list", "numbered"])
def test_statistics_are_only_averaged(form, optimizer):
    state = network().state_dict()
    given = {
        "list": lambda update: list(update.values()),
        "numbered": lambda update: {str(place): value for place, value in enumerate(update.values())},
    }.get(form, dict)
    server = optimizer(network() if form == "module" else given(state))
    for number in range(4):
        updates = [trained(state, 3 * number + seed) for seed in range(3)]
        outcome = server.step(map(given, updates))
        values = outcome.result if form == "list" else outcome.result.values()
        state, mean = dict(zip(state, values, strict=True)), firstfault.aggregate(updates).result
        averaged = [name for name in state if torch.equal(state[name], mean[name])]
        if number > 0:
            assert averaged == ["1.running_mean", "1.running_var", "1.num_batches_tracked"]
    assert state["1.num_batches_tracked"] == 4 * 118
    guessed = ["Only averaged, for looking like running statistics: tensor 4, tensor 5."]
    assert outcome.notes[1:] == (guessed if form in ("list", "numbered") else [])


def test_any_buffer_of_a_module_is_a_statistic():
    module = torch.nn.Linear(1, 1, bias=False)
    module.register_buffer("level", torch.zeros(1))
    torch.nn.init.zeros_(module.weight)
    update = {"weight": torch.ones(1, 1), "level": torch.ones(1)}
    assert FedAvgM(module, lr=2).step([update]).result == {"weight": 2, "level": 1}
    assert FedAvgM(module, lr=2, roles={"level": "parameter"}).step([update]).result["level"] == 2
    assert module.weight == 0


def test_an_unnamed_vector_that_may_be_a_variance_stays_positive():
    server = FedAvgM([np.ones(2), np.array([1.0, -1.0])])
    update = [np.full(2, 0.1), np.array([0.1, -0.1])]
    server.step([update])
    outcome = server.step([update])
    np.testing.assert_allclose(outcome.result, [[0.1, 0.1], [-0.71, 0.71]])
    assert outcome.notes[1].endswith("tensor 0.")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_the_widest_change_overflows_no_square(dtype, optimizer):
    top = np.finfo(dtype).max
    server = optimizer({"w": np.array([0, -top], dtype)}, lr=0.25)
    small = optimizer({"w": np.array([0, -1e4])}, lr=0.25)
    for _ in range(2):
        result = server.step([{"w": np.full(2, top)}]).result["w"]
        wanted = small.step([{"w": np.full(2, 1e4)}]).result["w"]
    if optimizer is FedAvgM:
        np.testing.assert_allclose(result / top, wanted / 1e4, rtol=2e-3)
    else:
        np.testing.assert_allclose(result, [wanted[0], -top], rtol=2e-3)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_model_that_no_client_changes_stays_as_it_is(optimizer):
    model = {"w": np.array([1e-310, 3, -1e308]), "scores": np.array([0, -np.inf], "float16")}
    server = optimizer(model)
    for _ in range(2):
        np.testing.assert_equal(server.step([model] * 3).result, model)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_round_that_raises_changes_nothing(optimizer):
    def update(first, second):
        return {"a": np.array([first], "float16"), "b": np.array([second], "float16")}

    server = optimizer(update(0, 60_000))
    server.step([update(1, 60_000)])
    before = server.state_dict()
    with pytest.raises(firstfault.Fault, match="FF1105"):
        server.step([update(np.nan, 1)])
    server.lr = 30_000
    with pytest.raises(firstfault.Fault, match="takes 1 value of b beyond the range of float16") as raised:
        server.step([update(1, 65_000), update(np.nan, 1)])
    report = raised.value.report
    assert (report["fault"]["code"], report["fault"]["tensor"], list(report["rejected"])) == ("FF1104", "b", [1])
    np.testing.assert_equal(server.state_dict(), before)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_saved_state_goes_on_to_the_same_bits(optimizer):
    server, resumed, file = optimizer(network()), optimizer(network()), io.BytesIO()
    result = server.step([trained(server.model, 0)]).result
    torch.save(server.state_dict(), file)
    updates = [trained(result, seed) for seed in (1, 2, 3)]
    result["0.weight"].zero_()  # the caller's to change
    file.seek(0)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    unpickled = pickle.loads(pickle.dumps(server))
    for _ in range(2):
        wanted = server.step(updates, method="median").result
        for other in (resumed, unpickled):
            torch.testing.assert_close(other.step(updates, method="median").result, wanted, rtol=0, atol=0)
    assert resumed.rounds == 3


def test_the_model_can_be_replaced():
    server = FedAvgM({"w": np.zeros(1)}, lr=0.5)
    server.model = {"w": np.full(1, 4.0)}
    assert server.step([{"w": np.full(1, 6.0)}]).result == server.model == {"w": 5}


def test_misuse_gets_a_clear_error():
    model = {"w": np.zeros(1)}
    server = FedAdam(model)
    state = server.state_dict()
    for act, message in [
        (lambda: FedAvgM(model, momentum=1), "momentum must be at least 0 and below 1"),
        (lambda: FedYogi(model, lr=float("nan")), "lr must be positive"),
        (lambda: FedAdagrad(model, tau=0), "tau must be positive"),
        (lambda: FedAdam(model, betas=(0.9,)), "two numbers"),
        (lambda: server.load_state_dict(model), "not the state of a server optimizer"),
        (lambda: FedYogi(model).load_state_dict(state), "that of 'adam'"),
        (lambda: FedAdam({"w": np.zeros(2)}).load_state_dict(state), "another model"),
        (lambda: FedAdam(model, roles={"w": "statistic"}).load_state_dict(state), "other roles"),
        (lambda: server.load_state_dict({**state, "moments": {"w": np.full(2, np.nan)}}), "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            act()


def test_an_optimizer_and_an_outcome_from_before_the_modules_moved_still_load():
    server, outcome = pickle.loads((STORED / "optimizer.pickle").read_bytes())
    assert (type(server), outcome.rejected[1].code) == (FedAdam, "FF1101")
    fresh = FedAdam({"w": np.ones(2), "bn.running_var": np.ones(1)})
    updates = [{"w": np.array([2.0, 3.0]), "bn.running_var": np.ones(1)}]
    np.testing.assert_allclose(fresh.step(updates).result["w"], outcome.result["w"])
    np.testing.assert_allclose(fresh.step(updates).result["w"], server.step(updates).result["w"])
    assert b"_numeric" not in pickle.dumps((FedAdam, outcome))
