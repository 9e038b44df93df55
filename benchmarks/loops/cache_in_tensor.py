"""Generation by plain functions, with keys and values cached in one tensor. The size is the cache's capacity."""

import torch
from torch.nn.functional import layer_norm
from turns import SIZE, finish, iterations

LAYERS, WIDTH, WORDS = 4, 128, 500

torch.manual_seed(0)
embedding, projections = torch.randn(WORDS, WIDTH), torch.randn(LAYERS, WIDTH, 3 * WIDTH) / WIDTH**0.5
cache = torch.zeros(LAYERS, 2, 4096 * SIZE, WIDTH)


@torch.inference_mode()
def generate(token: int) -> int:
    for position in range(64):
        x = embedding[token]
        for layer in range(LAYERS):
            query, key, value = (layer_norm(x, (WIDTH,)) @ projections[layer]).chunk(3)
            cache[layer, 0, position], cache[layer, 1, position] = key, value
            keys, values = cache[layer, :, : position + 1]
            x = x + torch.softmax(keys @ query / WIDTH**0.5, dim=0) @ values
        token = int(torch.multinomial(torch.softmax(embedding @ x / WIDTH, dim=0), 1))
    return token


for reply in iterations():
    generate(reply % WORDS)
finish(cache)
