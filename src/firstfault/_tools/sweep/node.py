"""Sweeps for one machine of a cluster, as a program of its own: Ray's processes have threads, so they cannot fork.

It reads pickles on stdin: a request, and then ranges to sweep. For each it writes news, and then None.
"""

from __future__ import annotations

import os
import pickle
import time

from firstfault._base.errors import UsageError
from firstfault._diagnosis.quarantine.listing import Entry
from firstfault._tools.sweep.local import Local

SECONDS_BETWEEN_NEWS = 0.25


def main() -> None:
    """Answer orders until stdin ends."""
    orders, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # The supervisor learns of a death here when the pipe closes, so no worker may hold it.
    os.register_at_fork(after_in_child=lambda: os.dup2(0, replies.fileno()))

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    try:
        local = Local(pickle.load(orders))
        reply(local.identity)
        while True:
            samples = pickle.load(orders)
            entries: dict[int, Entry] = {}
            due = time.monotonic() + SECONDS_BETWEEN_NEWS
            for settled, failed in local.sweep(samples):
                entries |= failed
                if time.monotonic() > due or settled == samples:
                    reply((settled, entries))
                    entries, due = {}, time.monotonic() + SECONDS_BETWEEN_NEWS
            reply(None)
    except UsageError as error:
        reply(error)
    except (EOFError, BrokenPipeError):
        os._exit(0)
