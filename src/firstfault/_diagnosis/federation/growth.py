"""Decides, from the norms of each round, whether the aggregation is what makes the model grow or shrink.

A mean of models is never larger than the largest of them. Server momentum and Adam do exceed it, but by less in each
round, so that alone is no fault.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._base.source import Place

MOST_ROUNDS = 256
LEAST_GAIN = 1.02
_SAMPLE_SIZE, _LARGEST_SAMPLED = 256, 1 << 16
_PARALLEL = 0.98  # a cosine
_MOST_MOMENTUM = 12  # momentum of 0.9 moves a model 10 times as far as its clients do
_UNSTABLE, _BLOWN_UP = 1.2, 2  # by how much a client's training multiplies the norm
_SHRINKING = 0.8
_MOST_EXPLAINED = 0.25  # of the square of a step that is taken for noise


@dataclass(frozen=True)
class Weights:
    """Holds the norm of a model, and some values of one tensor that give its direction."""

    norm: float
    shape: tuple[int, ...]
    sample: tuple[float, ...]

    @classmethod
    def of(cls, norm: float, array: Any) -> Weights:
        """Take the sample from `array`, which is NumPy's or PyTorch's."""
        flat = array.reshape(-1)
        return cls(norm, tuple(array.shape), tuple(flat[:: max(1, len(flat) // _SAMPLE_SIZE)].tolist()))

    @property
    def sample_norm(self) -> float:
        """Return the norm of the sampled values."""
        return math.hypot(*self.sample)

    def is_version_of(self, model: Weights) -> bool:
        """Return whether these weights are nearer to the model than to zero, as a change to it would not be."""
        return 2 * self.cosine(model) * self.sample_norm > model.sample_norm

    def cosine(self, other: Weights) -> float:
        """Return the cosine between the two samples, or 0 if they cannot be compared."""
        return _cosine(self.sample, other.sample) if self.shape == other.shape else 0.0


def _cosine(first: Sequence[float], second: Sequence[float]) -> float:
    mine, theirs = math.hypot(*first), math.hypot(*second)
    if not (0 < mine < math.inf and 0 < theirs < math.inf):
        return 0.0
    return sum((a / mine) * (b / theirs) for a, b in zip(first, second, strict=True))


def is_noise(before: Weights, after: Weights, updates: Sequence[Weights]) -> bool:
    """Return whether the server took a large step that follows neither the model nor any client's change to it.

    Wrong weights move the result along the model, and too high a rate moves it along the clients' changes. The noise
    of differential privacy does neither.
    """
    if not updates or any(other.shape != before.shape for other in (after, *updates)):
        return False
    step = [new - old for old, new in zip(before.sample, after.sample, strict=True)]
    if not 0.1 * before.sample_norm < math.hypot(*step) < math.inf:
        return False
    samples = [
        [new - old for old, new in zip(before.sample, update.sample, strict=True)]
        if update.is_version_of(before)
        else update.sample
        for update in updates
    ]
    changes = [*samples, [sum(values) for values in zip(*samples, strict=True)]]
    along_change = max(_cosine(step, change) ** 2 for change in changes)
    return _cosine(step, before.sample) ** 2 + along_change < _MOST_EXPLAINED


def position_to_sample(arrays: Sequence[Any]) -> int:
    """Choose the largest array that is cheap to copy, or else the smallest."""
    sizes = [math.prod(array.shape) for array in arrays]
    return sizes.index(max((size for size in sizes if size <= _LARGEST_SAMPLED), default=min(sizes)))


@dataclass
class RoundNorms:
    """Holds the model's norm before a round, after its clients' training, and after its aggregation."""

    before: float
    smallest: float
    largest: float
    after: float
    cosine: float  # between the models before and after
    place: Place = field(default_factory=Place)  # of the aggregation
    step: int | None = None
    round: int | None = None
    is_noise: bool = False

    @property
    def gain(self) -> float:
        """Return how many times as large the result is as anything that went into it."""
        return self.after / largest if (largest := max(self.before, self.largest)) > 0 else 1.0

    @property
    def client_gain(self) -> float:
        """Return the most by which a client's training multiplied the norm."""
        return self.largest / self.before if self.before > 0 else 1.0

    @property
    def shrinks(self) -> bool:
        """Return whether the result is a scaled-down copy of the model."""
        return self.cosine > _PARALLEL and self.after < _SHRINKING * min(self.before, self.smallest)


def inflating_rounds(rounds: Sequence[RoundNorms]) -> list[RoundNorms]:
    """Return the rounds whose aggregation made the model as large as it now is, or none if that is normal."""
    inflating: list[RoundNorms] = []
    streak: list[RoundNorms] = []
    follows_outlier = False  # momentum goes on applying one client's huge update
    follows_noise = False  # and noise, which adds up as a random walk does
    for position, round in enumerate(rounds):
        streak = [*streak, round] if round.gain > LEAST_GAIN and not round.is_noise else []
        is_carried = follows_noise and _total_gain(streak) < _MOST_MOMENTUM * math.sqrt(len(streak))
        if streak and not follows_outlier and not is_carried and _is_unexplained(streak):
            inflating = streak
        elif round.client_gain < _UNSTABLE:  # else the clients have begun to fail on what they were handed
            inflating = []
        if not streak:
            follows_outlier = position > 0 and not inflating and round.client_gain >= _BLOWN_UP
            follows_noise = round.is_noise
    return inflating


def warning_about(rounds: Sequence[RoundNorms]) -> Finding | None:
    """Return a finding if the aggregation has rescaled a finite model too far for that to be intended."""
    inflating = inflating_rounds(rounds)
    if len(inflating) >= 3 and _total_gain(inflating) >= 10:
        return finding_of(inflating)
    shrinking = list(itertools.takewhile(lambda round: round.shrinks, reversed(rounds)))[::-1]
    if len(shrinking) < 2 or shrinking[-1].after > shrinking[0].before / 4:
        return None
    factor = statistics.median(round.after / min(round.before, round.smallest) for round in shrinking)
    return _finding(shrinking[0], Message("federation.shrunk", effect=_effect(shrinking, factor), factor=factor))


def finding_of(inflating: Sequence[RoundNorms]) -> Finding:
    """Blame the aggregation for the growth in these rounds."""
    effect = _effect(inflating, statistics.geometric_mean(round.gain for round in inflating))
    return _finding(inflating[0], Message("federation.inflated", effect=effect, is_sum=_keeps_direction(inflating)))


def any_larger(result: Weights, arrays: Iterable[Any]) -> bool:
    """Tell whether one of the arrays is a larger version of a result, as when a client scales up what it sends."""
    for array in (array for array in arrays if getattr(array, "shape", None) == result.shape):
        with contextlib.suppress(RuntimeError, TypeError, ValueError):  # it has no values to read
            other = Weights.of(math.nan, array.detach() if hasattr(array, "detach") else array)
            if other.sample_norm > LEAST_GAIN * result.sample_norm and other.cosine(result) > 0.9:
                return True
    return False


def ending_note(cause: str, where: str) -> str:
    """Return the note that keeps the later fault, which the aggregation's finding replaces."""
    return str(Message("federation.consequence", where=where, cause=cause))


def _total_gain(streak: Sequence[RoundNorms]) -> float:
    return math.prod(round.gain for round in streak)


def _keeps_direction(rounds: Sequence[RoundNorms]) -> bool:
    """Tell whether the model was only scaled, at least until its size made the clients' training unstable."""
    is_parallel = [round.cosine > _PARALLEL for round in rounds if round.before > 0]
    return bool(is_parallel) and (all(is_parallel) or (is_parallel[0] and rounds[0].gain >= 1.1))


def _exceeds_momentum(streak: Sequence[RoundNorms]) -> bool:
    """Tell whether the model grew by more than momentum could make of the clients' changes."""
    by_clients = sum(round.largest - round.before for round in streak)
    return sum(round.after - round.largest for round in streak) >= _MOST_MOMENTUM * by_clients


def _is_unexplained(streak: Sequence[RoundNorms]) -> bool:
    """Tell whether the growth is large, is not levelling off, and is more the server's than the clients'."""
    gains, total = [round.gain for round in streak], _total_gain(streak)
    is_steady = gains[-1] - 1 >= 0.75 * (statistics.median_high(gains) - 1)
    is_still_fast = gains[-1] >= 1.5 and total / max(gains) >= 20
    least = (1.5 if _keeps_direction(streak) else 2.5) if _exceeds_momentum(streak) else 6
    return (is_steady or is_still_fast) and total >= max(least, math.prod(round.client_gain for round in streak))


def _effect(rounds: Sequence[RoundNorms], factor: float) -> Message:
    norms = {"before": rounds[0].before, "after": rounds[-1].after}
    return Message("federation.rescaled", factor=factor, rounds=len(rounds), **norms)


def _finding(first: RoundNorms, message: Message) -> Finding:
    finding = Finding.of(message, "divergence", "observed", step=first.step, phase="aggregate", round=first.round)
    finding.location, finding.stack, finding.context = first.place.location, first.place.stack, first.place.context
    finding.weights_intact = False
    return finding
