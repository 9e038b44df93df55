"""A gated recurrent network written as a Python loop over bare parameters. The size is the sequence's length."""

import torch
from torch import nn
from turns import SIZE, finish, iterations

torch.manual_seed(0)
reading, gating, mixing = weights = [nn.Parameter(torch.randn(24, 24) / 8) for _ in range(3)]
optimizer = torch.optim.RMSprop(weights, lr=1e-5)

for _batch in iterations():
    signal, memory = torch.randn(8, 120 * SIZE, 24), torch.zeros(8, 24)
    for position in range(signal.shape[1]):
        gate = torch.sigmoid(memory @ gating)
        memory = gate * memory + (1 - gate) * torch.tanh(signal[:, position] @ reading + memory @ mixing)
    optimizer.zero_grad()
    nn.functional.mse_loss(memory, signal[:, -2]).backward()
    optimizer.step()
finish(*weights)
