"""A site that adds 1 to the bias, except in the rounds in which it is to send something bad."""

import numpy as np
from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.executor import Executor
from nvflare.app_common.app_constant import AppConstants

BIASES = {
    ("site-2", 0): [np.nan],
    ("site-1", 1): [np.nan],
    ("site-2", 1): [1.0, 1.0],
    ("site-1", 5): [np.nan],
    ("site-2", 5): [1.0, 1.0],
    ("site-2", 10): [np.inf],
    ("site-1", 11): [np.inf],
    ("site-2", 11): [1.0, 1.0],
}


class Scripted(Executor):
    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        site, round = fl_ctx.get_identity_name(), shareable.get_header(AppConstants.CURRENT_ROUND)
        model = from_shareable(shareable).data
        self.log_info(fl_ctx, f"{site} starts round {round} with bias {model['bias'].tolist()}")
        bias = np.array(BIASES.get((site, round), model["bias"] + 1))
        return DXO(DataKind.WEIGHTS, {**model, "bias": bias}).to_shareable()
