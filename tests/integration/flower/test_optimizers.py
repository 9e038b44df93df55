"""Our server optimizers take the steps that Flower's strategies take."""

import numpy as np
import pytest
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy

from firstfault import aggregation


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("FedAvgM", {}, {"server_momentum": 0.9}),
        ("FedAvgM", {"lr": 0.3, "momentum": 0.5}, {"server_learning_rate": 0.3, "server_momentum": 0.5}),
        ("FedAdam", {}, {"tau": 1e-3}),
        ("FedAdam", {"lr": 0.2, "betas": (0.5, 0.7), "tau": 1e-9}, {"eta": 0.2, "beta_1": 0.5, "beta_2": 0.7}),
        ("FedYogi", {}, {}),
        ("FedAdagrad", {}, {"tau": 1e-3}),
    ],
)
def test_steps_match_those_of_flower(name, ours, theirs):
    random = np.random.default_rng(0)
    model = [random.standard_normal(shape) for shape in ((30, 99), (30,))]
    server = getattr(aggregation, name)(model, **ours)
    flower = getattr(strategy, name)(initial_parameters=ndarrays_to_parameters(model), **theirs)
    for number in range(1, 7):
        updates = [[array + 0.1 * random.standard_normal(array.shape) for array in model] for _ in range(3)]
        replies = [
            (None, FitRes(Status(Code.OK, ""), ndarrays_to_parameters(update), weight, {}))
            for update, weight in zip(updates, [1, 2, 7], strict=True)
        ]
        model = parameters_to_ndarrays(flower.aggregate_fit(number, replies, [])[0])
        for got, wanted in zip(server.step(updates, [1, 2, 7]).result, model, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-8)
