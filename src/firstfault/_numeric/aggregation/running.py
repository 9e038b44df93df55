"""Computes the weighted mean of updates that arrive one at a time."""

from __future__ import annotations

import threading
from typing import Any

from firstfault import _native
from firstfault._numeric.aggregation.outcome import Outcome, Reason, invalid_result, nothing_to_aggregate
from firstfault._numeric.aggregation.reference import Reference, read_model, read_threads, read_weight
from firstfault._numeric.aggregation.roles import Roles
from firstfault._numeric.aggregation.trees import Flat, Template, flatten

_MAX_GROUPS = 4


class _Group:
    """Sums the valid updates that have one structure."""

    def __init__(self, reference: Reference, threads: int) -> None:
        self.reference = reference
        self.mean = _native.RunningMean(reference.schema, threads)
        self.template: Template | None = None
        self.runs: list[range] = []  # of positions
        self.size = 0

    def add(self, position: int, flat: Flat, order: list[str], weight: float) -> Reason | None:
        problem = self.mean.add([flat.arrays[key] for key in order], weight)
        if problem is not None:
            return self.reference.reason(problem)
        self.template = self.template or Template(flat, order)
        start = self.runs.pop().start if self.runs and self.runs[-1].stop == position else position
        self.runs.append(range(start, position + 1))
        self.size += 1
        return None


class RunningMean:
    """Keeps a weighted mean in memory that does not grow with the clients. Any thread may call its methods.

    With no `like`, the structure that most updates have is known only at the end. `add` then goes by the updates so
    far, and `finish` has the last word.
    """

    def __init__(
        self, like: Any = None, *, roles: Any = None, deltas: bool = False, threads: int | None = None
    ) -> None:
        self._roles = Roles(roles, like, deltas)
        self._threads = read_threads(threads)
        self._lock = threading.Lock()
        self._count = 0
        self._rejected: dict[int, Reason] = {}
        self._groups: list[_Group] = []
        if like is not None:
            self._groups.append(_Group(Reference(read_model(like, "like"), self._roles, is_model=True), self._threads))

    def add(self, update: Any, weight: Any = 1.0) -> Reason | None:
        """Take an update in, or return why not. Its arrays are not needed after the call."""
        flat, number = flatten(update), read_weight(weight)
        with self._lock:
            position = self._count
            if isinstance(flat, Reason):
                reason: Reason | None = flat
            else:
                reason = number if isinstance(number, Reason) else self._place(position, flat, number)
            self._count += 1
            if reason is not None:
                self._rejected[position] = reason
                return reason
            assert isinstance(flat, Flat)
            order = self._leader().reference.align(flat)
            return order if isinstance(order, Reason) else None

    def finish(self) -> Outcome:
        """Return the mean of the valid updates so far; more may be added. Raise `Fault` if they have no weight."""
        with self._lock:
            rejected = dict(self._rejected)
            if not self._groups:
                raise nothing_to_aggregate(self._count, rejected)
            leader = self._leader()
            reference, notes = leader.reference, leader.reference.notes()
            self._roles.assign(reference.keys)  # raises if they were meant for other tensors
            for group in self._groups:
                reason = reference.align(Flat(None, {}, group.reference.forms))
                if isinstance(reason, Reason):
                    rejected.update({position: reason for run in group.runs for position in run})
            if sum(group.size == leader.size for group in self._groups) > 1:
                notes.append(
                    "As many valid updates have another structure, so which is right is unknown; "
                    "the earlier was taken. Pass the global model as like=."
                )
            if leader.template is None or leader.mean.empty:
                raise nothing_to_aggregate(self._count, rejected)
            arrays = leader.template.empty()
            if (problem := leader.mean.finish(arrays)) is not None:
                raise invalid_result(reference.reason(problem), rejected)
            return Outcome(leader.template.fill(arrays), dict(sorted(rejected.items())), notes=notes)

    def _leader(self) -> _Group:
        return max(self._groups, key=lambda group: group.size)

    def _place(self, position: int, flat: Flat, weight: float) -> Reason | None:
        for group in self._groups:
            order = group.reference.align(flat)
            if not isinstance(order, Reason):
                return group.add(position, flat, order, weight)
        if len(self._groups) == _MAX_GROUPS or any(group.reference.is_model for group in self._groups):
            mismatch = self._leader().reference.align(flat)
            assert isinstance(mismatch, Reason)
            return mismatch
        group = _Group(Reference(flat, self._roles, is_model=False, tentative=True), self._threads)
        reason = group.add(position, flat, group.reference.keys, weight)
        if reason is None:
            self._groups.append(group)
        return reason
