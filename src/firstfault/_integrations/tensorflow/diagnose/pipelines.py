"""Loads the samples of a `tf.data` pipeline one by one, from its source and through its maps, without its shuffles."""

from __future__ import annotations

import functools
import itertools
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from firstfault._base import debug, isolation, source
from firstfault._base.findings import Finding
from firstfault._diagnosis.search import raising, records, rows
from firstfault._diagnosis.search.rows import Batch, Trial
from firstfault._integrations.tensorflow import compat, tensors
from firstfault._native import find_instances

_READ_ONLY = ("ReadFile", "Assert", "ReadVariableOp", "LookupTableFind", "If", "While", "Case", "StatefulPartitioned")
UNEVEN = "Cannot batch tensors with different shapes"  # as TensorFlow says it
_PYTHON = ("PyFunc", "EagerPyFunc")


class Unsupported(Exception):
    """Says that a pipeline has a stage that its samples cannot be followed through."""


class Pipeline(records.Records):
    """Holds one pipeline. It leaves out a map that draws random numbers, unless `may_draw`: the program is ending."""

    def __init__(self, dataset: Any, name: str, *, may_draw: bool = False) -> None:
        """Read the pipeline's stages, or raise `Unsupported`."""
        self.dataset, self.name, self._may_draw = dataset, name, may_draw
        self._sources: list[Any] = []
        self._maps: list[Any] = []
        self._stacks = False  # it makes batches, and does not pad them
        self._check(dataset)
        self._is_stream = any(compat.stage_of(one) == "files" for one in self._sources)
        self.origin = "stream" if self._is_stream else "rows"
        self.calls_python = any(map(_calls_python, self._maps))
        self._current: tuple[int, Any] | None = None

    def keys(self, like: Iterable[np.ndarray] = ()) -> Iterator[int]:
        if self._is_stream:
            for position, elements in enumerate(tf.data.Dataset.zip(tuple(self._sources))):
                self._current = (position, elements)
                yield position
            return
        columns = [column for one in self._sources for column in _columns_of(one)]
        pairs = itertools.product((column for column in columns if column.dtype != object), like)
        with np.errstate(all="ignore"):
            hints = [rows.matches(column, value) for column, value in pairs if value.dtype != object]
        hints.sort(key=len)
        first = dict.fromkeys(itertools.chain.from_iterable(hints))
        yield from first
        if hints and not self._maps:  # then a sample is in the batch as it is stored
            return
        yield from (key for key in range(min(map(len, self._sources))) if key not in first)

    def load(self, key: int, *, in_python: bool = False) -> Any:
        try:
            return self._through(self.dataset, iter(self._elements(key)), in_python)[0]
        except tf.errors.OpError as error:
            raise raising.plain_error(error, error).with_traceback(error.__traceback__) from None

    def load_in_python(self, key: int) -> Any:
        return tf.nest.map_structure(lambda part: np.asarray(part)[()], self.load(key, in_python=True))

    def collate(self, samples: list[Any]) -> object:
        shapes = {tuple(part.shape for part in self.arrays_of(sample)) for sample in samples}
        if len(shapes) > 1 and self._stacks:
            raise ValueError(UNEVEN)
        return samples

    def arrays_of(self, sample: Any) -> list[np.ndarray]:
        return [np.asarray(part) for part in tf.nest.flatten(sample) if part is not None]

    def stored(self, key: int) -> Any:
        return [part.item() for part in self.arrays_of(self._elements(key)) if not part.ndim]

    def shown(self, key: int) -> Any:
        return tf.nest.map_structure(lambda part: np.asarray(part)[()], self.load(key))

    def file_of(self, key: int) -> str | None:
        for one in self._sources:
            if compat.stage_of(one) == "files":
                return _file_at(one, key)
        return super().file_of(key) if self.calls_python else records.named_file(self.stored(key))

    def _check(self, dataset: Any) -> None:
        stage = compat.stage_of(dataset)
        if stage in ("slices", "range", "files"):
            self._sources.append(dataset)
        elif stage is None:
            raise Unsupported(type(dataset).__name__)
        else:
            self._maps += [dataset] if stage in ("map", "filter") else []
            self._stacks |= stage == "batch" and not hasattr(dataset, "_padded_shapes")
            for inner in dataset._inputs():
                self._check(inner)

    def _elements(self, key: int) -> Any:
        """Return what each source holds at this position."""
        if self._current is not None and self._current[0] == key:
            return self._current[1]
        return [
            compat.slice_of(one, key)
            if compat.stage_of(one) == "slices"
            else one.skip(key).take(1).get_single_element()
            for one in self._sources
        ]

    def _through(self, dataset: Any, elements: Iterator[Any], in_python: bool) -> tuple[Any, bool]:
        """Return the sample after this stage, and whether the stage gives batches."""
        stage = compat.stage_of(dataset)
        if stage in ("slices", "range", "files"):
            return next(elements), False
        results = [self._through(inner, elements, in_python) for inner in dataset._inputs()]
        sample, is_batched = results[0]
        if stage == "zip":
            return compat.nest.pack_sequence_as(dataset._datasets, [result[0] for result in results]), is_batched
        if stage not in ("map", "filter") or (stage == "filter" and is_batched) or not self._may_run(dataset):
            return sample, is_batched or stage == "batch"
        given = tf.nest.map_structure(lambda part: part[None], sample) if is_batched else sample
        made = compat.apply_function(dataset, given, in_python=in_python or _calls_python(dataset))
        if stage == "filter" and not made:
            raise LookupError("a filter leaves this sample out")
        if stage == "filter":
            return sample, False
        return (tf.nest.map_structure(lambda part: part[0], made) if is_batched else made), is_batched

    def _may_run(self, stage: Any) -> bool:
        return self._may_draw or all(kind.startswith((*_READ_ONLY, *_PYTHON)) for kind in _stateful_in(stage))


def name_rows(finding: Finding, batch: Batch, bad: list[int], faulty: Trial) -> Finding:
    """Return the finding with the samples in these rows, from a pipeline of the program's, if it has none yet."""
    is_in_pipeline = finding.blamed is not None and compat.SLICED in finding.blamed.source  # which has a better name
    if finding.sample is not None and not is_in_pipeline:
        return finding
    with records.searching(finding) as seconds:
        deadline, candidates = time.monotonic() + seconds, list(of_program()) if seconds else []
        # One that only brings the fault back may be of another dataset, so all are first searched for the very row.
        for trial, pipeline in itertools.product((None, faulty) if candidates[1:] else (faulty,), candidates):
            search = functools.partial(records.find_rows, pipeline, batch, bad, trial, deadline)
            with debug.tolerate():
                if (found := isolation.guarded(search) if pipeline.calls_python else search()) is not None:
                    return found.blame_rows(finding, bad)
    return finding


def of_program(*, may_draw: bool = False) -> Iterator[Pipeline]:
    """Yield the program's pipelines. Those that its frames name come first, innermost first."""
    named: dict[int, tuple[str, Any]] = {}
    running = source.program_frames()
    for space in [*(frame.f_locals for frame in running), *(frame.f_globals for frame in running)]:
        own = getattr(space.get("self"), "__dict__", {})
        for name, value in [*rows.named_values(space), *((f"self.{name}", part) for name, part in own.items())]:
            if isinstance(value, tf.data.Dataset):
                named.setdefault(id(value), (name, value))
    alive = [dataset for dataset in find_instances(tf.data.Dataset) if hasattr(dataset, "_variant_tensor_attr")]
    inner = {id(part) for dataset in alive for part in dataset._inputs()}
    others = [("the dataset", dataset) for dataset in alive if id(dataset) not in inner and id(dataset) not in named]
    for name, dataset in [*sorted(named.values(), key=lambda pair: id(pair[1]) in inner), *others]:
        with debug.tolerate():
            yield Pipeline(dataset, name, may_draw=may_draw)


def _stateful_in(stage: Any) -> set[str]:
    """Return the kinds of a map's operations that have an effect, or that depend on more than their operands."""
    return _stateful_in_graph(compat.function_of(stage).function.graph)


@functools.lru_cache(maxsize=32)
def _stateful_in_graph(graph: Any) -> set[str]:
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(node for function in definition.library.function for node in function.node_def)]
    kinds = {node.op for node in nodes}
    return {kind for kind in kinds if getattr(compat.op_def_registry.get(kind), "is_stateful", False)}


def _calls_python(stage: Any) -> bool:
    return any(kind.startswith(_PYTHON) for kind in _stateful_in(stage))


def _columns_of(dataset: Any) -> list[np.ndarray]:
    held = dataset._tensors if compat.stage_of(dataset) == "slices" else []
    return [tensors.on_host(tensor) for tensor in held if tensors.is_numeric(tensor)]


def _file_at(dataset: Any, position: int) -> str | None:
    """Return the file of a reader's record, by counting the records of the files before it."""
    for name in compat.files_of(dataset):
        position -= int(compat.reader_of(dataset, name).reduce(0, lambda count, _: count + 1))
        if position < 0:
            return os.path.abspath(os.fsdecode(name))
    return None
