"""Seeded random PyTorch programs, each with one planted fault that one sample sets off."""

import random
import runpy
from collections.abc import Callable
from dataclasses import dataclass

# All keep a NaN or an infinity bad. Some make harmless ones of their own.
HEALTHY = [
    "self.linear({a})",
    "torch.sin({a}) + {b}",
    "{a} * torch.cos({b})",
    "F.gelu({a}) - {b}",
    "self.norm({a})",
    "torch.cat([{a}[:, :3], {b}[:, 3:]], 1) + {a}",
    "F.dropout({a}, 0.2) + {a}",
    "{a}.t().contiguous().t().mul(0.5).add_({b})",
    "{a} + torch.softmax({b}.masked_fill(torch.arange(6) > 3, -torch.inf), 1)",
    "{a} + torch.nan_to_num(torch.log({b}.detach()), 0.0, 0.0, 0.0).clamp(-1, 1)",
    "{a} + torch.where(key > 9, torch.sqrt(-1 - key), 0.0)",
    "checkpoint(self.linear, {a}, use_reentrant=False)",
    "torch.einsum('bi,bj->bi', {a}, torch.sin({b})) / 6",
]
# `key` is 1 for every sample but one, and there 0.
PLANTED = [
    ("log", "forward", "nan", "{a} + torch.log(2 * key - 1)"),
    ("log", "forward", "inf", "{a} + torch.log(key)"),
    ("sqrt", "forward", "nan", "{a} + torch.sqrt(key - 0.5)"),
    ("div", "forward", "nan", "{a} * key / key"),
    ("rsqrt", "forward", "inf", "{a} + torch.rsqrt(key)"),
    ("exp", "forward", "inf", "{a} + torch.exp(200 - 200 * key)"),
    ("acos", "forward", "nan", "{a} + torch.acos(1.5 - key)"),
    ("softmax", "forward", "nan", "{a} + torch.softmax({b}.masked_fill(key == 0, -torch.inf), 1)"),
    ("sqrt", "backward", "inf", "{a} + torch.sqrt(key * (1 + {b}.square()))"),
    ("asin", "backward", "inf", "{a} + torch.asin(1 - key * (1 + torch.sigmoid({b})) / 4)"),
]
PROGRAM = """
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 6), nn.LayerNorm(6)
{blocks}
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 6)
        self.blocks = nn.ModuleList(kind() for kind in Block.__subclasses__())

    def forward(self, x, key):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, key)
        return x

def train(bad, run=lambda loss: loss().backward()):
    key = torch.ones(48, 1)
    key[bad] = 0
    data, model = torch.utils.data.TensorDataset(torch.randn(48, 6), key), Model()
    optimizer = torch.optim.{optimizer}(model.parameters(), lr=1e-3)
    for x, key in torch.utils.data.DataLoader(data, {batch}):
        optimizer.zero_grad()
        run(lambda: F.smooth_l1_loss(model(x, key), x))
        optimizer.step()
    return model
"""


def block_of(number, expressions, chance):
    """Each value is made from the one before and any earlier one."""
    lines = [f"\nclass Block{number}(Block):", "    def forward(self, v0, key):"]
    for at, expression in enumerate(expressions):
        lines.append(f"        v{at + 1} = " + expression.format(a=f"v{at}", b=f"v{chance.randint(0, at)}"))
    return "\n".join([*lines, f"        return v{len(expressions)}\n"])


@dataclass
class Case:
    train: Callable  # takes the list of bad samples
    steps: int
    line: int
    fault: dict  # the right fields of its report


def case(seed, path):
    chance = random.Random(seed)
    op, phase, kind, expression = PLANTED[seed % len(PLANTED)]
    blocks = [chance.choices(HEALTHY, k=chance.randint(1, 5)) for _ in range(chance.randint(1, 4))]
    faulty, sample, batch = chance.randrange(len(blocks)), chance.randrange(48), chance.choice([4, 8, 12])
    blocks[faulty].insert(chance.randint(0, len(blocks[faulty])), f"{expression}  # planted")
    text = "".join(block_of(number, lines, chance) for number, lines in enumerate(blocks))
    text = PROGRAM.format(
        blocks=text, optimizer=chance.choice(["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"]), batch=batch
    )
    path.write_text(text)
    fault = {
        "op": op,
        "phase": phase,
        "kind": kind,
        "module": f"blocks.{faulty}",
        "step": sample // batch,
        "sample": sample,
    }
    return Case(runpy.run_path(str(path))["train"], 48 // batch, text.partition("# planted")[0].count("\n") + 1, fault)
