"""What a program in loops/ or libraries/ imports, so that a benchmark can run it a few iterations at a time.

Each line of stdin is a number of iterations, and is answered with their processor time. To run one alone:

    echo 100 | PYTHONPATH=benchmarks python benchmarks/loops/q_learning.py 10
"""

from __future__ import annotations

import hashlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

SIZE = int(sys.argv[1]) if sys.argv[1:] else 1

# On import, so that the threads which a framework starts later stay on the same processor.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])


def iterations(wait: Callable[[], object] = lambda: None) -> Iterator[int]:
    """Count the iterations that stdin asks for, until it asks for 0. `wait` blocks until queued work is done.

    The clock runs on between turns, so that work which is left to a background thread is counted too.
    """
    numbers, start = itertools.count(), time.process_time()
    while count := int(sys.stdin.readline() or 0):
        yield from itertools.islice(numbers, count)
        wait()
        end = time.process_time()
        print("\ntook", end - start, flush=True)
        start = end


def finish(*results: Any) -> None:
    """Print a digest of the arrays that the program computed, which watching must not change."""
    digest = hashlib.sha256()
    for result in results:
        digest.update(result.detach().contiguous().numpy() if hasattr(result, "detach") else result.tobytes())
    print("\nresult", digest.hexdigest(), flush=True)
