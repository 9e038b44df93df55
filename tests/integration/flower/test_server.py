"""What the server makes of each sort of round, with real strategies and clients in one shared simulation."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from federating import nan_positions, statuses, training
from flwr.app import Array, Message, RecordDict
from flwr.server import strategy as older
from flwr.serverapp import strategy as newer
from integration.flower import apps
from integration.flower.apps import by_hand, fedavg, model, own_loop, start_older
from planting import survives_our_failures

import firstfault
from firstfault.guards.flower import guard

OTHERS = 0.01 * (1 + np.mean([0, 1, 3, 4]) / 10)  # what a round without client 2 adds to each weight
MOMENTUM = {"cls": newer.FedAvgM, "options": {"server_momentum": 0.9}}
OLDER_MOMENTUM = {"cls": older.FedAvgM, "server_momentum": 0.9}
MASKED = {"initial": model() | {"fc.weight": np.append(np.zeros(63, np.float32), np.float32("-inf"))}}
CONDUITS = """wrapper check _train _configure _aggregate _aggregate_evaluate _send_and_receive _push _pull _process"""


@pytest.fixture(scope="module")
def grid(simulation):
    with simulation(apps.client, apps.CLIENTS) as grid:
        yield grid


@pytest.fixture(scope="module")
def partitions(grid):
    replies = grid.send_and_receive([Message(RecordDict(), node, "query") for node in grid.get_node_ids()])
    return {str(reply.metadata.src_node_id): reply.content[""]["partition-id"] for reply in replies}


@pytest.fixture
def run(grid, partitions, tmp_path):
    """Return a function that watches a server, and gives its final model, its exception and the report."""

    def run(server, *arguments, on_fault="stop", ignore=(), **options):
        final = error = None
        try:
            with (block := firstfault.watch(out=tmp_path, on_fault=on_fault, ignore=ignore)):
                final = server(grid, *arguments, **options)
        except (firstfault.Fault, ZeroDivisionError, newer.strategy_utils.InconsistentMessageReplies) as raised:
            error = raised
        report = block.report
        warned = [warning["code"] for warning in report["warnings"]]
        return SimpleNamespace(final=final, error=error, report=report, fault=report["fault"], warned=warned)

    return run


def case(name, server, *expected, **options):
    return pytest.param(partial(server, **options), *expected, id=name)


def moved_by(result):
    return np.array(result.final["fc.weight"]) - np.linspace(-1, 1, 64)


@pytest.mark.parametrize(
    ("server", "warnings"),
    [
        case("plain", fedavg, []),
        case("mask", fedavg, [], **MASKED),
        case("personal models", apps.personal, []),
        case("models of two sizes", fedavg, [], trouble="sizes", cls=apps.BySize, everyone=True),
        case("metrics only", fedavg, [], trouble="nothing", everyone=True, initial={}),
        case("differences", own_loop, [], trouble="differences", own_mean=False),
        case("variance", fedavg, ["FF1101"], trouble="variance"),
        case("part of the model", fedavg, [], trouble="part", everyone=True),
        case("by hand", by_hand, []),
        case("older", start_older, []),
        case("no evaluate function", lambda grid: apps.start(grid, newer.FedAvg(min_train_nodes=5)), ["FF1107"]),
        case("far", fedavg, ["FF1110"], trouble="far"),
        case("careful", fedavg, ["FF1101"], trouble="nan", cls=apps.Careful),
        case("a sum that stays finite", fedavg, ["FF1111"], cls=apps.Summing, rounds=3),
        case("guarded differences", own_loop, [], trouble="differences", own_mean=False, wrap=guard),
        case("guarded sizes", fedavg, [], trouble="sizes", cls=apps.BySize, wrap=guard, everyone=True),
    ],
)
def test_healthy_runs_go_to_their_end(run, server, warnings):
    result = run(server)
    verdict = "suspect" if warnings else "healthy"
    assert (result.error, result.report["verdict"], result.warned) == (None, verdict, warnings)
    assert result.report["coverage"]["unwatched"] == []
    assert not any(map(nan_positions, result.final.values()))


@pytest.mark.parametrize("server", [fedavg, start_older, by_hand])
def test_each_round_is_in_the_report(run, server):
    first, second = training(run(server).report)[:2]
    assert (first["round"], second["round"], first["asked"], first["answered"]) == (1, 2, 5, 5)
    assert (first["outcome"], first["result"]["count"], first["result"]["nan"]) == ("aggregated", 77, 0)
    assert all(turn["weight"] == 10 and turn["update"]["max"] == 118 for turn in first["clients"])
    assert all(turn["seconds"] > 0 for turn in first["clients"])


def assert_client_2_is_named(result, partitions, code, tensor):
    fault = result.fault
    assert (fault["code"], fault["round"], fault["tensor"], result.report["stopped"]) == (code, 2, tensor, True)
    assert (fault["client"], partitions[fault["node"]]) == ("2", 2)


@pytest.mark.parametrize(
    ("server", "code", "tensor"),
    [
        case("nan at weight 0", fedavg, "FF1101", "fc.weight", trouble="nan at weight 0"),
        case("inf", fedavg, "FF1101", "fc.weight", trouble="inf"),
        case("own mean of nan", own_loop, "FF1101", "fc.weight", trouble="nan", own_mean=True),
        case("own mean of an error", own_loop, "FF1107", None, trouble="raise", own_mean=True),
        case("nothing", fedavg, "FF1102", None, trouble="nothing"),
        case("median", fedavg, "FF1101", "fc.weight", trouble="nan", cls=newer.FedMedian),
        case("shape", fedavg, "FF1102", "bn.bias", trouble="shape"),
        case("missing", fedavg, "FF1102", "bn.bias", trouble="missing"),
        case("negative", fedavg, "FF1103", None, trouble="negative"),
        case("by hand", by_hand, "FF1101", "fc.weight", trouble="nan"),
        case("older", start_older, "FF1101", "0", trouble="nan"),
        case("older and strict", start_older, "FF1107", None, trouble="raise", accept_failures=False),
    ],
)
def test_the_client_is_named(run, partitions, server, code, tensor):
    assert_client_2_is_named(run(server), partitions, code, tensor)


def test_an_ignored_tensor_does_not_hide_the_client(run, partitions):
    result = run(fedavg, "nan", initial=model() | {"best": np.array([np.nan])}, ignore=["best"])
    assert_client_2_is_named(result, partitions, "FF1101", "fc.weight")


def test_a_subclass_is_stopped_before_it_saves_a_bad_result(run, partitions):
    assert_client_2_is_named(run(fedavg, "nan", apps.Saving), partitions, "FF1101", "fc.weight")
    assert apps.Saving.saved == 1


@pytest.mark.parametrize(
    ("trouble", "error"),
    [
        ("raise", "FileNotFoundError: no site.csv"),
        ("raise lines", "RuntimeError: Error(s) in loading the table:\n\tcolumn: age is missing\nfound: 29 of 30"),
    ],
)
def test_a_clients_error_is_kept_whole(run, partitions, trouble, error):
    assert_client_2_is_named(result := run(fedavg, trouble), partitions, "FF1107", None)
    assert result.fault["cause"].endswith(f"answering: {error}")


@pytest.mark.parametrize(
    ("server", "code", "round", "tensor"),
    [
        case("bad start", fedavg, "FF0603", 1, "bn.bias", initial=model() | {"bn.bias": np.full(3, np.nan, "f4")}),
        case("nobody answers", fedavg, "FF1105", 1, None, trouble="raise", everyone=True),
        case("strict", start_older, "FF1105", 2, None, trouble="raise", accept_failures=False),
        case("echo", fedavg, "FF1109", 2, None, trouble="echo", everyone=True),
        case(
            "careful", fedavg, "FF1104", 2, "bn.running_var", trouble="nan", **MOMENTUM | {"cls": apps.CarefulMomentum}
        ),
        case("spoiled by hand", by_hand, "FF1104", 2, "bn.running_var", spoil=True),
        case("older momentum", start_older, "FF1104", 2, "4.running_var", **OLDER_MOMENTUM),
    ],
)
def test_no_client_is_blamed_for_what_none_did(run, server, code, round, tensor):
    fault = run(server, ignore=["FF1107"]).fault
    assert (fault["code"], fault["round"], fault["tensor"], fault["client"]) == (code, round, tensor, None)


def test_weights_of_0_explain_the_strategys_exception(run):
    fault = run(fedavg, "weightless", everyone=True).fault
    assert (fault["code"], fault["round"], fault["tensor"], fault["client"]) == ("FF1105", 1, None, None)
    assert "ZeroDivisionError" in fault["notes"][0]


def test_an_order_that_momentum_would_mix_up_is_a_fault(run):
    fault = run(fedavg, "order", everyone=True, **MOMENTUM).fault
    assert (fault["code"], fault["round"]) == ("FF1102", 1)


def test_a_sum_is_blamed_and_not_the_client_that_overflows(run):
    fault = run(fedavg, "overflow", apps.Summing, rounds=4).fault
    assert (fault["code"], fault["phase"], fault["round"], fault["client"]) == ("FF1111", "aggregate", 1, None)
    assert fault["location"]["function"] == "aggregate_train"


def test_an_exception_in_any_check_changes_nothing(grid, partitions):
    def program():  # the order of the replies moves the last bits
        final = apps.start(grid, newer.FedAvg(**apps.sampling()), rounds=1)
        return [np.round(values, 4).tolist() for values in final.values()]

    survives_our_failures(program, CONDUITS, at_least=20)


def test_warn_changes_nothing(run):
    result = run(fedavg, "nan", on_fault="warn")
    assert (result.error, result.fault["code"]) == (None, "FF1101")
    assert nan_positions(result.final["fc.weight"]) == [5]


@pytest.mark.parametrize(
    ("server", "rounds"),
    [
        case("nan", fedavg, [2], trouble="nan"),
        case("raise", fedavg, [2], trouble="raise"),
        case("older", start_older, [2], trouble="nan"),
        case("by hand", by_hand, [2, 3], trouble="nan"),
        case("pulled", by_hand, [2, 3], trouble="nan", pull=True),
    ],
)
def test_skip_leaves_the_client_out(run, server, rounds):
    result = run(server, on_fault="skip")
    assert (result.error, [skip["round"] for skip in result.report["skips"]]) == (None, rounds)
    np.testing.assert_allclose(moved_by(result), 0.012 + len(rounds) * OTHERS, atol=1e-6)
    assert list(statuses(training(result.report)[1]).values()).count("answered") == 4


def test_skipping_every_round_ends_in_an_empty_model(run):
    report = run(fedavg, "raise", everyone=True, on_fault="skip").report
    assert (report["fault"]["code"], report["stopped_by"]["code"]) == ("FF1107", "FF1109")
    assert "empty" in report["stopped_by"]["cause"]


@pytest.mark.parametrize(
    "server",
    [
        *(
            case(name, fedavg, trouble=name, wrap=guard)
            for name in ["nan", "shape", "missing", "negative", "variance", "nothing"]
        ),
        *(case(f"older {name}", start_older, trouble=name, wrap=guard) for name in ("nan", "variance", "missing")),
        case("pickled", fedavg, trouble="nan", wrap=apps.pickled),
        case("complex", fedavg, trouble="nan", wrap=guard, initial=model() | {"phases": np.ones(2, np.complex64)}),
    ],
)
def test_the_guard_gives_what_the_others_give_alone(run, server):
    result = run(server)
    assert (result.error, result.report["stopped"]) == (None, False)
    assert (result.fault["round"], result.fault["client"]) == (2, "2")
    np.testing.assert_allclose(moved_by(result), 0.012 + OTHERS, atol=1e-6)
    assert repr(result.final["bn.num_batches_tracked"]) == "118"


@pytest.mark.parametrize(
    ("server", "warnings", "moved"),
    [
        case("momentum", fedavg, [], 0.012 * 2.9, **MOMENTUM),
        case("older momentum", start_older, [], 0.012 * 2.9, **OLDER_MOMENTUM),
        case("order", fedavg, [], 0.012 * 2.9, trouble="order", everyone=True, **MOMENTUM),
        case("adam", fedavg, ["FF1101"], None, trouble="nan", cls=newer.FedAdam, options={"eta": 1.0}),
        case("mask", fedavg, [], None, **MOMENTUM, **MASKED),
    ],
)
def test_the_guard_keeps_server_momentum_off_statistics(run, server, warnings, moved):
    result = run(server, wrap=guard)
    assert (result.error, result.warned) == (None, warnings)
    np.testing.assert_allclose(result.final["bn.running_var"], 1 / 25, rtol=1e-5)
    if moved is not None:
        np.testing.assert_allclose([*moved_by(result), *result.final["bn.bias"]], moved, atol=1e-6)


@pytest.mark.parametrize("name", ["FedAvgM", "FedYogi", "FedAdagrad", "FedMedian", "FedTrimmedAvg"])
def test_a_guarded_strategy_takes_batch_norms_counter(run, name):
    initialize, options = Array.__init__, MOMENTUM["options"] if name == "FedAvgM" else {}
    result = run(fedavg, cls=getattr(newer, name), options=options, wrap=guard, rounds=1)
    assert (result.error, repr(result.final["bn.num_batches_tracked"])) == (None, "118")
    assert Array.__init__ is initialize


@pytest.mark.parametrize("seed", range(4))
def test_the_guard_keeps_the_noise_of_a_private_strategy(run, seed):
    np.random.seed(seed)  # Flower draws its noise from this generator
    result = run(fedavg, wrap=apps.private, rounds=4, **MOMENTUM)
    assert (result.error, result.report["verdict"]) == (None, "healthy")
    assert min(result.final["bn.running_var"]) >= 0
    assert len(set(result.final["bn.running_mean"])) == 3


def test_the_guard_returns_no_empty_model(grid):
    with pytest.raises(firstfault.Fault, match=r"^fault\[FF1109\]"):
        fedavg(grid, "nan", wrap=guard, everyone=True)


def test_the_client_mod_withholds_a_bad_update(run):
    result = run(fedavg, "nan", mod=True)
    fault = result.fault
    assert (result.error, fault["code"], fault["client"], fault["tensor"]) == (None, "FF1101", "2", "fc.weight")
    assert "withheld" in fault["cause"]
    np.testing.assert_allclose(moved_by(result), 0.012 + OTHERS, atol=1e-6)


def test_a_subclass_saves_the_statistics_that_the_guard_has_repaired(run):
    result = run(fedavg, wrap=apps.pickled, **MOMENTUM | {"cls": apps.SavingMomentum})
    assert (result.error, apps.Saving.saved) == (None, 2)
    assert apps.Saving.variance == pytest.approx(min(result.final["bn.running_var"])) == pytest.approx(0.04)


def test_the_older_servers_timeout_is_named(run, partitions):
    result = run(start_older, "sleep", timeout=apps.TIMEOUT)
    assert_client_2_is_named(result, partitions, "FF1106", None)
    assert f"limit of {apps.TIMEOUT} s" in result.fault["cause"]
    assert "round_timeout" in result.fault["fix"]
