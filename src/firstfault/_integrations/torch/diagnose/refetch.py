"""Loads a bad sample again under inspection, to find the line of the dataset that made its bad value."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from firstfault import _native
from firstfault._base import isolation, source
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._diagnosis.line_trace import LineTracer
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
            kept = {name: getattr(finding, name) for name in ("step", "sample", "sample_test", "data_file", "context")}
            path, stack = [*inner.path, *finding.path[1:]], [*inner.stack, *finding.stack]
            return Traced(dataclasses.replace(inner, **kept, path=path, stack=stack))
        return Traced(with_note(finding, OriginGuess(_UNREPEATABLE)))

    def _trace_lines(self, first: int) -> Traced:
        for _ in self._loads(first):
            tracer = LineTracer()
            if bad := self._bad_part(tracer.run(self.fetch)):
                break
        else:
            return Traced(self.finding)
        if (origin := tracer.origin) is None:
            return Traced(with_note(self.finding, OriginGuess(_STORED)), is_stored=True)
        finding, place = self.finding, source.Place(origin.stack)
        traced = dataclasses.replace(finding, location=place.location, stack=origin.stack + finding.stack, op=origin.op)
        traced.label = f"in the sample, {tensors.label(tensors.stats_of(bad[0]))}"
        if origin.complaint:
            traced.reword(Message("torch_origins.numpy_in_dataset", seen=finding.message, warning=origin.complaint))
        else:
            traced.notes = [*finding.notes, "this line is the first to hold the value while the sample is loaded"]
        return Traced(traced, is_stored=not origin.complaint)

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
