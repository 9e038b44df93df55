"""Skip-gram with negative sampling and SparseAdam. The size is the vocabulary's."""

import torch
from torch import nn
from turns import SIZE, finish, iterations

WORDS = 50_000 * SIZE


class SkipGram(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.centres, self.contexts = nn.Embedding(WORDS, 64, sparse=True), nn.Embedding(WORDS, 64, sparse=True)

    def forward(self, centre: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
        scores = torch.bmm(self.contexts(others), self.centres(centre).unsqueeze(2)).squeeze(2)
        return -nn.functional.logsigmoid(scores[:, 0]).mean() - nn.functional.logsigmoid(-scores[:, 1:]).mean()


torch.manual_seed(0)
model = SkipGram()
optimizer = torch.optim.SparseAdam(model.parameters())

for _step in iterations():
    optimizer.zero_grad()
    model(torch.randint(WORDS, (128,)), torch.randint(WORDS, (128, 6))).backward()
    optimizer.step()
finish(*model.parameters())
