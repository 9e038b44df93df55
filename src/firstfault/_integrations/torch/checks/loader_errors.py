"""Deals with an exception that comes out of a DataLoader: finds its sample, and under `skip` drops that.

The experiments run as the exception leaves the loader, because the program's `with` and `finally` blocks may delete the
data before anyone knows that nothing catches it. Their result waits in the traceback, and dies with a caught exception.
"""

from __future__ import annotations

import dataclasses
import math
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from firstfault._base import isolation
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.exceptions.loading import Signature
from firstfault._diagnosis.policy.handler import Incident
from firstfault._integrations.torch import compat
from firstfault._integrations.torch.checks.diagnoser import Diagnoser, Diagnosis
from firstfault._integrations.torch.diagnose.loader_errors import Answer, FailedBatch, investigate, load_in_child
from firstfault._integrations.torch.hooks.loaders import Batch

if TYPE_CHECKING:
    from firstfault._integrations.torch.tapes import TapeManager

# What a program that catches these exceptions may have to wait: for one of them, and for all together.
_SECONDS_AT_ONCE, _SHARE_AT_ONCE = 30.0, 0.1
_FREE_SECONDS, _SHARE_OF_TIME = 3.0, 0.02
_SECONDS_AT_END = 600.0


@dataclass
class _Dropped:
    """Holds the samples of one dataset that have been dropped, so that each counts once however often it comes."""

    keys: set[str] = field(default_factory=set)  # the repr of each
    spares: list[Any] = field(default_factory=list)  # the keys of some that load


@dataclass
class _History:
    """Holds what one session's loaders have raised so far."""

    seconds: float = 0.0  # of experiments that led to no skip
    dropped: dict[int, tuple[Callable[[], Any], _Dropped]] = field(default_factory=dict)  # by the dataset's id

    def dropped_from(self, dataset: Any) -> _Dropped:
        if id(dataset) not in self.dropped or self.dropped[id(dataset)][0]() is not dataset:
            is_weak = type(dataset).__weakrefoffset__ != 0  # a list is not
            self.dropped[id(dataset)] = weakref.ref(dataset) if is_weak else lambda: dataset, _Dropped()
        return self.dropped[id(dataset)][1]


_histories: weakref.WeakKeyDictionary[Diagnoser, _History] = weakref.WeakKeyDictionary()


class Failure:
    """Holds a batch that could not be loaded, and what is known of why. It does not refer to the exception."""

    def __init__(self, tapes: TapeManager, iterator: Any, batch: Batch, error: Exception) -> None:
        self._tapes, self._iterator, self._diagnoser = tapes, iterator, tapes.diagnoser
        self._history = _histories.setdefault(self._diagnoser, _History())
        self._failed = FailedBatch.of(iterator, batch, error, tapes.context.steps, self._diagnoser.session.private)
        self._answer: Answer | None = None
        self._thread = threading.get_ident()
        is_remembered = self._diagnoser.session.policy == "skip" and not self._failed.is_stream
        self._dropped = self._history.dropped_from(iterator._dataset) if is_remembered else _Dropped()
        self._has_begun = bool(tapes.context.has_optimizer or tapes.context.has_backward or tapes.context.steps)
        self.is_dropped = False
        self.remaining: list[Any] = []  # the batch without the dropped samples, unless nothing is left of it

    def examine(self) -> None:
        """Run the experiments if the program can afford them now, and drop the samples if the policy says so."""
        session, began = self._diagnoser.session, time.monotonic()
        elapsed = time.time() - session.started
        is_affordable = self._history.seconds < _FREE_SECONDS + _SHARE_OF_TIME * elapsed
        if session.policy == "skip":
            self._drop(may_experiment=is_affordable)
        elif self._has_begun and is_affordable:
            self._answer = investigate(self._failed, _SECONDS_AT_ONCE + _SHARE_AT_ONCE * elapsed)
        if not self.is_dropped:
            self._history.seconds += time.monotonic() - began

    def diagnosis(self, error: BaseException, *, is_chained: bool) -> Diagnosis | None:
        """Return the fault, now that `error` ends the program. It is the loader's exception, or is chained to that."""
        is_prefetched, steps = threading.get_ident() != self._thread, self._tapes.context.steps
        has_trained_on = is_chained and not is_prefetched and steps != self._failed.step
        if has_trained_on or not self._has_begun:
            return None
        if self._answer is None or self._answer.ran_out_of_time:
            self._answer = investigate(self._failed, _SECONDS_AT_END)
        if (finding := self._answer.finding) is None:
            return None
        finding.step = steps
        if is_prefetched:  # by a thread that knows nothing of the training loop
            finding.context = Place.of_traceback(error.__traceback__).context | finding.context
        return Diagnosis(finding, refined=True)

    def _drop(self, *, may_experiment: bool) -> None:
        session = self._diagnoser.session
        known = self._dropped.keys
        while True:
            keys = self._failed.batch.indices()
            if known.isdisjoint(map(repr, keys)):
                if not may_experiment:
                    return
                self._answer = answer = investigate(self._failed, _SECONDS_AT_END, session.max_skips - session.skips)
                if not answer.droppable or any(session.rule_for(finding) for _, finding in answer.droppable):
                    return
                for key, finding in answer.droppable:
                    self._record_skip(finding)
                    known.add(repr(key))
                self._dropped.spares = answer.spares
            if (rest := self._without(keys, known)) is None:
                self.is_dropped = True
                return
            if not isinstance(loaded := self._load(rest), Signature):
                if loaded is not None:
                    self._hand_out(rest, loaded[0])
                return
            self._answer, self._failed = None, dataclasses.replace(self._failed, batch=rest, signature=loaded)

    def _record_skip(self, finding: Finding) -> None:
        if (peers := self._diagnoser.peers) is not None:
            finding.rank = peers.rank
            peers.own_skips += 1
        self._diagnoser.handler.handle(Incident(finding, droppable=True))

    def _without(self, keys: list[Any], dropped: set[str]) -> Batch | None:
        """Return the batch without these samples. Others are repeated if it must keep its size, or ranks their pace."""
        batch, has_peers = self._failed.batch, self._diagnoser.peers is not None
        kept = [key for key in keys if repr(key) not in dropped]
        if not kept and has_peers:
            kept = self._dropped.spares
        if not kept:
            return None
        if has_peers or self._iterator._drop_last:
            kept = (kept * math.ceil(len(keys) / len(kept)))[: len(keys)]
        return dataclasses.replace(batch, index=kept if batch.batched or isinstance(batch.index, list) else kept[0])

    def _load(self, rest: Batch) -> tuple[Any] | Signature | None:
        """Return the batch, or what loading it raises. What a worker would load must not be loaded in this process."""
        if self._failed.worker is not None or self._failed.is_stream:
            try:
                return load_in_child(dataclasses.replace(self._failed, batch=rest))
            except isolation.ChildFailed:
                return None
        try:
            return (rest.fetch(rest.indices()),)
        except Exception as error:
            return Signature.of(error)

    def _hand_out(self, batch: Batch, data: Any) -> None:
        if self._iterator._pin_memory:
            data = compat.pin_memory(data)
        self._iterator._num_yielded += 1
        if not self._failed.is_stream:  # whose batches are known by a range of positions
            self._tapes.context.tag_batch(data, batch)
        if (peers := self._diagnoser.peers) is not None:
            peers.progress.took_batch(self._iterator)
        self.is_dropped, self.remaining = True, [data]


def noticed(tapes: TapeManager, iterator: Any, batch: Batch, error: Exception) -> Failure | None:
    """Examine an exception that is leaving a loader's iterator. The caller keeps the result in a local variable."""
    if not batch.indices() or tapes.diagnoser.is_quiet:
        return None
    failure = Failure(tapes, iterator, batch, error)
    failure.examine()
    return failure


def diagnose(chain: Iterable[BaseException], error: BaseException) -> Diagnosis | None:
    """Return the fault if `error`, which nothing caught, or another of its chain came from a bad sample in a loader."""
    for raised in chain:
        for frame, _ in traceback.walk_tb(raised.__traceback__):
            if "failure" in frame.f_code.co_varnames and type(failure := frame.f_locals.get("failure")) is Failure:
                return failure.diagnosis(error, is_chained=raised is not error)
    return None
