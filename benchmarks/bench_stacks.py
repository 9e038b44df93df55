"""A watched step against an unwatched one, on one thread: a compiled model, a compiled step, and the Trainer.

As in bench_step.py, each side is a process of its own, and they take turns on one processor.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from serving import STEADY_HEAP, served
from timing import Targets, alternate_measured

# For each stack: the steps in one turn, and the rounds.
PLANS = {"compiled model": (2, 40), "compiled step": (2, 40), "Trainer": (1, 40)}
SIDES = ("unwatched", "watched")
TARGET = 1.03


def compiled(whole: bool) -> Callable[[], object]:
    import torch
    from torch import nn

    layers = [part for _ in range(4) for part in (nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU())]
    model = nn.Sequential(*layers, nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    forward = model if whole else torch.compile(model)

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(forward(x), y).backward()
        optimizer.step()

    return partial(torch.compile(step) if whole else step, torch.randn(512, 256), torch.randint(10, (512,)))


def serve_compiled(name: str) -> None:
    step = compiled(whole=name == "compiled step")
    while sys.stdin.readline() == "go\n":
        step()  # the other side has had the caches
        start = time.process_time()
        for _ in range(PLANS[name][0]):
            step()
        print("took", (time.process_time() - start) / PLANS[name][0], flush=True)


def serve_trainer() -> None:
    """The Trainer owns the loop, so a callback waits for each turn. A step is two batches, with clipping and AdamW."""
    import torch
    import transformers

    class Turns(transformers.TrainerCallback):
        start = 0.0

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if self.start:
                print("took", time.process_time() - self.start, flush=True)
            control.should_training_stop = sys.stdin.readline() != "go\n"
            self.start = time.process_time()

    sizes = {"vocab_size": 2000, "n_positions": 64, "n_embd": 128, "n_layer": 4, "n_head": 4}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(2000, (4096, 64))]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "use_cpu": True}
        arguments = transformers.TrainingArguments(folder, save_strategy="no", report_to=[], **settings)
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Turns()]).train()


def serve() -> None:
    import torch

    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    for name in PLANS:
        torch.manual_seed(0)
        serve_trainer() if name == "Trainer" else serve_compiled(name)


def ask(server: subprocess.Popen[str]) -> float:
    print("go", file=server.stdin, flush=True)
    return next(float(line.split()[1]) for line in server.stdout if line.startswith("took"))


def main() -> None:
    print("Stacks")
    targets = Targets()
    with served(__file__, SIDES, os.environ | STEADY_HEAP) as servers:
        for name, (_, rounds) in PLANS.items():
            times = alternate_measured({side: partial(ask, servers[side]) for side in SIDES}, rounds=rounds)
            targets.show(f"{name}, unwatched", f"{times.median('unwatched') * 1000:.2f} ms")
            targets.at_most(f"{name}, watched", times.ratio("watched", "unwatched"), TARGET)
            for server in servers.values():
                print("next", file=server.stdin, flush=True)
    targets.finish()


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
