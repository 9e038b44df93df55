"""Starts the model from zeros, and saves it as model.npz in the server's folder of the job."""

from pathlib import Path

import numpy as np
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.model import ModelLearnable, ModelLearnableKey, make_model_learnable
from nvflare.app_common.abstract.model_persistor import ModelPersistor


class Persistor(ModelPersistor):
    def load_model(self, fl_ctx: FLContext) -> ModelLearnable:
        return make_model_learnable({"steps": np.zeros(1), "weight": np.zeros(3), "bias": np.zeros(1)}, {})

    def save_model(self, model: ModelLearnable, fl_ctx: FLContext) -> None:
        folder = fl_ctx.get_workspace().get_run_dir(fl_ctx.get_job_id())
        np.savez(Path(folder, "model.npz"), **model[ModelLearnableKey.WEIGHTS])
