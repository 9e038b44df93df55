"""DataLoader under `--on-fault skip`: a record that killed a worker is dropped, and new workers go on from there."""

from __future__ import annotations

import itertools
import pickle
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import dataloader

from firstfault._integrations.torch.hooks.wrapping import Function, replace
from firstfault._integrations.torch.subject import plain_key


@dataclass
class _State:
    loader: Any  # a copy: the loader itself may own the iterator
    sent: dict[int, Any] = field(default_factory=dict)  # by task
    due: bool = False


_states: weakref.WeakKeyDictionary[Any, _State] = weakref.WeakKeyDictionary()
_dropped: dict[int, tuple[Any, list[Any]]] = {}  # by the dataset's id, with the dataset so that the id stays its own


def install() -> None:
    iterator = dataloader._MultiProcessingDataLoaderIter
    replace(dataloader._BaseDataLoaderIter, "_next_index", _filtering)
    replace(iterator, "_reset", _remembering)
    replace(iterator, "_next_data", _recovering)


def follow(iterator: Any, verdict: dict[str, Any]) -> None:
    if (state := _states.get(iterator)) is None:
        return
    state.due = "drop" in verdict
    if state.due:
        _, keys = _dropped.setdefault(id(iterator._dataset), (iterator._dataset, []))
        keys.append(plain_key(pickle.loads(bytes.fromhex(verdict["drop"]))))


def is_due(iterator: Any) -> bool:
    return iterator in _states and _states[iterator].due


def _filtering(next_index: Function) -> Function:
    def wrapper(self: Any) -> Any:
        index = next_index(self)
        while dropped := _dropped.get(id(self._dataset)):
            listed = self._auto_collation or isinstance(index, list)
            kept = [key for key in (index if listed else [index]) if plain_key(key) not in dropped[1]]
            if kept:
                index = kept if listed else index
                break
            index = next_index(self)
        if state := _states.get(self):
            state.sent = {task: keys for task, keys in state.sent.items() if task in self._task_info}
            state.sent[self._send_idx] = index
        return index

    return wrapper


def _remembering(reset: Function) -> Function:
    def wrapper(self: Any, loader: Any, first_iter: bool = False) -> Any:
        if is_due(self):
            return _restart(self, iter(self._index_sampler), 0)
        if self not in _states:
            copy = object.__new__(type(loader))
            vars(copy).update(vars(loader), _iterator=None)
            _states[self] = _State(copy)
        return reset(self, loader, first_iter)

    return wrapper


def _recovering(next_data: Function) -> Function:
    def wrapper(self: Any) -> Any:
        while True:
            if is_due(self):
                unanswered = [_states[self].sent[task] for task in sorted(self._task_info)]
                _restart(self, itertools.chain(unanswered, self._sampler_iter), self._num_yielded)
            try:
                return next_data(self)
            except (RuntimeError, OSError, EOFError):
                if not is_due(self):
                    raise

    return wrapper


class _Resumed:
    """A loader whose sampler goes on where another's was, and which leaves the program's random numbers alone."""

    def __init__(self, loader: Any, indices: Any, seed: int) -> None:
        self._loader, self._index_sampler = loader, indices
        self.generator = torch.Generator().manual_seed(seed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _restart(iterator: Any, indices: Any, yielded: int) -> None:
    """All is made anew, with no orderly shutdown: the dead worker may hold any of the locks that the others share."""
    state, sampler = _states[iterator], iterator._index_sampler
    iterator._shutdown = True
    if iterator._worker_pids_set:
        torch._C._remove_worker_pids(id(iterator))
    if hasattr(iterator, "_pin_memory_thread_done_event"):
        iterator._pin_memory_thread_done_event.set()
    for child, queue in zip(iterator._workers, iterator._index_queues, strict=True):
        child.kill()
        child.join()
        queue.close()
    state.due = False
    dataloader._MultiProcessingDataLoaderIter.__init__(iterator, _Resumed(state.loader, indices, iterator._base_seed))
    iterator._index_sampler, iterator._num_yielded = sampler, yielded
