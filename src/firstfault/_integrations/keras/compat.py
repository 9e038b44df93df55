"""Holds what the integration needs of Keras's private modules, and of the layout of its source."""

import random
import re
from typing import Any

from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.variables import Variable
from keras.src.legacy.saving import legacy_h5_format
from keras.src.ops.node import Node
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.saving import saving_api, saving_lib
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.trainers.data_adapters import data_adapter_utils, get_data_adapter
from keras.src.trainers.data_adapters.array_slicing import train_validation_split
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter
from keras.src.trainers.data_adapters.torch_data_loader_adapter import TorchDataLoaderAdapter
from keras.src.utils import tracking

__all__ = ["BaseOptimizer", "KerasSaveable", "Node", "Variable", "in_stateless_scope"]
__all__ += ["PyDatasetAdapter", "TorchDataLoaderAdapter"]
__all__ += ["get_data_adapter", "legacy_h5_format", "saving_api", "saving_lib", "tracking", "train_validation_split"]

# From 3.16, JAX's trainer takes the batches of one call as one item: stacked, or at an epoch's end in this list.
PartialBatchList: Any = getattr(data_adapter_utils, "PartialBatchList", None)
OPS_FILES = re.compile(r"src/(ops/(?!operation|function)|activations/|backend/\w+/(?!trainer|layer|optimizer|rnn))")
OPTIMIZER_FILES = re.compile(r"src/(optimizers/|backend/\w+/optimizer)")
HELPER_FUNCTIONS = re.compile(r"[_<]|\w*(wrapper|wrapped)|call$|convert_to_tensor$")  # in `OPS_FILES`


def batch_orders(count: int, epoch: int) -> list[list[int]]:
    """Return the orders that `fit` may have shuffled a PyDataset's batches into. Older versions cannot be foretold."""
    orders = {seed: list(range(count)) for seed in (epoch + 1, epoch, epoch + 2)}
    for seed, order in orders.items():
        random.Random(seed).shuffle(order)
    return list(orders.values())
