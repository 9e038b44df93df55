"""A small ClientApp, and servers for it. What each client is to do wrong travels in the messages' config."""

import contextlib
import pickle
import time

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig
from flwr.server import strategy as older
from flwr.server.compat import start_grid
from flwr.serverapp import strategy as newer
from installed import is_before

from firstfault._integrations.flower import compat
from firstfault.guards.flower import guard, guard_mod

CLIENTS = 5
BAD_CLIENT = 2
TIMEOUT = 3


def model():
    ones = np.ones(3, np.float32)
    norm = {"weight": ones, "bias": 0 * ones, "running_mean": 0 * ones, "running_var": ones}
    norm["num_batches_tracked"] = np.array(0)
    return {
        "fc.weight": np.linspace(-1, 1, 64, dtype=np.float32),
        **{f"bn.{key}": norm[key] for key in norm},
    }


def local_update(arrays, number, round, trouble, everyone):
    """The arrays, in the model's order, and the weight."""
    trouble = trouble if everyone or (number == BAD_CLIENT and round >= 2) else ""
    if trouble == "echo":
        return arrays, 10
    arrays = dict(zip(model(), arrays.values(), strict=True))
    new = {name: (array + 0.01 * (1 + number / 10)).astype(np.float32) for name, array in arrays.items()}
    new["bn.running_var"] = np.maximum(arrays["bn.running_var"] / 5, 0.01).astype(np.float32)
    new["bn.num_batches_tracked"] = np.array(118)
    if trouble == "raise":
        raise FileNotFoundError("no site.csv")
    if trouble == "raise lines":
        raise RuntimeError("Error(s) in loading the table:\n\tcolumn: age is missing\nfound: 29 of 30")
    if trouble == "overflow" and abs(arrays["fc.weight"]).max() > 20:
        new["fc.weight"][5] = np.inf
    if trouble == "sleep":
        time.sleep(TIMEOUT + 0.5)
    if trouble in ("nan", "nan at weight 0", "inf", "far"):
        new["fc.weight"][5] = {"inf": np.inf, "far": 1e6}.get(trouble, np.nan)
    if trouble == "shape":
        new["bn.bias"] = new["bn.bias"][:1]
    if trouble == "missing":
        del new["bn.bias"]
    if trouble == "variance":
        new["bn.running_var"][0] = -0.001
    if trouble == "order":
        new = {"fc.weight": new["fc.weight"], "bn.bias": new["bn.bias"], **new}
    if trouble == "part":
        new = {"fc.weight": new["fc.weight"]}
    if trouble == "nothing":
        new = {}
    if trouble == "differences":
        new = {name: new[name] - arrays[name] for name in new}
    if trouble == "sizes":
        new["fc.weight"] = new["fc.weight"][: 64 - 32 * (number % 2)]
    return new, {"negative": -5, "weightless": 0, "nan at weight 0": 0}.get(trouble, 10)


def train(message, context):
    config = message.content["config"]
    arrays = {name: array.numpy() for name, array in message.content["arrays"].items()}
    extra = {name: arrays.pop(name) for name in ("best", "phases") if name in arrays}
    if config["trouble"] in ("part", "nothing"):
        arrays = model() | arrays
    number = context.node_config["partition-id"]
    arrays, weight = local_update(arrays, number, config["server-round"], config["trouble"], config["everyone"])
    content = {"arrays": record(arrays | extra), "metrics": MetricRecord({"num-examples": weight})}
    return Message(RecordDict(content), reply_to=message)


class OlderClient(NumPyClient):
    def __init__(self, number):
        self.number = number

    def fit(self, parameters, config):
        arrays = dict(enumerate(parameters))
        arrays, weight = local_update(arrays, self.number, config["round"], config["trouble"], config["everyone"])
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
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def sampling(kind="train"):
    return {f"min_{kind}_{'nodes' if kind == 'train' else 'clients'}": CLIENTS, "fraction_evaluate": 0.0}


def start(grid, strategy, trouble="", *, everyone=False, rounds=2, timeout=600, initial=None, **config):
    config = ConfigRecord({"trouble": trouble, "everyone": everyone, **config})
    result = strategy.start(grid, record(model() if initial is None else initial), rounds, timeout, train_config=config)
    return {name: array.numpy().tolist() for name, array in result.arrays.items()}


def start_older(
    grid, trouble="", cls=older.FedAvg, *, everyone=False, timeout=None, wrap=lambda strategy: strategy, **options
):
    final = []
    strategy = cls(
        **sampling("fit"),
        **options,
        initial_parameters=ndarrays_to_parameters(list(model().values())),
        on_fit_config_fn=lambda round: {"round": round, "trouble": trouble, "everyone": everyone},
        evaluate_fn=lambda round, arrays, config: final.append(arrays),
    )
    start_grid(grid=grid, config=ServerConfig(2, timeout), strategy=wrap(strategy))
    return dict(zip(model(), (array.tolist() for array in final[-1]), strict=True))


def by_hand(grid, trouble="", *, spoil=False, pull=False):
    arrays = model()
    for round in (1, 2, 3):
        config = ConfigRecord({"trouble": trouble, "everyone": False, "server-round": round})
        content = RecordDict({"arrays": record(arrays), "config": config})
        messages = [Message(content, node, "train") for node in grid.get_node_ids()]
        if pull:
            awaited, replies = set(grid.push_messages(messages)), []
            while awaited := awaited - {reply.metadata.reply_to_message_id for reply in replies}:
                replies += grid.pull_messages(awaited)
                time.sleep(0.01)
            replies = [reply for reply in replies if not reply.has_error()]
        else:
            replies = grid.send_and_receive(messages)
        arrays = {
            name: np.mean([reply.content["arrays"][name].numpy() for reply in replies], axis=0) for name in arrays
        }
        if spoil and round == 2:
            arrays["bn.running_var"] -= 1
    return {name: array.tolist() for name, array in arrays.items()}


class Careful(newer.FedAvg):
    def aggregate_train(self, server_round, replies):
        sound = [reply for reply in replies if abs(reply.content["arrays"]["fc.weight"].numpy()).max() < 1e30]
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
        sent = [reply.content["arrays"] for reply in replies]
        return record({name: sum(array[name].numpy() for array in sent) for name in sent[0]}), None


class Personal(newer.FedAvg):
    def aggregate_train(self, server_round, replies):
        self.models = {reply.metadata.src_node_id: reply.content["arrays"] for reply in replies}
        return None, None


class CarefulMomentum(Careful, newer.FedAvgM):
    pass


class BySize(newer.FedAvg):
    def aggregate_train(self, server_round, replies):
        sizes = [[reply for reply in replies if reply.content["arrays"]["fc.weight"].shape == (n,)] for n in (32, 64)]
        return [newer.FedAvg.aggregate_train(self, server_round, array) for array in sizes][-1]


def own_loop(grid, trouble, *, own_mean, wrap=lambda strategy: strategy):
    arrays, strategy = model(), wrap(newer.FedAvg(**sampling()))
    for round in (1, 2):
        config = ConfigRecord({"trouble": trouble, "everyone": trouble == "differences"})
        replies = grid.send_and_receive(strategy.configure_train(round, record(arrays), config, grid))
        if own_mean:
            sent = [reply.content["arrays"] for reply in replies if not reply.has_error()]
            arrays = {name: np.mean([array[name].numpy() for array in sent], axis=0) for name in arrays}
        else:
            change, _ = strategy.aggregate_train(round, replies)
            arrays = {name: arrays[name] + change[name].numpy() for name in arrays}
    return {name: array.tolist() for name, array in arrays.items()}


def pickled(strategy):
    return pickle.loads(pickle.dumps(guard(strategy)))


def personal(grid):
    start(grid, strategy := Personal(**sampling()))
    return {name: array.numpy().tolist() for name, array in next(iter(strategy.models.values())).items()}


def fedavg(grid, trouble="", cls=newer.FedAvg, wrap=None, options=None, **how):
    strategy = cls(**sampling(), **(options or {}))
    with contextlib.nullcontext() if wrap else working_batch_norm():
        return start(grid, wrap(strategy) if wrap else strategy, trouble, **how)


def working_batch_norm():
    """Before 1.28, most of Flower's own strategies raise at BatchNorm's counter unless they are guarded."""
    return compat.accepting_scalars() if is_before("flwr", 1, 28) else contextlib.nullcontext()


def private(strategy):
    return guard(newer.DifferentialPrivacyServerSideFixedClipping(strategy, 0.05, 200.0, CLIENTS))
