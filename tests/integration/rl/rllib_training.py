"""Trains with RLlib's PPO and a planted fault. As a program, it takes the fault's name, and has a remote learner."""

import math
import sys

import gymnasium
import numpy as np
import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner


class Walk(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-10, 10, (3,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, config):
        self.flaw, self.count = config["flaw"], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if self.count else 0)  # an older RLlib gives no seed
        return np.ones(3, np.float32), {}

    def step(self, action):
        self.count += 1
        observation, reward = self.np_random.uniform(1, 2, 3).astype(np.float32), float(action[0])
        if self.count == 45 and self.flaw == "reward":
            reward = float("nan")
        if self.count == 45 and self.flaw == "observation":
            observation[1] = math.nan
        return observation, reward, self.count % 10 == 0, False, {}


class Planted(PPOTorchLearner):
    def compute_loss_for_module(self, *, module_id, config, batch, fwd_out):
        loss = super().compute_loss_for_module(module_id=module_id, config=config, batch=batch, fwd_out=fwd_out)
        self.losses = getattr(self, "losses", 0) + 1
        flaw = config.env_config["flaw"] if self.losses == 2 else None
        scores = fwd_out["action_dist_inputs"]
        if flaw == "forward":
            return loss + torch.log(-1 - scores.abs()).mean()
        if flaw == "backward":
            return loss + (scores * 0).sqrt().mean()
        return loss * 1e24 if flaw == "huge" else loss


def train(flaw, *, learner=Planted, learners=0, runners=0):
    """Each of the two iterations takes 32 steps of the environment, and one of the optimizer."""
    config = PPOConfig().environment(Walk, env_config={"flaw": flaw}).debugging(seed=0, log_sys_usage=False)
    config.env_runners(num_env_runners=runners, num_cpus_per_env_runner=0)
    config.learners(num_learners=learners, num_cpus_per_learner=0)
    config.training(train_batch_size_per_learner=32, grad_clip=1.0)
    if hasattr(config, "build_algo"):
        config.learners(learner_class=learner).training(minibatch_size=None, num_epochs=1)
        algorithm = config.rl_module(model_config={"fcnet_hiddens": [8]}).build_algo()
    else:  # as Ray 2.31 spells it
        config.api_stack(enable_rl_module_and_learner=True, enable_env_runner_and_connector_v2=True)
        config.training(learner_class=learner, sgd_minibatch_size=32, num_sgd_iter=1)
        config.learners(num_cpus_per_learner=1)
        algorithm = config.rl_module(model_config_dict={"fcnet_hiddens": [8]}).build()
    for iteration in range(2):  # noqa: B007
        results = algorithm.train()
    weights = algorithm.learner_group.get_weights()["default_policy"]
    algorithm.stop()
    norm = float(results["learners"]["default_policy"]["gradients_default_optimizer_global_norm"])
    return {"weights": [np.asarray(weight).tolist() for weight in weights.values()], "norm": norm}


def start_ray():
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)


if __name__ == "__main__":
    start_ray()
    train(sys.argv[1], learners=1)
