"""Logs what a process is made of, for charts and for `compare`. Integrations reach it as `session.metadata`."""

from __future__ import annotations

import math
import threading
import zlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from firstfault import _native
from firstfault._native import LogSection
from firstfault._store import history, versions
from firstfault._store.serialize import own_rank

if TYPE_CHECKING:
    from firstfault._store.event_writer import EventWriter

MOST_MODELS = 4
MOST_PARAMETERS = 100
MOST_INPUTS = 8
MOST_DATASETS = 16
LONGEST_NAME = 100


class Metadata:
    """Logs models, inputs, datasets and versions. A private run only times its steps, and rounds a dataset's size."""

    def __init__(self, events: EventWriter, private: bool) -> None:
        self._events, self._private = events, private
        self._lock = threading.RLock()
        self._series: dict[object, _native.SeriesWriter] = {}
        self.latest_inputs: list[dict[str, Any]] | None = None  # None until the model is next given something
        self._has_inputs = False
        self._datasets: set[tuple[str, int]] = set()
        self._loaded = versions.LoadedCode()
        self._waiting: list[dict[str, Any]] | None = []  # a process that never trains keeps no event log

    def attach(self, steps: _native.History, names: Sequence[str], parameters: Sequence[Any] = ()) -> None:
        """Keep in the event log whatever is added to this history from now on.

        `names` are the parameters', in the order of their norms, and each of `parameters` has a `shape` and a `dtype`.
        Histories of the same model share one series, as when each round of a federation makes a new optimizer.
        """
        if (log := self._events.open()) is None:
            return
        forms = [_form(parameter) for parameter in parameters]
        names = [name[-LONGEST_NAME:] for name in names]
        key: object = repr((names, forms))
        with self._lock:
            if key not in self._series and len(self._series) >= MOST_MODELS:
                key = None  # only timed
            if key not in self._series:
                slot = len(self._series)
                layers, layer_of = history.layers_of(names, _native.most_layers(slot))
                self._series[key] = _native.SeriesWriter(log, slot, layer_of)
                if key is not None and not self._private:
                    self._write({"type": "series", "slot": slot, "layers": layers, "rank": own_rank()})
                if key is not None and forms:
                    self._write({"type": "model", "model": _model(names, forms)})
            steps.attach(self._series[key])

    def inputs(self, arrays: Iterable[Any]) -> None:
        """Note what the model is given. Only the first call is recorded."""
        if self.latest_inputs is not None:
            return
        self.latest_inputs = forms = [_form(array) for array in list(arrays)[:MOST_INPUTS]]
        for form in forms if self._private else ():
            form["shape"][:1] = [None] * len(form["shape"][:1])  # one batch may be all the samples
        if not self._has_inputs:
            self._has_inputs = True
            self._write({"type": "inputs", "inputs": forms})

    def dataset(self, kind: str, size: int) -> None:
        """Note a dataset, by the name of its class and its length."""
        size = 10 ** (len(str(size)) - 1) if self._private and size else size
        if (kind, size) not in self._datasets and len(self._datasets) < MOST_DATASETS:
            self._datasets.add((kind, size))
            self._write({"type": "dataset", "dataset": {"kind": kind[:LONGEST_NAME], "size": size}})

    def begin(self) -> None:
        """Log what has been held back, now that the process has been seen to train."""
        with self._lock:
            waiting, self._waiting = self._waiting or [], None
            for event in waiting:
                self._write(event)
            self.refresh()

    def refresh(self) -> None:
        """Note the packages and source files that have been loaded since the last time."""
        with self._lock:
            if self._waiting is None and any((changes := self._loaded.changes()).values()):
                self._write({"type": "loaded", **changes})

    def _write(self, event: dict[str, Any]) -> None:
        with self._lock:
            if self._waiting is None:
                self._events.write(LogSection.FACT, event)
            else:
                self._waiting.append(event)


def _form(array: Any) -> dict[str, Any]:
    try:
        shape = [size if type(size) is int else None for size in array.shape]
    except (RuntimeError, ValueError, TypeError):  # a lazy or nested tensor, or one of unknown rank
        shape = [None]
    return {"shape": shape, "dtype": str(getattr(array.dtype, "name", array.dtype)).removeprefix("torch.")}


def _model(names: Sequence[str], forms: list[dict[str, Any]]) -> dict[str, Any]:
    parameters = [{"name": name, **form} for name, form in zip(names, forms, strict=False)]
    return {
        "tensors": len(forms),
        "values": sum(math.prod(size or 0 for size in form["shape"]) for form in forms),
        "digest": f"{zlib.crc32(ascii(parameters).encode()):08x}",
        "parameters": parameters[:MOST_PARAMETERS],
    }
