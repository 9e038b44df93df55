"""Lets ranks talk to each other through the program's own key-value store.

A collective of ours would hang the program as soon as one rank did not take part. Here every wait has a limit.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from firstfault._base.crash_log import pause_hang_timer

_WITH_VALUE = 1 << 24  # one counter holds how many have come, and how many of them had something to say
_OPEN, _ABANDONED = "open", "abandoned"
_LONGEST_SLEEP = 0.05


def store() -> Any:
    """Return the default store. Never keep it: the program must be able to close it, and reuse its port or file."""
    return dist.distributed_c10d._get_default_store()


def poll(size: int) -> Iterator[float]:
    """Yield the seconds so far, ever more rarely, and rarely enough for one server to answer `size` ranks."""
    began = time.monotonic()
    while True:
        yield (waited := time.monotonic() - began)
        time.sleep(min(max(waited / 8, size * 2e-5), _LONGEST_SLEEP))


def post(key: str, value: object) -> None:
    """Append a value under a key. The rank goes with it, as some stores take a second, equal value for the first."""
    store().append(key, json.dumps([dist.get_rank(), value]) + "\n")


def read_posts(key: str) -> list[Any]:
    """Return the values that have been posted under a key."""
    return [json.loads(line)[1] for line in store().get(key).splitlines()]


class StoreChannel:
    """Holds votes among ranks that do the same things in the same order. All of them get a result, or none."""

    def __init__(self, prefix: str, size: int, patience: float) -> None:
        self.size, self.is_open = size, True
        self._prefix, self.patience = prefix, patience
        self._number = 0

    def vote(self, value: object = None) -> list[Any] | None:
        """Return all ranks' values that are not None, in no order. Return None, from then on, if a rank stays away."""
        if not self.is_open:
            return None
        try:
            with pause_hang_timer():
                values = self._vote(value)
        except RuntimeError:  # the store has gone with its host, as the program is about to learn
            values = None
        self.is_open = values is not None
        self._number += 1
        return values

    def close(self) -> None:
        """Spare the others the wait for this rank's next vote."""
        if self.is_open:
            self.is_open = False
            store().compare_set(self._key("result"), "", _ABANDONED)

    def _vote(self, value: object) -> list[Any] | None:
        shared, result = store(), self._key("result")
        if value is not None:
            post(self._key("values"), value)
        with_value, arrived = divmod(shared.add(self._key("count"), 1 + _WITH_VALUE * (value is not None)), _WITH_VALUE)
        if arrived == self.size:
            outcome = shared.compare_set(result, "", str(with_value)).decode()
            for name in ("count", "result", "values") if self._number else ():
                shared.delete_key(self._key(name, back=1))
        else:
            for waited in poll(self.size):
                change = ("", _ABANDONED) if waited > self.patience else (_OPEN, _OPEN)
                if (outcome := shared.compare_set(result, *change).decode()) != _OPEN:
                    break
        return None if outcome == _ABANDONED else read_posts(self._key("values")) if int(outcome) else []

    def _key(self, name: str, back: int = 0) -> str:
        return f"{self._prefix}/{self._number - back}/{name}"
