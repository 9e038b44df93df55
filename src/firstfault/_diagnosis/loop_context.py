"""Logs the program's loop variables whenever it turns to another model, to tell whose training diverged."""

from __future__ import annotations

import collections
import itertools

from firstfault import _native
from firstfault._base import notes, source
from firstfault._base.findings import Context
from firstfault._base.source import Place

_MOST = 256


class LoopContextLog:
    """Holds the most recent of those points."""

    def __init__(self) -> None:
        self._marks: collections.deque[tuple[int, _native.Stack, Context]] = collections.deque(maxlen=_MOST)

    def add(self, step: int) -> None:
        """Log the loop variables as they are now."""
        self._marks.append((step, _native.Stack.capture(source.loop_variables), notes.current))

    def context_at(self, step: int, now: Context) -> Context:
        """Return the loop variables, from the outermost in, that were the same before this step and after it."""
        contexts = [(at, Place.of(stack.frames(), noted).context) for at, stack, noted in self._marks]
        before = next((context for at, context in reversed(contexts) if at <= step), {})
        after = next((context for at, context in contexts if at > step), now)
        later, keys = {level: after[key] for level, key in source.levels(after).items()}, source.levels(now)
        same = itertools.takewhile(lambda item: later.get(item[0]) == before[item[1]], source.levels(before).items())
        return {keys.get(level, key): before[key] for level, key in same}
