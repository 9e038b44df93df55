"""A Flower app whose second client first raises, and then sends NaN."""

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from markers import NUMBERS, TEXTS

import firstfault

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    round = message.content["config"]["server-round"]
    weights = np.full(4, NUMBERS["value"], np.float32)
    if context.node_config["partition-id"] == 1:
        firstfault.note(client=TEXTS["client"])
        print(TEXTS["output"], flush=True)
        if round == 2:
            raise KeyError(TEXTS["message"])
        if round == 3:
            weights[0] = np.nan
    content = {
        "arrays": ArrayRecord({"w": Array(weights)}),
        "metrics": MetricRecord({"num-examples": NUMBERS["examples"]}),
    }
    return Message(RecordDict(content), reply_to=message)


@server.main()
def main(grid, context):
    FedAvg(fraction_evaluate=0.0).start(grid, ArrayRecord({"w": Array(np.ones(4, np.float32))}), 3, timeout=300)
