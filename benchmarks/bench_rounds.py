"""What watching adds to the server's work in a round of Flower's FedAvg, for 16 updates the size of ResNet-18."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

from timing import Targets, alternate_measured

CLIENTS = 16
SHAPES = [(512, 512, 3, 3)] * 4 + [(128, 128, 3, 3)] * 12 + [(256,)] * 106


def main() -> None:
    import numpy as np
    from flwr.app import ArrayRecord, ConfigRecord, Message, Metadata, MetricRecord, RecordDict
    from flwr.serverapp.strategy import FedAvg

    import firstfault

    logging.getLogger("flwr").setLevel(logging.ERROR)
    random = np.random.default_rng(0)

    def arrays() -> ArrayRecord:
        return ArrayRecord([random.random(shape, np.float32) for shape in SHAPES])

    def reply(node: int) -> Message:
        content = RecordDict({"arrays": arrays(), "metrics": MetricRecord({"num-examples": 10})})
        return Message(content=content, metadata=Metadata(1, "", node, 1, "", "", time.time(), 3600, "train"))

    model, replies = arrays(), [reply(node) for node in range(CLIENTS)]
    strategy = FedAvg(fraction_train=0.0)

    def one_round() -> float:
        start = time.perf_counter()
        strategy.configure_train(1, model, ConfigRecord(), None)
        strategy.aggregate_train(1, replies)
        return time.perf_counter() - start

    def watched() -> float:
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()):
            with firstfault.watch(out=out) as watch:
                seconds = one_round()
            if watch.report["verdict"] != "healthy":
                sys.exit(f"the round was not watched: {watch.report['coverage']}")
            return seconds

    times = alternate_measured({"unwatched": one_round, "watched": watched}, rounds=9)
    print("A round on Flower's server")
    figure = f"{times.median('unwatched') * 1000:.0f} ms; watched {times.ratio('watched', 'unwatched'):.2f}x"
    Targets().show("FedAvg's aggregation", figure)


if __name__ == "__main__":
    if sys.argv[1:] == ["offline"]:
        main()
    else:
        sys.path.append(str(Path(__file__).parent.parent / "tests/helpers"))
        import offline

        if not offline.is_available():
            sys.exit("rounds: not run, as it needs `unshare` and a network namespace for Flower")
        os.execvp("unshare", offline.wrapped([sys.executable, __file__, "offline"]))
