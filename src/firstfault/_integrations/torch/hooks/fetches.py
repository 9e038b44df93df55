"""DataLoader: each record is named in the black box before it is fetched."""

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
from torch.utils.data._utils import collate, fetch

from firstfault import _native
from firstfault._base import crash_log, notes, source
from firstfault._diagnosis.crashes.snapshot import ForkedSnapshot
from firstfault._integrations.torch.hooks.wrapping import Function, replace
from firstfault._integrations.torch.subject import Loading, innermost

_IN_MEMORY = (TensorDataset, list, tuple, range)
_PLAIN_COLLATES = (collate.default_collate, collate.default_convert)
_MOST_PICKLED_KEYS = 1024
_UNBATCHED_SECONDS = 0.0002  # reading the loop variables costs more than a single record may

_loaders: weakref.WeakKeyDictionary[DataLoader[Any], str] = weakref.WeakKeyDictionary()
_numbers = itertools.count()
_standby = ForkedSnapshot()
_noted_place: object = None


class Watch:
    """Kept on a fetcher."""

    def __init__(self, fetcher: Any, loader: str, *, trains: bool) -> None:
        self.name = loader.encode() + b" %d"  # with the batch's number
        self.context_due = 0.0 if trains else math.inf  # a worker's context is its parent's
        self.context_interval = 0.0 if fetcher.auto_collation else _UNBATCHED_SECONDS
        self.batches = itertools.count()
        self.is_stream = isinstance(fetcher.dataset, IterableDataset)
        self.one_by_one = not self.is_stream and fetcher.auto_collation and _loads_one_by_one(fetcher.dataset)


def install() -> None:
    replace(fetch._MapDatasetFetcher, "fetch", _watching)
    replace(fetch._IterableDatasetFetcher, "fetch", _watching)
    replace(dataloader._SingleProcessDataLoaderIter, "__init__", _standing_by)
    create = dataloader._DatasetKind.create_fetcher
    dataloader._DatasetKind.create_fetcher = staticmethod(_in_worker(create))  # type: ignore[method-assign]
    os.register_at_fork(after_in_child=_after_fork)


def _loads_one_by_one(dataset: Any) -> bool:
    """Only PyTorch's own loops are given our iterator in place of the list of keys."""
    if type(dataset) is Subset:
        dataset = dataset.dataset
    return not hasattr(type(dataset), "__getattr__") and not getattr(dataset, "__getitems__", None)


def _kind(dataset: Any) -> str:
    return "stream" if isinstance(dataset, IterableDataset) else "map"


def _watching(original: Function) -> Function:
    def wrapper(self: Any, keys: Any) -> Any:
        if is_dynamo_compiling() or (watch := self.__dict__.get("_firstfault")) is None:
            return original(self, keys)
        if (now := time.monotonic()) >= watch.context_due:
            watch.context_due = now + watch.context_interval
            _note_context()
        number = next(watch.batches)
        scope = _native.SampleTracker(number if watch.is_stream else keys)
        try:
            if not scope.begin(watch.name % number):
                _note_keys(keys)
            return original(self, scope if watch.one_by_one and type(keys) is list else keys)
        except BaseException as error:  # a worker sends its traceback as text, which cannot be cleaned later
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            scope.end()

    return wrapper


def _note_keys(keys: Any) -> None:
    _native.write_note(crash_log.BATCH, b"")
    with contextlib.suppress(Exception):
        keys = keys.tolist() if hasattr(keys, "tolist") else keys
        if not isinstance(keys, list) or len(keys) <= _MOST_PICKLED_KEYS:
            _native.write_note(crash_log.BATCH, pickle.dumps(keys))


def _note_context() -> None:
    global _noted_place
    frames = _native.Stack.capture(source.loop_variables).frames()
    if (place := ([variables for _, _, variables in frames if variables], notes.current)) != _noted_place:
        _noted_place = place
        context = {name: notes.plain_value(value) for each in reversed(place[0]) for name, value in each.items()}
        with contextlib.suppress(ValueError):  # a subclass of int
            _native.write_note(crash_log.CONTEXT, marshal.dumps({**context, **notes.current}))


def _in_worker(create: Function) -> Function:
    def create_fetcher(*args: Any, **kwargs: Any) -> Any:
        fetcher = create(*args, **kwargs)
        if (info := get_worker_info()) is not None and info.dataset is getattr(fetcher, "dataset", None):
            fetcher._firstfault = Watch(fetcher, _kind(info.dataset), trains=False)
        return fetcher

    return create_fetcher


def _standing_by(start: Function) -> Function:
    def wrapper(self: Any, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        start(self, loader, *args, **kwargs)
        if is_dynamo_compiling() or not crash_log.folder or crash_log.copying or get_worker_info() is not None:
            return
        with contextlib.suppress(Exception):  # a loader that is not as we know it goes unwatched
            if type(innermost(loader.dataset)) in _IN_MEMORY and loader.collate_fn in _PLAIN_COLLATES:
                return
            name = _loaders.setdefault(loader, f"{_kind(loader.dataset)} {next(_numbers)}")
            self._dataset_fetcher._firstfault = Watch(self._dataset_fetcher, name, trains=True)
            _standby.refresh(name, lambda: {known: Loading.of_loader(each) for each, known in _loaders.items()})

    return wrapper


def _after_fork() -> None:
    global _standby, _noted_place
    _standby, _noted_place = ForkedSnapshot(), None
