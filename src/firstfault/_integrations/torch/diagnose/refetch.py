"""Loads a bad sample again under inspection, to find the line of the dataset that made its bad value."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from firstfault import _native
from firstfault._base import debug, isolation, source
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._diagnosis.line_trace import LineTracer, Origin
from firstfault._diagnosis.quarantine.values import first_bad
from firstfault._diagnosis.streams import reading, records
from firstfault._diagnosis.streams.tracking import Narrowing, Stream
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.diagnose.explainer import explainer_of
from firstfault._integrations.torch.diagnose.reloading import seeding
from firstfault._integrations.torch.diagnose.replay import recorded
from firstfault._integrations.torch.hooks.loaders import Batch
from firstfault._integrations.torch.names import Names


class OriginGuess(str):
    """A note on where a bad input may have come from. `--trap` drops it once it has found the line."""


_STORED = "the value is stored in the dataset: none of the program's lines makes it while the sample is loaded"
_UNREPEATABLE = "loading it again gave finite values, so a random transform or a changing file is likely"
_MOST_LOADS, _MOST_SECONDS = 400, 10


@dataclass
class Traced:
    """A finding, moved to the dataset's line if one was found."""

    finding: Finding
    is_stored: bool = False  # the load gave a bad value again, and no arithmetic made it


def with_note(finding: Finding, note: str) -> Finding:
    """Return a copy of the finding with one more note."""
    return dataclasses.replace(finding, notes=[*finding.notes, note])


def trace_sample(finding: Finding, batch: Batch, indices: list[Any], position: int, names: Names) -> Traced:
    """Load the samples again in a child. `position` is the bad tensor's in the batch. The step stays the loop's."""

    def in_child() -> Traced:
        with seeding(batch) as seed:
            return _Tracer(finding, lambda: batch.fetch(indices), position, seed).trace(names)

    return isolation.in_child(in_child)


def trace_record(finding: Finding, stream: Stream, record: Any, position: int, narrowing: Narrowing | None) -> Finding:
    """Read a stream again under inspection, as far as a record with a bad value. Only for an isolated child.

    Inspection is slow, and the value may have been made long before it was yielded. Under `narrowing` the record
    comes at once. Without one, only its own turn is inspected at first, and the whole pass if that shows no arithmetic.
    """

    def trace(skipped: int) -> Traced:
        with next_record(skipped) as read, recorded(read) as (recorder, found):
            bad = [tensor for tensor in _native.tensors_in(found) if tensors.any_bad([tensor])]
            if (explainer := explainer_of(recorder, bad, Names())) is not None and explainer.bad_input is None:
                return Traced(_moved_to_kernel(finding, explainer.finding("batch", phase="input")))
        with next_record(skipped) as read:
            (tracer := LineTracer()).run(read)
        if not tracer.is_complete:
            return Traced(finding, is_stored=True)
        path, stats = first_bad(record, (), ()) or ("", None)
        label = f"{path} is not finite" if stats is None else tensors.label(stats)
        return Traced(_moved_to_line(finding, tracer.origin, label), not (tracer.origin and tracer.origin.complaint))

    @contextlib.contextmanager
    def next_record(skipped: int) -> Iterator[Callable[[], object]]:
        with stream.opened(narrowing, alone=narrowing is not None) as found:
            collections.deque(itertools.islice(found, skipped), 0)
            yield lambda: next(other for other in found if records.same(record, other))

    if not records.bad_fields(record):  # collation made it
        return finding
    if narrowing is None and position:
        with debug.tolerate():  # the record is not at that position again
            if not (traced := reading.within(reading.SECONDS_TO_READ, lambda: trace(position))).is_stored:
                return traced.finding
    return reading.within(2 * _MOST_SECONDS, lambda: trace(0)).finding


def _moved_to_kernel(finding: Finding, inner: Finding) -> Finding:
    kept = {
        name: getattr(finding, name) for name in ("step", "sample", "sample_test", "data_file", "context", "blamed")
    }
    path, stack = [*inner.path, *finding.path[1:]], [*inner.stack, *finding.stack]
    notes = list(dict.fromkeys([*finding.notes, *inner.notes]))
    return dataclasses.replace(inner, **kept, path=path, stack=stack, notes=notes)


def _moved_to_line(finding: Finding, origin: Origin | None, label: str) -> Finding:
    if origin is None:
        return with_note(finding, OriginGuess(_STORED))
    place = source.Place(origin.stack)
    traced = dataclasses.replace(finding, location=place.location, stack=origin.stack + finding.stack, op=origin.op)
    traced.label = f"in the sample, {label}"
    if origin.complaint:
        return traced.reword(Message("torch_origins.numpy_in_dataset", seen=finding.message, warning=origin.complaint))
    return with_note(traced, "this line is the first to hold the value while the sample is loaded")


@dataclass
class _Tracer:
    """Loads a batch under the recorder, and under a line tracer if no PyTorch kernel made the bad value."""

    finding: Finding
    fetch: Callable[[], object]
    position: int
    seed: Callable[[int], None]

    def trace(self, names: Names) -> Traced:
        finding = self.finding
        first = next((number for number in self._loads(0) if self._bad_part(self.fetch())), None)
        for _ in () if first is None else self._loads(first):
            with recorded(self.fetch) as (recorder, fetched):
                if (explainer := explainer_of(recorder, self._bad_part(fetched), names)) is None:
                    continue
                if explainer.bad_input is not None:
                    return self._trace_lines(first or 0)
                inner = explainer.finding("batch", phase="input")
            return Traced(_moved_to_kernel(finding, inner))
        return Traced(with_note(finding, OriginGuess(_UNREPEATABLE)))

    def _trace_lines(self, first: int) -> Traced:
        for _ in self._loads(first):
            tracer = LineTracer()
            if bad := self._bad_part(tracer.run(self.fetch)):
                break
        else:
            return Traced(self.finding)
        is_stored = tracer.origin is None or not tracer.origin.complaint
        return Traced(_moved_to_line(self.finding, tracer.origin, tensors.label(tensors.stats_of(bad[0]))), is_stored)

    def _loads(self, first: int) -> Iterator[int]:
        """Seed the generators for one load after another, as a random transform gives the bad value only at times."""
        deadline = time.monotonic() + _MOST_SECONDS
        for number in range(first, first + _MOST_LOADS):
            self.seed(number)
            yield number
            if time.monotonic() > deadline:
                return

    def _bad_part(self, fetched: object) -> list[Any]:
        return [part for part in _native.tensors_in(fetched)[self.position :][:1] if tensors.any_bad([part])]
