"""PPO on four CartPoles, with preallocated rollout tensors and GAE as a loop. The size is the rollout's length."""

import gymnasium
import torch
from torch import nn
from torch.distributions import Categorical
from turns import SIZE, finish, iterations

LENGTH, ENVS = 32 * SIZE, 4


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


torch.manual_seed(0)
envs = gymnasium.make_vec("CartPole-v1", ENVS, vectorization_mode="sync")
actor, critic = agent = nn.ModuleList([network(2), network(1)])
optimizer = torch.optim.Adam(agent.parameters(), lr=2.5e-4, eps=1e-5)
seen = torch.zeros(LENGTH, ENVS, 4)
actions, log_probs, rewards, alive, advantages = (torch.zeros(LENGTH, ENVS) for _ in range(5))
values = torch.zeros(LENGTH + 1, ENVS)
observation = torch.as_tensor(envs.reset(seed=0)[0])

for _rollout in iterations():
    with torch.no_grad():
        for t in range(LENGTH):
            policy = Categorical(logits=actor(observation))
            action = policy.sample()
            seen[t], actions[t], log_probs[t] = observation, action, policy.log_prob(action)
            values[t] = critic(observation).flatten()
            following, reward, terminated, truncated, _ = envs.step(action.numpy())
            rewards[t], alive[t] = torch.tensor(reward), torch.tensor(~(terminated | truncated))
            observation = torch.as_tensor(following)
        values[LENGTH], running = critic(observation).flatten(), 0
        for t in reversed(range(LENGTH)):
            error = rewards[t] + 0.99 * alive[t] * values[t + 1] - values[t]
            advantages[t] = running = error + 0.99 * 0.95 * alive[t] * running
    columns = [column.flatten(0, 1) for column in (seen, actions, log_probs, advantages, advantages + values[:-1])]
    for _epoch in range(4):
        for rows in torch.randperm(LENGTH * ENVS).chunk(4):
            states, taken, old, gain, returns = (column[rows] for column in columns)
            policy = Categorical(logits=actor(states))
            ratio, gain = (policy.log_prob(taken) - old).exp(), (gain - gain.mean()) / (gain.std() + 1e-8)
            surrogate = torch.min(gain * ratio, gain * ratio.clamp(0.8, 1.2)).mean()
            loss = (
                0.25 * (critic(states).flatten() - returns).pow(2).mean() - surrogate - 0.01 * policy.entropy().mean()
            )
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
finish(*agent.parameters())
