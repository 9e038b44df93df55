"""Names each sample in the crash log before a DataLoader fetches it."""

from __future__ import annotations

import contextlib
import itertools
import marshal
import math
import os
import pickle
import time
import weakref
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, dataloader, get_worker_info

from firstfault import _native
from firstfault._base import crash_log, debug, notes, source
from firstfault._diagnosis.crashes.snapshot import ForkedSnapshot
from firstfault._integrations.torch.compat import collate, fetch
from firstfault._integrations.torch.hooks.wrapping import around, replace
from firstfault._integrations.torch.loader_spec import LoaderSpec, innermost
from firstfault._runtime.guard import guard
from firstfault._runtime.patch import Function, patch

_IN_MEMORY = (TensorDataset, list, tuple, range)
_PLAIN_COLLATES = (collate.default_collate, collate.default_convert)
_MOST_PICKLED_KEYS = 1024
_UNBATCHED_SECONDS = 0.0002  # reading the loop variables costs more than a single sample may


class Watch:
    """Holds what the wrapper of `fetch` needs to know of one fetcher, which keeps it."""

    def __init__(self, fetcher: Any, loader: str, *, trains: bool) -> None:
        self.name = loader.encode() + b" %d"  # with the batch's number
        self.context_due = 0.0 if trains else math.inf  # a worker's context is its parent's
        self.context_interval = 0.0 if fetcher.auto_collation else _UNBATCHED_SECONDS
        self.batches = itertools.count()
        self.is_stream = isinstance(fetcher.dataset, IterableDataset)
        self.one_by_one = not self.is_stream and fetcher.auto_collation and _loads_one_by_one(fetcher.dataset)


class _FetchHooks:
    """Holds the names of this process's loaders, and the snapshot from which their samples can be loaded again."""

    def __init__(self) -> None:
        self._loaders: weakref.WeakKeyDictionary[DataLoader[Any], str] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def fetching(self, original: Function) -> Function:
        def wrapper(fetcher: Any, keys: Any) -> Any:
            if is_dynamo_compiling() or (state := fetcher.__dict__.get("_firstfault")) is None:
                return original(fetcher, keys)
            if (now := time.monotonic()) >= state.context_due:
                state.context_due = now + state.context_interval
                self._note_context()
            if now >= self._snapshot.due and not state.is_stream and not crash_log.copying:
                with debug.tolerate():
                    self._snapshot.renew()
            number = next(state.batches)
            scope = _native.SampleTracker(number if state.is_stream else keys)
            try:
                if not scope.begin(state.name % number):
                    _note_keys(keys)
                return original(fetcher, scope if state.one_by_one and type(keys) is list else keys)
            except BaseException as error:  # a worker sends its traceback as text, which cannot be cleaned later
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            finally:
                scope.end()

        return wrapper

    def started(self, iterator: Any, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        if not crash_log.folder or crash_log.copying or get_worker_info() is not None:
            return
        with debug.tolerate():  # a loader of the program's own make goes unwatched
            if type(innermost(loader.dataset)) in _IN_MEMORY and loader.collate_fn in _PLAIN_COLLATES:
                return
            name = self._loaders.setdefault(loader, f"{_kind(loader.dataset)} {next(self._numbers)}")
            iterator._dataset_fetcher._firstfault = Watch(iterator._dataset_fetcher, name, trains=True)
            self._snapshot.refresh(name)

    def _reset(self) -> None:
        self._snapshot = ForkedSnapshot(lambda: {name: LoaderSpec.of_loader(it) for it, name in self._loaders.items()})
        self._noted_place = object()

    def _note_context(self) -> None:
        frames = _native.Stack.capture(source.loop_variables).frames()
        if (place := ([variables for _, _, variables in frames if variables], notes.current)) != self._noted_place:
            self._noted_place = place
            context = {name: notes.plain_value(value) for loop in reversed(place[0]) for name, value in loop.items()}
            with contextlib.suppress(ValueError):  # a subclass of int
                _native.write_note(crash_log.CONTEXT, marshal.dumps({**context, **notes.current}))


def install() -> None:
    """Patch the fetchers, in this process and in its workers."""
    hooks = _FetchHooks()
    replace(fetch._MapDatasetFetcher, "fetch", hooks.fetching)
    replace(fetch._IterableDatasetFetcher, "fetch", hooks.fetching)
    replace(dataloader._SingleProcessDataLoaderIter, "__init__", around(guard(), after=hooks.started))
    patch(dataloader._DatasetKind, "create_fetcher", lambda create: staticmethod(_in_worker(create)))


def _loads_one_by_one(dataset: Any) -> bool:
    """Return whether PyTorch's own loop loads the samples. Only that is given our iterator for the list of keys."""
    if type(dataset) is Subset:
        dataset = dataset.dataset
    return not hasattr(type(dataset), "__getattr__") and not getattr(dataset, "__getitems__", None)


def _kind(dataset: Any) -> str:
    return "stream" if isinstance(dataset, IterableDataset) else "map"


def _note_keys(keys: Any) -> None:
    _native.write_note(crash_log.BATCH, b"")
    with debug.tolerate():
        keys = keys.tolist() if hasattr(keys, "tolist") else keys
        if not isinstance(keys, list) or len(keys) <= _MOST_PICKLED_KEYS:
            _native.write_note(crash_log.BATCH, pickle.dumps(keys))


def _in_worker(create: Function) -> Function:
    def create_fetcher(*args: Any, **kwargs: Any) -> Any:
        fetcher = create(*args, **kwargs)
        if (info := get_worker_info()) is not None and info.dataset is getattr(fetcher, "dataset", None):
            fetcher._firstfault = Watch(fetcher, _kind(info.dataset), trains=False)
        return fetcher

    return create_fetcher
