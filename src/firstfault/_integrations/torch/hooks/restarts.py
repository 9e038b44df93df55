"""Drops a sample that has killed a DataLoader's worker under `--on-fault skip`, and goes on with new workers."""

from __future__ import annotations

import itertools
import pickle
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import dataloader

from firstfault._integrations.torch import compat
from firstfault._integrations.torch.hooks.wrapping import replace
from firstfault._integrations.torch.loader_spec import plain_key
from firstfault._runtime.patch import Function


@dataclass
class _State:
    """What is needed to restart one iterator."""

    loader: Any  # a copy: the loader itself may own the iterator
    sent: dict[int, Any] = field(default_factory=dict)  # by task
    due: bool = False


class WorkerRestarter:
    """Restarts the workers of an iterator whose sample was dropped. It does nothing until it is installed."""

    def __init__(self) -> None:
        self._states: weakref.WeakKeyDictionary[Any, _State] = weakref.WeakKeyDictionary()
        self._dropped: dict[int, tuple[Any, list[Any]]] = {}  # by id, with the dataset so that the id stays its own

    def install(self) -> None:
        """Patch the iterators."""
        replace(dataloader._BaseDataLoaderIter, "_next_index", self._filtering)
        replace(dataloader._MultiProcessingDataLoaderIter, "_reset", self._remembering)
        replace(dataloader._MultiProcessingDataLoaderIter, "_next_data", self._recovering)

    def follow(self, iterator: Any, answer: dict[str, Any]) -> None:
        """Drop the sample that the launcher's answer to a worker's death names, if any."""
        if (state := self._states.get(iterator)) is None:
            return
        state.due = "drop" in answer
        if state.due:
            _, keys = self._dropped.setdefault(id(iterator._dataset), (iterator._dataset, []))
            keys.append(plain_key(pickle.loads(bytes.fromhex(answer["drop"]))))

    def is_due(self, iterator: Any) -> bool:
        """Return whether the iterator's workers are to be restarted."""
        return iterator in self._states and self._states[iterator].due

    def _filtering(self, next_index: Function) -> Function:
        def wrapper(iterator: Any) -> Any:
            index = next_index(iterator)
            while dropped := self._dropped.get(id(iterator._dataset)):
                listed = iterator._auto_collation or isinstance(index, list)
                if kept := [key for key in (index if listed else [index]) if plain_key(key) not in dropped[1]]:
                    index = kept if listed else index
                    break
                index = next_index(iterator)
            if state := self._states.get(iterator):
                state.sent = {task: keys for task, keys in state.sent.items() if task in iterator._task_info}
                state.sent[iterator._send_idx] = index
            return index

        return wrapper

    def _remembering(self, reset: Function) -> Function:
        def wrapper(iterator: Any, loader: Any, first_iter: bool = False) -> Any:
            if self.is_due(iterator):
                return _restart(iterator, self._states[iterator], iter(iterator._index_sampler), 0)
            if iterator not in self._states:
                copy = object.__new__(type(loader))
                vars(copy).update(vars(loader), _iterator=None)
                self._states[iterator] = _State(copy)
            return reset(iterator, loader, first_iter)

        return wrapper

    def _recovering(self, next_data: Function) -> Function:
        def wrapper(iterator: Any) -> Any:
            while True:
                if self.is_due(iterator):
                    state = self._states[iterator]
                    unanswered = [state.sent[task] for task in sorted(iterator._task_info)]
                    indices = itertools.chain(unanswered, iterator._sampler_iter)
                    _restart(iterator, state, indices, iterator._num_yielded)
                try:
                    return next_data(iterator)
                except (RuntimeError, OSError, EOFError):
                    if not self.is_due(iterator):
                        raise

        return wrapper


class _Resumed:
    """A loader whose sampler goes on where another's was, and which leaves the program's random numbers alone."""

    def __init__(self, loader: Any, indices: Any, seed: int) -> None:
        self._loader, self._index_sampler = loader, indices
        self.generator = torch.Generator().manual_seed(seed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _restart(iterator: Any, state: _State, indices: Any, yielded: int) -> None:
    """Make the iterator anew, with no orderly shutdown: the dead worker may hold a lock that the others share."""
    sampler, iterator._shutdown = iterator._index_sampler, True
    if iterator._worker_pids_set:
        compat.remove_worker_pids(id(iterator))
    if hasattr(iterator, "_pin_memory_thread_done_event"):
        iterator._pin_memory_thread_done_event.set()
    for child, queue in zip(iterator._workers, iterator._index_queues, strict=True):
        child.kill()
        child.join()
        queue.close()
    state.due = False
    dataloader._MultiProcessingDataLoaderIter.__init__(iterator, _Resumed(state.loader, indices, iterator._base_seed))
    iterator._index_sampler, iterator._num_yielded = sampler, yielded
