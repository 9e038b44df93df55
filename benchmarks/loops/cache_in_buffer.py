"""Generation, with keys and values cached in each layer's buffers. The size is the cache's capacity."""

import torch
from torch import nn
from turns import SIZE, finish, iterations

WIDTH, HEADS, WORDS, CAPACITY = 128, 4, 500, 4096 * SIZE


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.project, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("keys", torch.zeros(1, HEADS, CAPACITY, WIDTH // HEADS), persistent=False)
        self.register_buffer("values", torch.zeros_like(self.keys), persistent=False)

    def forward(self, x: torch.Tensor, position: int) -> torch.Tensor:
        query, key, value = self.project(self.norm(x)).view(3, 1, HEADS, 1, -1)
        end = position + 1
        self.keys[:, :, position:end], self.values[:, :, position:end] = key, value
        read = nn.functional.scaled_dot_product_attention(query, self.keys[:, :, :end], self.values[:, :, :end])
        return x + self.out(read.view(1, WIDTH))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(Attention() for _ in range(4))

    def forward(self, token: torch.Tensor, position: int) -> torch.Tensor:
        x = self.embed(token)
        for layer in self.layers:
            x = layer(x, position)
        return self.head(x)


torch.manual_seed(0)
model, token = Decoder().eval(), torch.tensor([0])

with torch.no_grad():
    for _reply in iterations():
        for position in range(64):
            token = torch.multinomial(model(token, position).softmax(-1), 1)[0]
finish(token, *model.buffers())
