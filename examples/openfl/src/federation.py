"""Four sites fit a line to their sensors' readings. In round 1 a sensor of `south` is stuck, and its update is NaN."""

import sys
from typing import Any

import numpy as np
from openfl.component import Aggregator
from openfl.federated import DataLoader, TaskRunner
from openfl.utilities import TensorKey

TRUE_WEIGHT, TRUE_BIAS = np.array([2.0, -1.0, 0.5]), 3.0
STEPS = 118
Tensors = dict[Any, np.ndarray]


class Readings(DataLoader):
    def __init__(self, data_path: str | None, **settings: Any) -> None:
        self.random = np.random.default_rng(int(data_path or 0))

    def get_feature_shape(self) -> list[int]:
        return [len(TRUE_WEIGHT)]

    def get_train_data_size(self) -> int:
        return 200

    def fresh(self, stuck: bool) -> tuple[np.ndarray, np.ndarray]:
        features = self.random.normal(size=(self.get_train_data_size(), len(TRUE_WEIGHT)))
        if stuck:
            features[:, 0] = 0
        features = (features - features.mean(axis=0)) / features.std(axis=0)
        return features, features @ TRUE_WEIGHT + TRUE_BIAS


class Regression(TaskRunner):
    def get_tensor_dict(self, with_opt_vars: bool) -> Tensors:
        return {"steps": np.zeros(1), "weight": np.zeros(len(TRUE_WEIGHT)), "bias": np.zeros(1)}

    def initialize_tensorkeys_for_functions(self) -> None:
        self.inputs = [TensorKey(name, "GLOBAL", 0, False, ("model",)) for name in self.get_tensor_dict(False)]

    def get_required_tensorkeys_for_function(self, func_name: str, **kwargs: Any) -> list[TensorKey]:
        return self.inputs

    def train(self, col_name: str, round_num: int, input_tensor_dict: Tensors) -> tuple[Tensors, Tensors]:
        model = {name: tensor.tolist() for name, tensor in input_tensor_dict.items()}
        sys.stdout.write(f"{col_name} starts round {round_num} from {model}\n")  # one write, as the sites share stdout
        weight, bias = input_tensor_dict["weight"], input_tensor_dict["bias"]
        features, targets = self.data_loader.fresh(stuck=(col_name, round_num) == ("south", 1))
        for _ in range(STEPS):
            errors = features @ weight + bias - targets
            weight, bias = weight - 0.02 * errors @ features / len(errors), bias - 0.02 * errors.mean()

        trained = {"steps": np.array([float(STEPS)]), "weight": weight, "bias": bias}
        sent = {TensorKey(name, col_name, round_num, False, ("trained",)): array for name, array in trained.items()}
        sent[TensorKey("loss", col_name, round_num, True, ("metric",))] = np.array(np.mean(errors**2))
        return sent, {}


class BriskAggregator(Aggregator):
    """OpenFL's own tells a collaborator that is early to come back in 10 seconds."""

    def get_tasks(self, collaborator_name: str) -> tuple[Any, int, int, bool]:
        tasks, round_number, sleep_time, time_to_quit = super().get_tasks(collaborator_name)
        return tasks, round_number, min(sleep_time, 1), time_to_quit
