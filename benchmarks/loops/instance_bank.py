"""Instance discrimination, whose buffer holds a code for each sample. The size is the number of samples."""

import torch
from torch import nn
from turns import SIZE, finish, iterations

SAMPLES = 120_000 * SIZE


class Discriminator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Linear(32, 96)
        self.register_buffer("codes", nn.functional.normalize(torch.randn(SAMPLES, 96)))

    def forward(self, features: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        fresh, stored = nn.functional.normalize(self.encoder(features)), self.codes.index_select(0, indices)
        self.codes.index_copy_(0, indices, nn.functional.normalize(stored + fresh.detach()))
        return fresh @ stored.T / 0.1


torch.manual_seed(0)
model, labels = Discriminator(), torch.arange(64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

for _step in iterations():
    loss = nn.functional.cross_entropy(model(torch.randn(64, 32), torch.randint(SAMPLES, (64,))), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
finish(*model.state_dict().values())
