"""Many small federations in one simulation, since Ray takes seconds to start. Each has a `watch` block of its own.

What each client is to do wrong travels in the messages' config.
"""

import json
import pickle
import sys
import time
import traceback

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig
from flwr.server import strategy as older
from flwr.server.compat import start_grid
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as newer
from flwr.simulation import run_simulation
from planting import survives_our_failures

import firstfault
from firstfault.guards.flower import guard, guard_mod

CLIENTS = 5
CULPRIT = 2
CONDUITS = """wrapper safely is_watching _start _train _configure _configure_train _configure_evaluate _aggregate
    _aggregate_evaluate _send_and_receive _push _pull"""


def model():
    ones = np.ones(3, np.float32)
    norm = {"weight": ones, "bias": 0 * ones, "running_mean": 0 * ones, "running_var": ones}
    norm["num_batches_tracked"] = np.array(0)
    return {"fc.weight": np.linspace(-1, 1, 64, dtype=np.float32), **{f"bn.{key}": each for key, each in norm.items()}}


def local_update(arrays, number, round, deed, everyone):
    """The arrays, in the model's order, and the weight."""
    deed = deed if everyone or (number == CULPRIT and round >= 2) else ""
    if deed == "echo":
        return arrays, 10
    arrays = dict(zip(model(), arrays.values(), strict=True))
    new = {name: (each + 0.01 * (1 + number / 10)).astype(np.float32) for name, each in arrays.items()}
    new["bn.running_var"] = np.maximum(arrays["bn.running_var"] / 5, 0.01).astype(np.float32)
    new["bn.num_batches_tracked"] = np.array(118)
    if deed == "raise":
        raise FileNotFoundError("no site.csv")
    if deed == "raise lines":
        raise RuntimeError("Error(s) in loading the table:\n\tcolumn: age is missing\nfound: 29 of 30")
    if deed == "overflow" and abs(arrays["fc.weight"]).max() > 20:
        new["fc.weight"][5] = np.inf
    if deed == "sleep":
        time.sleep(9)
    if deed in ("nan", "nan at weight 0", "inf", "far"):
        new["fc.weight"][5] = {"inf": np.inf, "far": 1e6}.get(deed, np.nan)
    if deed == "shape":
        new["bn.bias"] = new["bn.bias"][:1]
    if deed == "missing":
        del new["bn.bias"]
    if deed == "variance":
        new["bn.running_var"][0] = -0.001
    if deed == "order":
        new = {"fc.weight": new["fc.weight"], "bn.bias": new["bn.bias"], **new}
    if deed == "part":
        new = {"fc.weight": new["fc.weight"]}
    if deed == "nothing":
        new = {}
    if deed == "differences":
        new = {name: new[name] - arrays[name] for name in new}
    if deed == "sizes":
        new["fc.weight"] = new["fc.weight"][: 64 - 32 * (number % 2)]
    return new, {"negative": -5, "weightless": 0, "nan at weight 0": 0}.get(deed, 10)


def train(message, context):
    config = message.content["config"]
    arrays = {name: each.numpy() for name, each in message.content["arrays"].items()}
    extra = {name: arrays.pop(name) for name in ("best", "phases") if name in arrays}
    if config["deed"] in ("part", "nothing"):
        arrays = model() | arrays
    number = context.node_config["partition-id"]
    arrays, weight = local_update(arrays, number, config["server-round"], config["deed"], config["everyone"])
    content = {"arrays": record(arrays | extra), "metrics": MetricRecord({"num-examples": weight})}
    return Message(RecordDict(content), reply_to=message)


class OlderClient(NumPyClient):
    def __init__(self, number):
        self.number = number

    def fit(self, parameters, config):
        arrays = dict(enumerate(parameters))
        arrays, weight = local_update(arrays, self.number, config["round"], config["deed"], config["everyone"])
        return list(arrays.values()), weight, {}


older_client = ClientApp(lambda context: OlderClient(context.node_config["partition-id"]).to_client())
client = ClientApp()


@client.train()
def dispatch(message, context):
    if "fitins.config" in message.content:
        return older_client(message, context)
    return guard_mod(message, context, train) if message.content["config"].get("mod") else train(message, context)


@client.query()
def introduce(message, context):
    return Message(RecordDict({"": ConfigRecord(context.node_config)}), reply_to=message)


def record(arrays):
    return ArrayRecord({name: Array(np.asarray(each)) for name, each in arrays.items()})


def sampling(kind="train"):
    return {f"min_{kind}_{'nodes' if kind == 'train' else 'clients'}": CLIENTS, "fraction_evaluate": 0.0}


def start(grid, strategy, deed="", *, everyone=False, rounds=2, timeout=600, initial=None, **config):
    config = ConfigRecord({"deed": deed, "everyone": everyone, **config})
    result = strategy.start(grid, record(model() if initial is None else initial), rounds, timeout, train_config=config)
    return {name: each.numpy().tolist() for name, each in result.arrays.items()}


def start_older(grid, cls, deed="", *, everyone=False, timeout=None, wrap=lambda each: each, **options):
    final = []
    strategy = cls(
        **sampling("fit"),
        **options,
        initial_parameters=ndarrays_to_parameters(list(model().values())),
        on_fit_config_fn=lambda round: {"round": round, "deed": deed, "everyone": everyone},
        evaluate_fn=lambda round, arrays, config: final.append(arrays),
    )
    start_grid(grid=grid, config=ServerConfig(2, timeout), strategy=wrap(strategy))
    return dict(zip(model(), (each.tolist() for each in final[-1]), strict=True))


def by_hand(grid, deed="", *, spoil=False, pull=False):
    arrays = model()
    for round in (1, 2, 3):
        config = ConfigRecord({"deed": deed, "everyone": False, "server-round": round})
        content = RecordDict({"arrays": record(arrays), "config": config})
        messages = [Message(content, node, "train") for node in grid.get_node_ids()]
        if pull:
            awaited, replies = set(grid.push_messages(messages)), []
            while awaited := awaited - {each.metadata.reply_to_message_id for each in replies}:
                replies += grid.pull_messages(awaited)
                time.sleep(0.05)
            replies = [each for each in replies if not each.has_error()]
        else:
            replies = grid.send_and_receive(messages)
        arrays = {name: np.mean([each.content["arrays"][name].numpy() for each in replies], axis=0) for name in arrays}
        if spoil and round == 2:
            arrays["bn.running_var"] -= 1
    return {name: each.tolist() for name, each in arrays.items()}


class Careful(newer.FedAvg):
    def aggregate_train(self, server_round, replies):
        sound = [each for each in replies if abs(each.content["arrays"]["fc.weight"].numpy()).max() < 1e30]
        return super().aggregate_train(server_round=server_round, replies=sound)


class Saving(newer.FedAvg):
    saved = variance = 0

    def aggregate_train(self, server_round, replies):
        result = super().aggregate_train(server_round, replies)
        Saving.saved = server_round
        Saving.variance = float(result[0]["bn.running_var"].numpy().min())
        return result


class SavingMomentum(Saving, newer.FedAvgM):
    pass


class Summing(newer.FedAvg):
    def aggregate_train(self, server_round, replies):
        sent = [each.content["arrays"] for each in replies]
        return record({name: sum(each[name].numpy() for each in sent) for name in sent[0]}), None


class Personal(newer.FedAvg):
    def aggregate_train(self, server_round, replies):
        self.models = {each.metadata.src_node_id: each.content["arrays"] for each in replies}
        return None, None


class CarefulMomentum(Careful, newer.FedAvgM):
    pass


class BySize(newer.FedAvg):
    def aggregate_train(self, server_round, replies):
        sizes = [[each for each in replies if each.content["arrays"]["fc.weight"].shape == (n,)] for n in (32, 64)]
        return [newer.FedAvg.aggregate_train(self, server_round, each) for each in sizes][-1]


def own_loop(grid, deed, *, own_mean, wrap=lambda each: each):
    arrays, strategy = model(), wrap(newer.FedAvg(**sampling()))
    for round in (1, 2):
        config = ConfigRecord({"deed": deed, "everyone": deed == "differences"})
        replies = grid.send_and_receive(strategy.configure_train(round, record(arrays), config, grid))
        if own_mean:
            sent = [each.content["arrays"] for each in replies if not each.has_error()]
            arrays = {name: np.mean([each[name].numpy() for each in sent], axis=0) for name in arrays}
        else:
            change, _ = strategy.aggregate_train(round, replies)
            arrays = {name: arrays[name] + change[name].numpy() for name in arrays}
    return {name: each.tolist() for name, each in arrays.items()}


def pickled(strategy):
    return pickle.loads(pickle.dumps(guard(strategy)))


def personal(grid):
    start(grid, strategy := Personal(**sampling()))
    return {name: each.numpy().tolist() for name, each in next(iter(strategy.models.values())).items()}


def fedavg(deed="", cls=newer.FedAvg, wrap=lambda each: each, options=None, **how):
    return lambda grid: start(grid, wrap(cls(**sampling(), **(options or {}))), deed, **how)


def private(strategy):
    np.random.seed(0)  # Flower draws its noise from this generator
    return guard(newer.DifferentialPrivacyServerSideFixedClipping(strategy, 0.05, 200.0, CLIENTS))


MOMENTUM = {"cls": newer.FedAvgM, "options": {"server_momentum": 0.9}}
MASKED = {"initial": model() | {"fc.weight": np.append(np.zeros(63, np.float32), np.float32("-inf"))}}
SCENES = {
    "healthy": fedavg(),
    "mask": fedavg(**MASKED),
    "personal models": personal,
    "models of two sizes": fedavg("sizes", BySize, everyone=True),
    "metrics only": lambda grid: (
        start(grid, newer.FedAvg(**sampling()), "nothing", everyone=True, initial={}) | {"fc.weight": []}
    ),
    "differences": lambda grid: own_loop(grid, "differences", own_mean=False),
    "own mean: nan": lambda grid: own_loop(grid, "nan", own_mean=True),
    "own mean: raise": lambda grid: own_loop(grid, "raise", own_mean=True),
    "careful momentum": fedavg("nan", CarefulMomentum, options={"server_momentum": 0.9}),
    "nothing": fedavg("nothing"),
    "ignore: tensor": fedavg("nan", initial=model() | {"best": np.array([np.nan])}),
    "guard: nothing": fedavg("nothing", wrap=guard),
    "guard: pickled": fedavg("nan", wrap=pickled),
    "guard: complex": fedavg("nan", wrap=guard, initial=model() | {"phases": np.ones(2, np.complex64)}),
    "guard: older variance": lambda grid: start_older(grid, older.FedAvg, "variance", wrap=guard),
    "guard: older missing": lambda grid: start_older(grid, older.FedAvg, "missing", wrap=guard),
    "part of the model": fedavg("part", everyone=True),
    "no evaluate function": lambda grid: start(grid, newer.FedAvg(min_train_nodes=CLIENTS)),
    **{deed: fedavg(deed) for deed in ("nan at weight 0", "inf", "missing", "negative", "variance", "raise", "far")},
    "shape": fedavg("shape"),
    "weightless": fedavg("weightless", everyone=True),
    "echo": fedavg("echo", everyone=True),
    "order": fedavg("order", everyone=True, **MOMENTUM),
    "median": fedavg("nan", newer.FedMedian),
    "careful": fedavg("nan", Careful),
    "saving": fedavg("nan", Saving),
    "bad start": fedavg(initial=model() | {"bn.bias": np.full(3, np.nan, np.float32)}),
    "warn: nan": fedavg("nan"),
    "skip: nan": fedavg("nan"),
    "skip: raise": fedavg("raise"),
    "skip: all raise": fedavg("raise", everyone=True),
    "ignore: all raise": fedavg("raise", everyone=True),
    "by hand": by_hand,
    "by hand: nan": lambda grid: by_hand(grid, "nan"),
    "by hand: spoiled": lambda grid: by_hand(grid, spoil=True),
    "skip: by hand": lambda grid: by_hand(grid, "nan"),
    "skip: pulled": lambda grid: by_hand(grid, "nan", pull=True),
    "older": lambda grid: start_older(grid, older.FedAvg),
    "older: nan": lambda grid: start_older(grid, older.FedAvg, "nan"),
    "older: momentum": lambda grid: start_older(grid, older.FedAvgM, server_momentum=0.9),
    "older: strict": lambda grid: start_older(grid, older.FedAvg, "raise", accept_failures=False),
    "ignore: strict": lambda grid: start_older(grid, older.FedAvg, "raise", accept_failures=False),
    "skip: older": lambda grid: start_older(grid, older.FedAvg, "nan"),
    **{f"guard: {deed}": fedavg(deed, wrap=guard) for deed in ("nan", "shape", "missing", "negative", "variance")},
    "guard: order": fedavg("order", everyone=True, wrap=guard, **MOMENTUM),
    "guard: momentum": fedavg(wrap=guard, **MOMENTUM),
    "guard: mask": fedavg(wrap=guard, **MOMENTUM, **MASKED),
    "guard: adam": fedavg("nan", newer.FedAdam, guard, {"eta": 1.0}),
    "guard: private": fedavg(wrap=private, rounds=4, **MOMENTUM),
    "guard: older": lambda grid: start_older(grid, older.FedAvg, "nan", wrap=guard),
    "guard: older momentum": lambda grid: start_older(grid, older.FedAvgM, wrap=guard, server_momentum=0.9),
    "off: guard with nothing": fedavg("nan", wrap=guard, everyone=True),
    "guard: differences": lambda grid: own_loop(grid, "differences", own_mean=False, wrap=guard),
    "guard: two sizes": fedavg("sizes", BySize, guard, everyone=True),
    "guard: saving": fedavg(cls=SavingMomentum, wrap=pickled, options={"server_momentum": 0.9}),
    "raise lines": fedavg("raise lines"),
    "a sum": fedavg("overflow", Summing, rounds=4),
    "a sum that stays finite": fedavg(cls=Summing, rounds=3),
    "mod": fedavg("nan", mod=True),
    # These keep the worker busy after they have ended.
    "older: late": lambda grid: start_older(grid, older.FedAvg, "sleep", timeout=8),
}
server = ServerApp()


def play(name, grid):
    policy = name.partition(":")[0]
    options = {
        "on_fault": policy if policy in ("warn", "skip") else "stop",
        "ignore": ("FF1107", "best") if policy == "ignore" else (),
    }
    outcome = {"final": None, "error": None}
    watch = firstfault.watch(out=f"runs/{name}", **options)
    try:
        if policy == "off":
            SCENES[name](grid)
        with watch:
            outcome["final"] = SCENES[name](grid)
    except Exception as error:
        outcome["error"] = f"{type(error).__name__}: {error}"
    return {**outcome, "report": watch.report, "saved": Saving.saved, "variance": Saving.variance}


def with_our_failures(grid):
    def program():  # the order of the replies moves the last bits
        return [np.round(each, 4).tolist() for each in fedavg(rounds=1)(grid).values()]

    try:
        survives_our_failures(program, CONDUITS, at_least=20)
    except AssertionError:
        return traceback.format_exc()
    return None


@server.main()
def main(grid, context):
    while len(list(grid.get_node_ids())) < CLIENTS:
        time.sleep(0.05)
    replies = grid.send_and_receive([Message(RecordDict(), node, "query") for node in grid.get_node_ids()])
    outcomes = {"our failures": with_our_failures(grid)}
    outcomes |= {name: play(name, grid) for name in sys.argv[1:] or SCENES}
    outcomes["nodes"] = {each.metadata.src_node_id: each.content[""]["partition-id"] for each in replies}
    with open("scenes.json", "w") as file:
        json.dump(outcomes, file, default=str)


if __name__ == "__main__":
    run_simulation(server, client, CLIENTS, backend_config={"init_args": {"num_cpus": 2}})
