"""How ranks talk to each other: through the program's own key-value store.

A collective of ours would hang the program as soon as one rank did not take part. Here every wait has a limit.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from firstfault._base.crash_log import pause_hang_timer

_SPOKE = 1 << 24  # one counter holds how many have come, and how many of them had something to say
_OPEN, _ABANDONED = "open", "abandoned"
_LONGEST_NAP = 0.05


def store() -> Any:
    """Never kept: the program must be able to close it, and reuse its port or file."""
    return dist.distributed_c10d._get_default_store()


def naps(size: int) -> Iterator[float]:
    """Yields the seconds so far, ever more rarely, and rarely enough for one server to answer `size` ranks."""
    began = time.monotonic()
    while True:
        yield (waited := time.monotonic() - began)
        time.sleep(min(max(waited / 8, size * 2e-5), _LONGEST_NAP))


def say(key: str, word: object) -> None:
    """With the rank, because some stores take a second, equal word for the first."""
    store().append(key, json.dumps([dist.get_rank(), word]) + "\n")


def heard(key: str) -> list[Any]:
    return [json.loads(line)[1] for line in store().get(key).splitlines()]


class StoreChannel:
    """Votes among ranks that do the same things in the same order. Either all of them get a result, or none does."""

    def __init__(self, prefix: str, size: int, patience: float) -> None:
        self.size, self.is_open = size, True
        self._prefix, self._patience = prefix, patience
        self._number = 0

    def vote(self, word: object = None) -> list[Any] | None:
        """The words that are not None, in no order. None, from then on, if a rank stays away."""
        if not self.is_open:
            return None
        try:
            with pause_hang_timer():
                words = self._vote(word)
        except RuntimeError:  # the store has gone with its host, as the program is about to learn
            words = None
        self.is_open = words is not None
        self._number += 1
        return words

    def close(self) -> None:
        """Spares the others the wait for this rank's next vote."""
        if self.is_open:
            self.is_open = False
            store().compare_set(self._key("result"), "", _ABANDONED)

    def _vote(self, word: object) -> list[Any] | None:
        shared, result = store(), self._key("result")
        if word is not None:
            say(self._key("words"), word)
        spoke, came = divmod(shared.add(self._key("count"), 1 + _SPOKE * (word is not None)), _SPOKE)
        if came == self.size:
            outcome = shared.compare_set(result, "", str(spoke)).decode()
            for name in ("count", "result", "words") if self._number else ():
                shared.delete_key(self._key(name, back=1))
        else:
            for waited in naps(self.size):
                change = ("", _ABANDONED) if waited > self._patience else (_OPEN, _OPEN)
                if (outcome := shared.compare_set(result, *change).decode()) != _OPEN:
                    break
        return None if outcome == _ABANDONED else heard(self._key("words")) if int(outcome) else []

    def _key(self, name: str, back: int = 0) -> str:
        return f"{self._prefix}/{self._number - back}/{name}"
