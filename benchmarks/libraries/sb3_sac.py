"""Stable-Baselines3: SAC on Pendulum, with its defaults. An iteration is one move and one update."""

from stable_baselines3 import SAC
from turns import finish, iterations

agent, moves = SAC("MlpPolicy", "Pendulum-v1", seed=0, device="cpu"), iterations()
agent.learn(10**9, lambda *_: agent.num_timesteps <= agent.learning_starts or next(moves, None) is not None)
finish(*agent.policy.parameters())
