"""Tags the tensors of each batch from a DataLoader with the samples that they hold."""

from __future__ import annotations

import contextlib
import functools
import opcode
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch.compiler import is_dynamo_compiling
from torch.utils.data import dataloader

from firstfault._base import debug
from firstfault._integrations.torch.compat import fetch, worker
from firstfault._integrations.torch.hooks.wrapping import around, replace, untaped
from firstfault._native import OnUnwind, outermost_tape
from firstfault._runtime.patch import Function

if TYPE_CHECKING:
    from firstfault._integrations.torch.hooks.passes import Pass
    from firstfault._integrations.torch.tapes import TapeManager

# The instructions with which a program lets go of an iterator on purpose, as `break` does.
_NEVER_RAISE = ("POP_TOP", "POP_ITER", "STORE_", "DELETE_", "RETURN_")


@dataclass(eq=False)
class Batch:
    """The origin of one batch, from which its samples can be loaded again."""

    dataset: Callable[[], Any]  # a weak reference: a batch that the program keeps must not keep its dataset
    index: Any  # what the sampler gave; None if that is not known
    collate: Function
    batched: bool
    loader: Callable[[], Any] = lambda: None  # a weak reference to the DataLoader, or to its `_LoaderRemains`

    def indices(self) -> list[Any]:
        """Return the indices of its samples, or none if they are not known."""
        if self.index is None:
            return []
        single = not self.batched and not isinstance(self.index, list)
        given = [self.index] if single else self.index
        return [index.item() if getattr(index, "shape", None) == () else index for index in given]

    def fetch(self, indices: list[Any]) -> Any:
        """Load and collate these samples as the loader would."""
        index = indices if self.batched or isinstance(self.index, list) else indices[0]
        return fetch._MapDatasetFetcher(self.dataset(), self.batched, self.collate, False).fetch(index)


@dataclass(eq=False, kw_only=True)
class StreamBatch(Batch):
    """The origin of a batch from an IterableDataset. Its indices are positions in one pass of one worker.

    Until the stream is read again, the last batch of a pass is taken to be as long as the others.
    """

    began: Pass
    worker: int | None
    records: dict[int, Any] = field(default_factory=dict)  # by position, while a diagnosis holds them

    def indices(self) -> list[Any]:
        return list(self.index)

    def fetch(self, indices: list[Any]) -> Any:
        """Collate the records at these positions. Unless they are held, a child reads the pass from its start."""
        from firstfault._diagnosis.streams.records import copied
        from firstfault._integrations.torch.diagnose.rereading import records_at

        records = self.records or records_at(self, indices)
        if not (found := [copied(records[position]) for position in indices if position in records]):
            raise IndexError(f"the stream has no record at position {indices[0]}")
        return self.collate(found if self.batched else found[0])


class _Task(NamedTuple):
    """The records of a stream that one batch is to hold."""

    worker: int | None
    positions: range


class _LoaderRemains:
    """Holds what is needed of a DataLoader to load its samples again, for as long as its iterator lives.

    An exception that leaves `for batch in DataLoader(...)` frees the loader, the iterator and perhaps the dataset,
    before anyone can tell what raised it. The frame then keeps this, until it ends or another loader starts.
    """

    kept: ClassVar[weakref.WeakSet[_LoaderRemains]] = weakref.WeakSet()

    def __init__(self, loader: Any) -> None:
        self.dataset, self.num_workers, self.worker_init_fn = loader.dataset, loader.num_workers, loader.worker_init_fn
        self.loader = weakref.ref(loader)

    def keep(self) -> None:
        if self.loader() is None:
            self._keep_in(sys._getframe(1))

    def __del__(self) -> None:
        """Stay if the iterator was inside generators, such as tqdm's, that an exception in their loop is closing."""
        try:
            frame = innermost = sys._getframe(1)
            while _instruction(frame).startswith(("YIELD", "RESUME")) and frame.f_back is not None:
                frame = frame.f_back
            if frame is not innermost and not _instruction(frame).startswith(_NEVER_RAISE):
                self._keep_in(frame)
        except (ValueError, AttributeError, TypeError):  # no Python code is running, or the interpreter is ending
            pass

    def _keep_in(self, frame: FrameType) -> None:
        # A frame has no other attribute that can be set. This one is used only while a debugger traces it.
        if frame.f_trace is None or isinstance(frame.f_trace, _LoaderRemains):
            frame.f_trace = self
            self.kept.add(self)

    def __call__(self, *event: object) -> None:
        """Trace nothing."""


def _instruction(frame: FrameType) -> str:
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]]


class _Source:
    """Finds an iterator's loader and dataset while they live, and keeps neither alive."""

    def __init__(self, dataset: Any, *holders: Any) -> None:
        self._holders = [weakref.ref(holder) for holder in holders]
        self._dataset: Callable[[], Any] = lambda: None
        with contextlib.suppress(TypeError):  # a list
            self._dataset = weakref.ref(dataset)

    def loader(self) -> Any:
        return next((holder for reference in self._holders if (holder := reference()) is not None), None)

    def dataset(self) -> Any:
        return getattr(self.loader(), "dataset", None) if (dataset := self._dataset()) is None else dataset


def install(tapes: TapeManager) -> None:
    """Patch DataLoader's iterators, and turn the tape off in their workers."""
    iterator = dataloader._BaseDataLoaderIter
    replace(dataloader.DataLoader, "__iter__", untaped())
    replace(iterator, "__init__", around(tapes.guard, after=functools.partial(_follow, tapes)))
    replace(iterator, "_next_index", functools.partial(_noting, tapes))
    replace(dataloader._MultiProcessingDataLoaderIter, "_try_put_index", functools.partial(_assigning, tapes))
    replace(iterator, "__next__", functools.partial(_tagging, tapes))
    replace(worker, "_worker_loop", around(tapes.guard, lambda *_, **__: tapes.detach()))


def _follow(tapes: TapeManager, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    if not tapes.context.enabled:
        return
    with contextlib.suppress(KeyError):  # another thread has emptied it
        while _LoaderRemains.kept:
            vars(_LoaderRemains.kept.pop()).update(dataset=None, worker_init_fn=None)
    with contextlib.suppress(AttributeError, TypeError):  # not a loader as we know it
        remains = _LoaderRemains(loader)
        iterator._firstfault_source = _Source(loader.dataset, loader, remains)
        iterator._firstfault_unwind = OnUnwind(remains.keep)
        if iterator._dataset_kind == dataloader._DatasetKind.Iterable:
            from firstfault._integrations.torch.hooks.passes import Pass

            iterator._firstfault_pass = Pass(iterator)


def _noting(tapes: TapeManager, next_index: Function) -> Function:
    def wrapper(self: Any) -> Any:
        index = next_index(self)
        if tapes.context.enabled:
            sent = tapes.pending_indices.setdefault(self, {})
            if (task := getattr(self, "_send_idx", 0)) == 0:
                sent.clear()
            sent[task] = index
            if not self._num_workers and (began := self.__dict__.get("_firstfault_pass")) is not None:
                sent[task] = _Task(None, began.next_positions(None, len(index) if self._auto_collation else 1))
        return index

    return wrapper


def _assigning(tapes: TapeManager, put_index: Function) -> Function:
    def wrapper(self: Any) -> None:
        task = self._send_idx
        put_index(self)
        if "_firstfault_pass" in self.__dict__ and tapes.context.enabled:
            tapes.guard.call(_note_worker, tapes, self, task)

    return wrapper


def _note_worker(tapes: TapeManager, iterator: Any, task: int) -> None:
    """Note the worker that a stream's task has gone to, and the positions of the records that it will read."""
    sent, began = tapes.pending_indices.get(iterator, {}), iterator._firstfault_pass
    index = sent.pop(task, None)
    if task not in iterator._task_info:  # every worker has ended, or is busy
        return
    if task == 0 and began.asked:
        iterator._firstfault_pass = began = type(began)(iterator, began)
    number = iterator._task_info[task][0]
    sent[task] = _Task(number, began.next_positions(number, len(index or ()) if iterator._auto_collation else 1))


def _tagging(tapes: TapeManager, next_batch: Function) -> Function:
    def wrapper(self: Any) -> Any:
        if is_dynamo_compiling() or (tape := outermost_tape()) is None:
            data = next_batch(self)
            try:  # not `with`, as Dynamo may be tracing this
                _handed_out(tapes, self)
            except Exception as error:
                tapes.guard.fail(error)
            return data
        tape.finish_manual_update()  # so that a crash in the dataset finds the step counted
        with tape.paused:
            while True:
                try:
                    data = next_batch(self)
                except StopIteration:
                    tapes.latest_batches.clear()  # a collate function may be a method of its dataset
                    if (peers := tapes.diagnoser.peers) is not None:
                        tape.hooks.guarded(peers.progress.ran_out, self)
                    raise
                except Exception as error:
                    failure = tape.hooks.guarded(_failed, tapes, self, error)  # looked for in the traceback, by name
                    if failure is None or not failure.is_dropped:
                        raise
                    if failure.remaining:
                        return failure.remaining[0]
                else:
                    tape.hooks.guarded(_tag, tapes, self, data)
                    return data

    return wrapper


def dropping(tapes: TapeManager, iterator: Any) -> Iterator[Any]:
    """Yield an iterator's batches without the samples that the policy drops, on a thread whose tape is off."""
    while True:
        try:
            batches = [next(iterator)]
        except StopIteration:
            return
        except Exception as error:
            if (outcome := tapes.guard.call(_failed, tapes, iterator, error)) is None or not outcome.is_dropped:
                raise
            batches = outcome.remaining
        yield from batches


def _failed(tapes: TapeManager, iterator: Any, error: Exception) -> Any:
    from firstfault._integrations.torch.checks import loader_errors

    return loader_errors.noticed(tapes, iterator, last_batch(tapes, iterator), error)


def _handed_out(tapes: TapeManager, iterator: Any) -> Any:
    """Return the index of the batch that was just returned: the one task that the iterator no longer waits for."""
    sent = tapes.pending_indices.get(iterator, {})
    done = [sent.pop(task) for task in list(sent) if task not in getattr(iterator, "_task_info", ())]
    if len(done) > 1 and all(type(task) is _Task for task in done):  # the others went to workers whose shards had ended
        return next((task for task in reversed(done) if iterator._workers_status[task.worker]), done[-1])
    return done[0] if len(done) == 1 else None


def last_batch(tapes: TapeManager, iterator: Any) -> Batch:
    """Return the origin of the batch that the iterator has just returned, or failed to load. Ask only once for each."""
    index = _handed_out(tapes, iterator)
    source = getattr(iterator, "_firstfault_source", None) or _Source(iterator._dataset)
    collation = iterator._collate_fn, iterator._auto_collation
    if iterator._dataset_kind == dataloader._DatasetKind.Map:
        return Batch(source.dataset, index, *collation, source.loader)
    if type(index) is not _Task:
        return Batch(source.dataset, None, *collation, source.loader)
    began = iterator._firstfault_pass
    return StreamBatch(source.dataset, index.positions, *collation, source.loader, began=began, worker=index.worker)


def _tag(tapes: TapeManager, iterator: Any, data: Any) -> None:
    batch = last_batch(tapes, iterator)
    if iterator._num_yielded == 1 and type(batch) is Batch and batch.index is not None:
        with debug.tolerate():  # a dataset need not know its length
            tapes.diagnoser.session.metadata.dataset(type(iterator._dataset).__name__, len(iterator._dataset))
    tapes.context.tag_batch(data, batch)
    tapes.latest_batches.append(batch)
    if (peers := tapes.diagnoser.peers) is not None:
        peers.progress.took_batch(iterator)
