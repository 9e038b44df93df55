"""Stops a program where it first reads the data that `sweep` is after, and sweeps that data there."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import pickle
import socket
import sys
import threading
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from types import CellType, FrameType, FunctionType
from typing import Any, NoReturn

from firstfault import _native
from firstfault._base import debug, source
from firstfault._base.errors import UsageError
from firstfault._base.import_hook import FrameworkImports
from firstfault._diagnosis.quarantine import streams, values
from firstfault._diagnosis.quarantine.identity import ROWS, STREAM, Identity, identify
from firstfault._diagnosis.quarantine.listing import Listing
from firstfault._diagnosis.quarantine.rows import Rows
from firstfault._runtime.patch import Function, patch
from firstfault._tools.sweep.request import Request
from firstfault._tools.sweep.target import Target

FOLDER, REQUEST, SOCKET = "FIRSTFAULT_SWEEP", "request", "socket"
_ITERATES = ("__iter__", "iter")
_OTHER_BATCHES = 2  # of each loader before the one that is sought


class Interceptor:
    """Waits in one process of the program for a DataLoader, a call of Keras's `fit`, or the line of a fault."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        with open(os.path.join(folder, REQUEST), "rb") as file:
            self._request: Request = pickle.load(file)
        self._like = self._request.like
        self._is_sweeping = False

    def install(self) -> None:
        """Begin to wait."""
        FrameworkImports(self._imported, ("torch", "keras")).install()
        if self._like is not None and self._like.lines:
            threading.settrace(self._called)
            sys.settrace(self._called)

    def _imported(self, framework: str) -> None:
        is_rows = self._like is not None and self._like.identity.source == ROWS
        if framework == "torch" and not is_rows:
            patch(sys.modules["torch.utils.data"].DataLoader, "__iter__", self._iterating)
        elif framework == "keras" and (self._like is None or (is_rows and not self._like.arrays)):
            patch(sys.modules["keras"].Model, "fit", self._fitting)

    def _iterating(self, iterate: Function) -> Function:
        def wrapper(loader: Any) -> Any:
            if self._is_sweeping:
                return iterate(loader)
            if self._like is None:
                from firstfault._integrations.torch.loader_spec import innermost

                self._serve(Target.of_loader(loader, innermost(loader.dataset)))
            if target := _sought(loader, self._like, self._request.timeout):
                self._serve(target)
            return itertools.islice(iterate(loader), _OTHER_BATCHES)

        return wrapper

    def _fitting(self, fit: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(fit).bind(*args, **kwargs).arguments
            if (rows := Rows.of_fit(given.get("x"), given.get("y"))) is not None:
                identity = (
                    self._like.identity if self._like else Identity("the data given to fit", len(rows), source=ROWS)
                )
                if len(rows) == identity.length:
                    self._serve(Target(rows.in_numpy(), identity, is_collated=False))
            elif self._like is None and hasattr(given.get("x"), "element_spec"):
                self._serve(UsageError("a tf.data pipeline cannot be read in a forked worker; sweep its files"))
            elif self._like is None and not values.is_a(given.get("x"), "torch.utils.data", "DataLoader"):
                self._serve(Target(given.get("x"), is_collated=False, is_filtered=False))  # of whole batches
            return fit(*args, **kwargs)

        return wrapper

    def _called(self, frame: FrameType, event: str, argument: object) -> Any:
        """Follow the functions that hold one of the fault's lines, and catch the start of the fault's generator."""
        like, code = self._like, frame.f_code
        if like is None or self._is_sweeping:
            return None
        if code.co_name == like.identity.name and like.identity.source == STREAM and _reads_in_chunks(frame):
            return self._returned
        if not (code.co_name in _ITERATES or source.is_users(code.co_filename)):
            return None
        if like.identity.source != STREAM:
            file = os.path.basename(code.co_filename)
            return self._stepped if any(f"{file}:{line}" in like.lines for _, _, line in code.co_lines()) else None
        owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
        if code.co_flags & inspect.CO_GENERATOR and like.identity.name in (code.co_name, type(owner).__name__):
            self._serve(Target(_started_again(frame), like.identity, is_collated=False))
        is_maker = like.identity.name == (type(owner).__name__ if code.co_name in _ITERATES else code.co_name)
        return self._returned if is_maker else None

    def _returned(self, frame: FrameType, event: str, result: object) -> Any:
        if self._like and event == "return" and isinstance(result, Iterable):
            self._serve(Target(result, self._like.identity, is_collated=False))
        return self._returned

    def _stepped(self, frame: FrameType, event: str, argument: object) -> Any:
        like = self._like
        if like and event == "line" and f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" in like.lines:
            arrays = {name: _variable(frame, name, like.identity.length) for name in like.arrays}
            if all(array is not None for array in arrays.values()):
                rows = Rows(arrays, like.identity.length).in_numpy()
                self._serve(Target(rows, like.identity, is_collated=False, is_filtered=False))
        return self._stepped

    def _serve(self, target: Target | UsageError) -> NoReturn:
        """Carry out the orders of the sweep's own process. If another of the program's came first, there are none."""
        self._is_sweeping = True
        sys.settrace(None)
        os.environ.pop(FOLDER, None)  # a decoder that a sample starts is no part of this
        try:
            with contextlib.suppress(EOFError, OSError), socket.socket(socket.AF_UNIX) as client:
                client.connect(os.path.join(self._folder, SOCKET))
                connection = Connection(client.detach())
                os.register_at_fork(after_in_child=connection.close)  # so that our death is seen at once
                connection.recv()
                try:
                    self._obey(connection, target)
                except UsageError as error:
                    connection.send(error)
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)

    def _obey(self, connection: Connection, target: Target | UsageError) -> NoReturn:
        from firstfault._tools.sweep.local import Local

        if isinstance(target, UsageError):
            raise target
        if not target.is_stream and not len(target.dataset):
            raise UsageError("the program's dataset has no samples")
        local = Local(self._request, target)
        connection.send((local.identity, local.is_filtered))
        while True:
            name, *arguments = connection.recv()
            with contextlib.closing(getattr(local, name)(*arguments)) as results:
                for result in results:
                    connection.send(result)
            connection.send(None)


def _sought(loader: Any, like: Listing, timeout: float) -> Target | None:
    """Return the list's dataset, if any loader reads it. Of several with its class and length, its samples decide."""
    wanted, found = like.identity, list[Target]()
    for owner in (loader, *_native.find_instances(sys.modules["torch.utils.data"].DataLoader)):
        with debug.tolerate():  # a loader that is half built, or a dataset with no length
            for dataset, is_direct in _parts(owner.dataset):
                target = Target.of_loader(owner, dataset)
                target.is_collated &= is_direct
                is_alike = streams.name_of(dataset) == wanted.name and target.is_stream == (wanted.source == STREAM)
                is_new = all(dataset is not other.dataset for other in found)
                if is_alike and is_new and (target.is_stream or len(dataset) == wanted.length):
                    found.append(target)
    for target in found if len(found) > 1 and wanted.probes else ():
        if not wanted.difference(identify(target.dataset, timeout), like.entries):
            return target
    return found[0] if found else None


def _parts(dataset: Any, is_direct: bool = True) -> Iterator[tuple[Any, bool]]:
    """Yield a dataset and those inside it, each with whether its samples reach the collate function unchanged."""
    yield dataset, is_direct
    if values.is_a(dataset, "torch.utils.data", "Subset"):
        yield from _parts(dataset.dataset, is_direct)
    elif values.is_a(dataset, "torch.utils.data", "ConcatDataset"):
        for part in dataset.datasets:
            yield from _parts(part, is_direct)
    else:
        for part in list(getattr(dataset, "__dict__", {}).values()):
            if values.is_a(part, "torch.utils.data", "Subset"):
                yield from _parts(part, False)


def _variable(frame: FrameType, name: str, length: int) -> Any:
    """Return the innermost value of a name such as `X` or `data['train']` that has this length."""
    root = name.partition("[")[0].partition(".")[0]
    for outer in source.users_frames(frame):
        for space in (outer.f_locals, outer.f_globals):
            with debug.tolerate():
                if len(value := values.getter(name[len(root) :])(space[root])) == length:
                    return value
    return None


def _reads_in_chunks(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("pandas.") and bool(frame.f_locals.get("chunksize"))


def _started_again(frame: FrameType) -> Iterator[Any]:
    """Return a new generator like the one that is just starting in this frame."""
    code, given = frame.f_code, inspect.getargvalues(frame)
    closure = tuple(CellType(given.locals.get(name)) for name in code.co_freevars)
    positional = [given.locals[name] for name in given.args[: code.co_argcount]]
    named = {name: given.locals[name] for name in given.args[code.co_argcount :]}
    again: Iterator[Any] = FunctionType(code, frame.f_globals, closure=closure)(
        *positional, *given.locals.get(given.varargs or "", ()), **named, **given.locals.get(given.keywords or "", {})
    )
    return again
