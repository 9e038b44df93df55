"""A watched step on two ranks against an unwatched one, and the merging of 1,024 ranks' records.

Each side is a pair of processes, one on each processor. The time is the wall's, as ranks spend some of it waiting.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

from serving import STEADY_HEAP, served
from timing import Targets, Times, alternate_measured

# For each: the wrapper, the model, the steps in one turn, the rounds, and the target.
PLANS = {
    "DDP, LeNet": ("ddp", "LeNet", 4, 16, 1.03),
    "DDP, transformer": ("ddp", "transformer", 1, 6, 1.03),
    "FSDP2, transformer": ("fsdp", "transformer", 1, 6, None),
}
SIDES = ("unwatched", "watched", "unwatched again", "watched under skip")
STARTS, HOSTS, RANKS_ON_A_HOST = 3, 128, 8


def serve() -> None:
    """Rank 0 answers each line of stdin with a figure."""
    import socket

    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from workloads import make_step

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    rank = int(os.fork() == 0)
    torch.set_num_threads(1)
    processors = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [processors[-1 - rank % len(processors)]])
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    wrappers = {"ddp": torch.nn.parallel.DistributedDataParallel, "fsdp": fully_shard}
    steps = {name: make_step(model, wrappers[wrapper]) for name, (wrapper, model, *_) in PLANS.items()}
    while True:
        asked = [None if rank else sys.stdin.readline().strip()]
        dist.broadcast_object_list(asked)
        if not (name := asked[0]):
            break
        steps[name]()  # the other side has had the caches
        start = time.perf_counter()
        for _ in range(PLANS[name][2]):
            steps[name]()
        if not rank:
            print((time.perf_counter() - start) / PLANS[name][2], flush=True)
    dist.destroy_process_group()
    if not rank:
        os.wait()


def ask(server: subprocess.Popen[str], name: str) -> float:
    print(name, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def measure(pooled: dict[str, Times]) -> None:
    with served(__file__, SIDES, os.environ | STEADY_HEAP | {"GLOO_SOCKET_IFNAME": "lo"}) as servers:
        for name, plan in PLANS.items():
            times = alternate_measured({side: partial(ask, servers[side], name) for side in SIDES}, rounds=plan[3])
            for side in SIDES:
                pooled[name].seconds[side] += times.seconds[side]


def merging_seconds(folder: str) -> float:
    sys.path.append(os.path.join(os.path.dirname(__file__), "..", "tests/helpers"))
    from clusters import generate

    hosts = generate(folder, HOSTS, RANKS_ON_A_HOST, origin=777)
    start = time.perf_counter()
    merged = subprocess.check_output([sys.executable, "-m", "firstfault", "report", *hosts, "--format", "json"])
    seconds = time.perf_counter() - start
    if json.loads(merged)["fault"]["rank"] != 777:
        sys.exit("the merged report names the wrong rank")
    return seconds


def main() -> None:
    pooled = {name: Times({side: [] for side in SIDES}) for name in PLANS}
    targets = Targets()
    print("Two ranks")
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(STARTS):
            measure(pooled)
        for name, times in pooled.items():
            targets.show(f"{name}, unwatched", f"{times.median('unwatched') * 1000:.1f} ms")
            for side in SIDES[1:]:
                ratio, target = times.ratio(side, "unwatched"), PLANS[name][4]
                if side == "watched" and target:
                    targets.at_most(f"{name}, {side}", ratio, target)
                else:
                    targets.show(f"{name}, {side}", f"{ratio:.3f}x")
        targets.at_most(f"report of {HOSTS * RANKS_ON_A_HOST:,} ranks", merging_seconds(folder), 10, " s")
    targets.finish()


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
