"""Imports what the integration needs of Keras's private modules."""

from keras.src.backend.common import in_stateless_scope
from keras.src.backend.common.variables import Variable
from keras.src.legacy.saving import legacy_h5_format
from keras.src.ops.node import Node
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.saving import saving_api, saving_lib
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.trainers.data_adapters import data_adapter_utils
from keras.src.utils import tracking

__all__ = ["BaseOptimizer", "KerasSaveable", "Node", "PartialBatchList", "Variable", "in_stateless_scope"]
__all__ += ["legacy_h5_format", "saving_api", "saving_lib", "tracking"]

PartialBatchList = getattr(data_adapter_utils, "PartialBatchList", None)  # the batches of one call on JAX
