"""An environment's NaN that the policy masks is not blamed for a later one that it does not."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from verdicts import check
from watched import fault_of


class Sensors(gymnasium.Env):
    """Feature 0 is missing at the steps in `missing`, and feature 1 is NaN at the step `broken`."""

    observation_space = gymnasium.spaces.Box(-10, 10, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, missing=(), broken=0):
        self.missing, self.broken, self.count = missing, broken, 0

    def reset(self, *, seed=None, options=None):
        return np.ones(2, np.float32), {}

    def step(self, action):
        self.count += 1
        readings = np.ones(2, np.float32)
        if self.count in self.missing:
            readings[0] = math.nan
        if self.count == self.broken:
            readings[1] = math.nan
        return readings, 0.0, False, False, {}


def learn(makers, frames=1):
    from stable_baselines3 import PPO
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

    class Masks(BaseFeaturesExtractor):
        def forward(self, x):
            return torch.cat([x[:, ::2].nan_to_num(), x[:, 1::2]], dim=1)

    vector = DummyVecEnv(makers) if frames == 1 else VecFrameStack(DummyVecEnv(makers), frames)
    policy = {"features_extractor_class": Masks, "features_extractor_kwargs": {"features_dim": 2 * frames}}
    PPO("MlpPolicy", vector, n_steps=16, batch_size=16, n_epochs=1, policy_kwargs={"net_arch": [4], **policy}).learn(96)


@pytest.fixture(autouse=True)
def validated(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


@pytest.mark.parametrize("frames", [1, 3])
def test_the_step_and_line_are_those_of_the_unmasked_feature(frames):
    fault = fault_of(lambda: learn([lambda: Sensors([5], 25)], frames))
    check(fault, code="FF0505", context={"env": 0, "env_step": 25}, line="readings[1] =")


def test_a_feature_that_is_always_missing_hides_no_other_environment():
    fault = fault_of(lambda: learn([lambda: Sensors(range(99)), lambda: Sensors(range(99), 25)]))
    check(fault, code="FF0505", context={"env": 1, "env_step": 25})
    assert "the line of the environment that made it is not known" in fault["notes"]
