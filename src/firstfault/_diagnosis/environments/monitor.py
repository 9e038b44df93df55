"""Checks what a vector of environments gives, with one native pass over each array."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from firstfault import _native
from firstfault._diagnosis.environments.bad_values import REWARD, BadEnvValue
from firstfault._diagnosis.environments.rerun import Rerun

_MOST_BAD_VALUES, _MOST_TRACED = 256, 8


def parts_of(observation: Any, reward: Any = None) -> Iterator[tuple[str, Any]]:
    """Yield the reward and each part of the observation, with its name."""
    if reward is not None:
        yield REWARD, reward
    if isinstance(observation, Mapping | tuple):
        items = observation.items() if isinstance(observation, Mapping) else enumerate(observation)
        yield from ((f"observation[{key!r}]", value) for key, value in items)
    else:
        yield "observation", observation


class EnvMonitor:
    """Follows the steps of one vector. `envs` are those that step in this process, and it keeps none alive."""

    def __init__(self, name: str, envs: Sequence[Any] = ()) -> None:
        self.steps = 0
        self._name = name
        self._reruns = [Rerun(env) for env in envs]
        self._began: dict[int, int] = {}
        self._idle: collections.Counter[int] = collections.Counter()  # steps of the vector that were its resets
        self._seen: dict[tuple[str, str], int] = {}  # by part and kind, the features that have been bad, as bits
        self._given: set[tuple[str, str]] = set()
        self._count = self._traced = 0
        self._actions: Any = None

    def before(self, actions: Any) -> None:
        """Note that a step is about to be taken, or a reset if `actions` is None."""
        self._actions = actions
        if actions is None:
            self._idle.subtract(index for index, began in self._began.items() if began > self.steps)
            self._began = dict.fromkeys(self._began, self.steps) | {-1: self.steps}
        else:
            self.steps += 1
        for rerun in self._reruns:
            rerun.remember()

    def look(self, observations: Any, rewards: Any = None, *, only: int | None = None) -> list[BadEnvValue]:
        """Return the bad values. Each environment has a row, unless these are the values of the one named by `only`."""
        if not _native.bad_values_in((observations, rewards)):
            return []
        found = []
        for part, values in parts_of(observations, rewards):
            known: set[int] = set()
            for index, row in enumerate(values) if only is None else [(only, values)]:
                if (bad := _native.bad_values_in(row)) and (features := _bad_features(row)) not in known:
                    known.add(features)
                    found.append(self._bad_value(part, index, bad[0][1]))
                    found[-1].features = features
        return found

    def ended(self, index: int, *, later: bool = False) -> None:
        """Note the end of an episode. With `later`, the vector's next step only resets this environment."""
        self._began[index] = self.steps + later
        self._idle[index] += later

    def is_first(self, bad: BadEnvValue) -> bool:
        """Note a value that leaves this vector, and return whether its part is bad in this way for the first time."""
        known = len(self._given)
        self._given.add((bad.part, bad.kind))
        return len(self._given) > known

    def has_made(self, bad: BadEnvValue) -> bool:
        """Return whether this vector has been the source of such a value before."""
        return (bad.part, bad.kind) in self._seen

    def is_new(self, bad: BadEnvValue) -> bool:
        """Note the value, and return whether a feature is bad in this way for the first time."""
        seen = self._seen.get(key := (bad.part, bad.kind), 0)
        if seen and not (bad.features & ~seen and self._count < _MOST_BAD_VALUES):
            return False
        self._seen[key], bad.is_mixed = seen | bad.features, bool(seen & bad.features)
        self._count += 1
        return True

    def trace(self, bad: BadEnvValue) -> None:
        """Look for the line, while the environment is still as this step left it."""
        if bad.is_mixed or self._traced >= _MOST_TRACED:  # the line found might be that of the older value
            return
        self._traced += 1
        if bad.index is not None and bad.index < len(self._reruns):
            try:
                action = None if bad.resets else _row(self._actions, bad.index)
            except (LookupError, TypeError):  # a vector of its own make
                return
            origin = self._reruns[bad.index].find_origin(action, lambda *result: _is_bad(bad.part, *result))
            if origin is not None:
                bad.stack, bad.complaint = origin.stack, origin.complaint

    def _bad_value(self, part: str, index: int, stats: _native.Stats) -> BadEnvValue:
        name = self._reruns[index].name if index < len(self._reruns) else self._name
        count, what = (stats.nan, "NaN") if stats.nan else (stats.inf, "Inf")
        label = f"the value is {what}" if stats.count == 1 else f"{count:,} of {stats.count:,} values are {what}"
        within = self.steps - self._began.get(index, self._began.get(-1, 0))
        step = self.steps - self._idle[index]
        return BadEnvValue(name, part, what.lower(), label, stats.count, index, step, within, within <= 0)


def _bad_features(value: Any) -> int:
    """Return the flat positions that are not finite, as bits. A nested value counts as one feature."""
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return 1
    return int.from_bytes(np.packbits(~np.isfinite(value), axis=None, bitorder="little").tobytes(), "little")


def _row(actions: Any, index: int) -> Any:
    return {key: _row(part, index) for key, part in actions.items()} if isinstance(actions, Mapping) else actions[index]


def _is_bad(part: str, observation: Any, reward: Any) -> Any:
    """Return the part's value if it is bad, and otherwise None."""
    value = dict(parts_of(observation, reward)).get(part)
    return value if _native.bad_values_in(value) else None
