"""Measures what naming each sample in the crash log adds to a DataLoader's fetch."""

import os
import tempfile
import time
from collections.abc import Callable

from timing import Targets, alternate
from torch.utils.data._utils import fetch

from firstfault import _native
from firstfault._integrations.torch.hooks import fetches

RECORDS = 32_000
PLAIN_FETCH = fetch._MapDatasetFetcher.fetch


def epoch(batch_size: int | None, *, watched: bool, in_worker: bool = True) -> Callable[[], None]:
    fetcher = fetch._MapDatasetFetcher(range(RECORDS), batch_size is not None, lambda data: data, False)
    fetcher._firstfault = fetches.Watch(fetcher, "map", trains=not in_worker)
    keys = list(range(RECORDS))
    batches = [keys[start : start + batch_size] for start in range(0, RECORDS, batch_size)] if batch_size else keys
    load = fetch._MapDatasetFetcher.fetch if watched else PLAIN_FETCH

    def run() -> None:
        for batch in batches:
            load(fetcher, batch)

    return run


def main() -> None:
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        _native.open_crash_log(os.fsencode(os.path.join(folder, "box")), 0)
        fetches.install()
        for size, in_worker in ((32, True), (32, False), (None, True), (None, False)):
            sides = {"plain": epoch(size, watched=False), "watched": epoch(size, watched=True, in_worker=in_worker)}
            times = alternate(sides, clock=time.thread_time)
            added = (times.median("watched") - times.median("plain")) / RECORDS * 1e6
            how = f"batches of {size}" if size else "unbatched"
            targets.at_most(f"samples: one, {how}, {'in a worker' if in_worker else 'no workers'}", added, 2, " us")
    targets.finish()


if __name__ == "__main__":
    main()
