"""Stable-Baselines3: PPO on CartPole, with its defaults. An iteration is a rollout of 2,048 moves and ten epochs."""

from stable_baselines3 import PPO
from turns import finish, iterations

agent = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
for _rollout in iterations():
    agent.learn(agent.n_steps, reset_num_timesteps=False)
finish(*agent.policy.parameters())
