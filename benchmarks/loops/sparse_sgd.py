"""Matrix factorisation with sparse gradients and SGD. The size is the number of users and items."""

import torch
from torch import nn
from turns import SIZE, finish, iterations

torch.manual_seed(0)
users, items = nn.Embedding(150_000 * SIZE, 48, sparse=True), nn.Embedding(50_000 * SIZE, 48, sparse=True)
optimizer = torch.optim.SGD([users.weight, items.weight], lr=0.01)

for _step in iterations():
    user, item = torch.randint(users.num_embeddings, (256,)), torch.randint(items.num_embeddings, (256,))
    loss = nn.functional.mse_loss((users(user) * items(item)).sum(1), 5 * torch.rand(256))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
finish(users.weight, items.weight)
