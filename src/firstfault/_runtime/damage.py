"""Keeps the damaged models that a program has been left to deal with, and the sound ones that it trained."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from firstfault._base.findings import Finding
from firstfault._base.source import Place, loop_variables
from firstfault._native import Stack

# A damaged model has been trained for a long time after this many steps and an hour. Half a minute is enough once
# the outermost loop has gone round many times, and the model has been trained for twice as long as it was before.
LONG_STEPS, LONG_SECONDS, SHORT_SECONDS, MANY_ROUNDS = 1000, 3600.0, 30.0, 10
FINITE_DAMAGE = ("FF0601", "FF0605")  # no value shows it, so only a load or a new model undoes it
_STEPS_BETWEEN_LOOKS = 100
_MOST_KEPT, _MOST_TRAININGS = 256, 4096

# The identifier of the thread whose steps are being checked, if that is not the present one.
training_thread: ContextVar[int | None] = ContextVar("training_thread", default=None)


@dataclass(frozen=True)
class Signs:
    """Says why the program may deal with a damaged model. It is false if nothing shows that it does."""

    reason: str = ""  # follows "the program"
    is_trial: bool = False  # this training is one of several, and the others have models of their own
    is_search: bool = False  # and a library runs them

    def __bool__(self) -> bool:
        return bool(self.reason)


@dataclass(eq=False)
class Damage:
    """Describes a damaged model, or a training that the program gave up at a bad value."""

    finding: Finding
    place: Place  # where it was being trained
    signs: Signs
    model: Any = None  # what its integration knows it by
    is_repaired: Callable[[], bool] = bool
    gave_up: bool = False
    is_carried: bool = False  # it has outlasted the trial that made it
    step: int = 0  # the updates of the process before it
    steps: int = 0  # of the model since
    began: float = field(default_factory=time.monotonic)
    rounds: set[object] = field(default_factory=set)  # the values of the outermost loop's variable since

    @property
    def is_trial(self) -> bool:
        """Return whether the damage is confined to one trial of several."""
        return self.signs.is_trial and not self.is_carried

    @property
    def seconds(self) -> float:
        """Return the time since the damage."""
        return time.monotonic() - self.began

    def count(self, steps: int) -> bool:
        """Count steps of the damaged model, and return whether it has been trained for a long time."""
        before, self.steps = self.steps, self.steps + steps
        if self.is_trial or before // _STEPS_BETWEEN_LOOKS == self.steps // _STEPS_BETWEEN_LOOKS:
            return False
        if len(self.rounds) < MANY_ROUNDS:
            self.rounds.add(_round_of(Place.here()))
        is_plain = len(self.rounds) >= MANY_ROUNDS and self.steps >= 2 * self.step
        return self.steps >= LONG_STEPS and self.seconds >= (SHORT_SECONDS if is_plain else LONG_SECONDS)


class DamageLog:
    """Lists one process's damaged models and its sound ones, for all frameworks together."""

    def __init__(self) -> None:
        self.open: list[Damage] = []  # not seen to be repaired, oldest first
        self.past: list[Damage] = []  # all of them
        self.saved_for: Finding | None = None  # the finding whose capsule is in the run folder
        self.muted: set[int] = set()  # threads that last trained a damaged model: all they would report is its echo
        self._serials = itertools.count()
        self._sound: dict[int, Stack] = {}  # the latest trainings that were never damaged, and where each began
        self._has_moved_on = False  # a sound model has taken a step since the last damage
        # The fault handler sets these with the first damage. They decide whether it is a fault when the program ends.
        self.on_exception: Callable[[BaseException], object] = bool
        self.on_end: Callable[[], object] = bool

    @property
    def is_muted(self) -> bool:
        """Return whether this thread last trained a damaged model."""
        return bool(self.muted) and threading.get_ident() in self.muted

    def begin_training(self, stack: Stack | None = None) -> int:
        """Return a number for a training that begins with a new model, or with weights that were just loaded.

        `stack` is where it began, if not here.
        """
        self._sound[serial := next(self._serials)] = stack or Stack.capture(loop_variables)
        self._sound.pop(serial - _MOST_TRAININGS, None)
        return serial

    def add(self, damage: Damage, trainings: Iterable[int | None]) -> None:
        """Keep new damage, and count these trainings as sound no longer."""
        for serial in self._sound.keys() & set(trainings):
            del self._sound[serial]
        self._has_moved_on = False
        self.open = [*self.open[1 - _MOST_KEPT :], damage]
        self.past = [*self.past[1 - _MOST_KEPT :], damage]
        if not damage.gave_up:
            self.muted.add(threading.get_ident())

    def sound_step(self, repaired: Damage | None = None) -> None:
        """Note that this thread is training a sound model, which may be one that was damaged."""
        self.muted.discard(threading.get_ident())
        self._has_moved_on = True
        self.open = [damage for damage in self.open if damage is not repaired and not damage.gave_up]

    def of_round(self, place: Place) -> list[Damage]:
        """Return the damage that was done in the present iteration of the outermost loop, oldest first."""
        round = _round_of(place)
        return [damage for damage in self.past if round and not damage.gave_up and _round_of(damage.place) == round]

    def source_of_copy(self, place: Place) -> Damage | None:
        """Return the damage that invalid weights in another model have come from: the first of the latest round."""
        # A model that serves every client is repaired by the next one's load, while a copy of its damage lives on.
        name, value = _round_of(place) or ("", None)
        lately = [(name, value), (name, value - 1)] if isinstance(value, int) else [(name, value)]
        past = (damage for damage in self.past if not damage.gave_up)
        held = [
            damage
            for damage in past
            if damage in self.open or damage.signs.is_trial or _round_of(damage.place) in lately
        ]
        latest = self.of_round(place) or (self.of_round(held[-1].place) if held else [])
        return next((damage for damage in latest if damage in held), held[-1] if held else None)

    def left_at_end(self) -> Damage | None:
        """Return the damage that the program ends with, unless it has been repaired or a sound model came after it."""
        last = self.open[-1] if self.open else None
        return None if last is None or self._has_moved_on or last.is_repaired() else last

    def sound_trainings(self) -> Iterator[Place]:
        """Yield where each training that was never damaged began, newest first."""
        return (Place.of(stack.frames()) for stack in reversed(self._sound.values()))


def _round_of(place: Place) -> tuple[str, object] | None:
    """Return the variable of the outermost loop, with its value."""
    return next(iter(place.context.items()), None)
