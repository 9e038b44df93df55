"""The client, with the troubles that the server can order."""

import os
import signal
import time

from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from digits import task

app = ClientApp()


@app.query()
def get_ready(message: Message, context: Context) -> Message:
    task.train(task.Net(), task.partition(0, 48), seed=0)
    return Message(RecordDict(), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    config, number = message.content["config"], context.node_config["partition-id"]
    afflicted = config["server-round"] >= 2 and number == config["culprit"]
    trouble = config["trouble"] if afflicted or config["trouble"] == "all-slow" else "none"

    model = task.Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    data = task.partition(number, context.node_config["num-partitions"])
    if trouble == "bad-sample":
        data.tensors[0][7, 20] = -1  # how this site marks a dead pixel
    if trouble in ("all-slow", "some-slow"):
        time.sleep(2 * config["timeout"])
    if trouble == "death":
        os.kill(os.getpid(), signal.SIGKILL)  # as the kernel does when memory runs out
    task.train(model, data, seed=config["server-round"])

    arrays = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    if trouble == "nan":
        arrays["hidden.weight"][3, :5] = float("nan")
    update = ArrayRecord({name: Array(array) for name, array in arrays.items()})
    content = RecordDict({"arrays": update, "metrics": MetricRecord({"num-examples": len(data)})})
    return Message(content, reply_to=message)
