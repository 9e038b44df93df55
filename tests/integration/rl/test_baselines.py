"""Stable-Baselines3: "Expected parameter loc ... to satisfy the constraint", traced to where it began."""

import math
import socket

import gymnasium
import numpy as np
import pytest
import support
import torch
from planting import survives_our_failures
from verdicts import check
from watched import bits, fault_of, report_of, unharmed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Drift(gymnasium.Env):
    """Its episodes have 10 steps. It goes wrong at its 25th, as `flaw` says."""

    observation_space = gymnasium.spaces.Box(-10, 10, (3,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, flaw=None, wire=None):
        self.flaw, self.wire, self.count = flaw, wire, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(1, 2, 3).astype(np.float32)
        return self.state.copy(), {}

    def step(self, action):
        self.count += 1
        flaw = self.flaw if self.count == 25 else None
        if self.wire is not None:
            self.wire.send(b".")
        self.state += 0.01 * action
        reward = -float(self.state[0])
        if flaw == "state":
            self.state[1] = math.nan
        if flaw == "zero":
            self.state[0] = 0.0
        if flaw == "reward":
            reward = float("nan")
        if flaw == "infinity":
            reward = np.log(np.float64(0))
        if self.flaw == "chance" and self.np_random.random() < 0.05:
            reward = math.inf - math.inf
        return self.state.copy(), reward, False, self.count % 10 == 0, {}


def features(function):
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Features(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 3)
            self.gain = torch.nn.Parameter(torch.ones(3))

        def forward(self, x):
            return function(x, self.gain)

    return {"features_extractor_class": Features}


def learn(name="PPO", flaw=None, *, wrap=lambda vector: vector, wire=None, fork=False, steps=144, **policy):
    """The flaw is in the second of three environments. PPO takes one step after each 16 of theirs."""
    import stable_baselines3
    from stable_baselines3.common import vec_env

    makers = [Drift, lambda: Drift(flaw, wire), Drift]
    vector = vec_env.SubprocVecEnv(makers, "fork") if fork else vec_env.DummyVecEnv(makers)
    options = {"n_steps": 16, "batch_size": 48, "n_epochs": 1}
    options = (
        options
        if name == "PPO"
        else {"learning_starts": 60, "batch_size": 64, "buffer_size": 300, "train_freq": 1, "gradient_steps": 1}
    )
    try:
        model = getattr(stable_baselines3, name)(
            "MlpPolicy", wrap(vector), policy_kwargs={"net_arch": [8], **policy}, seed=0, **options
        )
        return model.learn(steps).policy
    finally:
        vector.close()


@pytest.fixture(autouse=True)
def validated(monkeypatch):
    """A process that has compiled anything has these checks off."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_healthy_run_is_unchanged(name):
    unharmed(lambda: learn(name))


@pytest.mark.parametrize("name", ["PPO", "SAC", "TD3"])
@pytest.mark.parametrize(
    ("flaw", "part", "line"), [("state", "observation", "= math.nan"), ("reward", "reward", 'float("nan")')]
)
def test_a_bad_value_is_traced_to_its_environment(name, flaw, part, line):
    fault = fault_of(lambda: learn(name, flaw))
    check(fault, code="FF0505", kind="nan", phase="input", line=line, context={"env": 1, "env_step": 25})
    assert f"in its {part} at its step 25, which is step 5 of its episode" in fault["cause"]


def test_the_sample_is_the_position_in_the_replay_buffer():
    check(fault_of(lambda: learn("SAC", "reward")), code="FF0505", sample=24)


def test_an_infinite_reward_is_traced_through_the_advantages():
    check(fault_of(lambda: learn(flaw="infinity")), code="FF0505", kind="inf", op="log", line="np.log", step=1)


def test_a_line_that_depends_on_chance_is_found():
    check(fault_of(lambda: learn(flaw="chance")), code="FF0505", line="math.inf - math.inf")


def test_normalising_spreads_it_to_every_environment_and_the_first_is_named():
    from stable_baselines3.common.vec_env import VecNormalize

    check(fault_of(lambda: learn(flaw="state", wrap=VecNormalize)), line="math.nan", context={"env": 1, "env_step": 25})


def test_an_environment_in_a_worker_has_its_line_found_there():
    fault = fault_of(lambda: learn(flaw="reward", fork=True))
    check(fault, code="FF0505", line='float("nan")', context={"env": 1, "env_step": 25})
    assert "(Drift)" in fault["cause"]


def test_a_bad_observation_that_the_policy_sanitizes_is_healthy_and_no_step_is_sent_twice():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        unharmed(lambda: learn(flaw="state", wire=ours, **features(lambda x, gain: x.nan_to_num() * gain)), steps=3)
        assert len(theirs.recv(1000)) == 2 * 48


def test_faults_of_the_policy_are_not_blamed_on_the_environment():
    report = report_of(lambda: learn(flaw="zero", **features(lambda x, gain: x / x * gain)))
    check(report["fault"], phase="forward", op="div", line="x / x", step=1, module="features_extractor")
    assert "Expected parameter loc" in report["fault"]["notes"][0]
    fault = fault_of(lambda: learn(flaw="zero", **features(lambda x, gain: (x * gain).abs().sqrt())))
    check(fault, phase="backward", op="sqrt", line=".sqrt()", step=1)


def test_under_run_with_workers_that_start_afresh(tmp_path):
    source = """
        import gymnasium, numpy as np
        from stable_baselines3 import PPO
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.vec_env import SubprocVecEnv

        class Sensor(gymnasium.ObservationWrapper):
            readings = 0

            def observation(self, observation):
                self.readings += 1
                scale = np.float32(self.readings != 21)
                return observation * scale / scale

        if __name__ == "__main__":
            vector = make_vec_env("Pendulum-v1", 1, wrapper_class=Sensor, vec_env_cls=SubprocVecEnv)
            PPO("MlpPolicy", vector, n_steps=16, batch_size=16, n_epochs=1).learn(64)
    """
    result = support.run(source, cwd=tmp_path)
    assert (result.status, result.fault["location"]["line"]) == (3, support.line_of(source, "/ scale"))
    assert (result.fault["op"], result.fault["context"]) == ("div", {"env": 0, "env_step": 20})
    assert "Expected parameter loc" in result.stderr


def test_an_exception_in_any_check_changes_nothing():
    survives_our_failures(
        lambda: bits(learn(steps=48)), "wrapper _run guarded", at_least=8, within=("baselines", "environments")
    )
