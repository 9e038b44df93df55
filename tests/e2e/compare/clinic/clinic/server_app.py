import numpy as np
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import sample_nodes

app = ServerApp()


@app.main()
def main(grid, context):
    _, nodes = sample_nodes(grid, 1, 0)
    grid.send_and_receive([Message(RecordDict(), node, "query") for node in nodes])
    initial = ArrayRecord({"weight": Array(np.zeros((1, 4), "float32")), "bias": Array(np.zeros(1, "float32"))})
    strategy = FedAvg(min_train_nodes=1, min_available_nodes=1, fraction_evaluate=0.0)
    strategy.start(grid, initial, num_rounds=2, timeout=4)
