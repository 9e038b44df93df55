"""On a GPU: a watched step of ResNet-50 and of GPT-2 against an unwatched one, and `scan` against `sum`.

Each side is a process of its own. A turn is several steps with no wait between them, as in a real loop.
`--tiny` runs the same code on the CPU with very small models, to show that it runs: its figures mean nothing.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from timing import Targets, Times, alternate, alternate_measured

TINY = "--tiny" in sys.argv
DEVICE = "cpu" if TINY else "cuda"
STEPS, ROUNDS, SCANNED_BYTES = (2, 1, 1 << 16) if TINY else (10, 11, 4 << 30)
# With their targets. A fused optimizer is gated on the device, and any other step waits for its check.
WORKLOADS = {"ResNet-50, fused SGD": 1.02, "ResNet-50, SGD": None, "GPT-2, fused AdamW": 1.02, "GPT-2, AdamW": 1.05}


def resnet() -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]} if TINY else {}
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000, **sizes))
    images = torch.randn((2, 3, 32, 32) if TINY else (256, 3, 224, 224)).to(memory_format=torch.channels_last)
    batch = {"pixel_values": images, "labels": torch.randint(1000, (len(images),))}
    return model.to(memory_format=torch.channels_last), batch


def gpt2() -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(use_cache=False, **(sizes if TINY else {})))
    tokens = torch.randint(model.config.vocab_size, (2, 8) if TINY else (16, 1024))
    return model, {"input_ids": tokens, "labels": tokens}


def make_step(name: str) -> Callable[[], None]:
    torch.manual_seed(0)
    model, batch = resnet() if "ResNet" in name else gpt2()
    model.to(DEVICE).train()
    batch = {key: tensor.to(DEVICE) for key, tensor in batch.items()}
    if "SGD" in name:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, fused="fused" in name or None)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused="fused" in name or None)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        if "GPT" in name:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def wait() -> None:
    if not TINY:
        torch.cuda.synchronize()


def serve(name: str) -> None:
    """Answer each line of stdin with the time of a step. An optimizer that was built in a loop would not be gated."""
    step = make_step(name)
    for _ in sys.stdin:
        wait()
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        wait()
        print((time.perf_counter() - start) / STEPS, flush=True)


def ask(server: subprocess.Popen[str]) -> float:
    print(file=server.stdin, flush=True)
    return float(server.stdout.readline() or sys.exit(f"{server.args} failed"))


def time_steps(name: str) -> Times:
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.ExitStack() as stack:
            sides = {}
            for side, prefix in (("unwatched", []), ("watched", ["-m", "firstfault", "run", "--out", folder])):
                command = [sys.executable, *prefix, __file__, "serve", name, *sys.argv[1:]]
                server = subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
                sides[side] = partial(ask, stack.enter_context(server))
            times = alternate_measured(sides, rounds=ROUNDS)
        report = json.loads(Path(folder, "report.json").read_text())
    coverage = report["coverage"]
    if (report["verdict"], coverage["unwatched"], coverage["steps"]) != ("healthy", [], (ROUNDS + 1) * STEPS):
        sys.exit(f"the watched side was not healthy and watched throughout: {report}")
    return times


def time_scans(check: Callable[[str, float, float], None], targets: Targets) -> None:
    import firstfault

    for dtype in (torch.float32, torch.bfloat16):
        values = torch.randn(SCANNED_BYTES // dtype.itemsize, dtype=dtype, device=DEVICE)
        sides = {"scan": partial(firstfault.scan, values), "sum": lambda values=values: values.sum().item()}
        times = alternate(sides, rounds=ROUNDS, calls=STEPS)
        targets.show(f"sum, {dtype}", f"{SCANNED_BYTES / times.median('sum') / 1e9:,.0f} GB/s")
        check(f"scan against sum, {dtype}", times.ratio("sum", "scan"), 0.85)


def main() -> None:
    if not TINY and not torch.cuda.is_available():
        print("GPU: there is none here, so nothing is measured")
        return
    if TINY:
        os.environ["FIRSTFAULT_DEVICE_PATH"] = "1"
    print(f"GPU: {'none, this is a rehearsal' if TINY else torch.cuda.get_device_name()}; PyTorch {torch.__version__}")
    targets = Targets()

    def only_show(label: str, value: float, target: float) -> None:
        targets.show(label, f"{value:.3f}x")

    for name, target in WORKLOADS.items():
        times = time_steps(name)
        targets.show(f"{name}, unwatched", f"{times.median('unwatched') * 1000:.1f} ms")
        judge = only_show if TINY or target is None else targets.at_most
        judge(f"{name}, watched", times.ratio("watched", "unwatched"), target or 0)
    time_scans(only_show if TINY else targets.at_least, targets)
    targets.finish()


if __name__ == "__main__":
    serve(sys.argv[2]) if "serve" in sys.argv else main()
