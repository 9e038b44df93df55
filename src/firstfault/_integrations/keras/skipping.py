"""Under `--on-fault skip`, lets `fit` go on past the samples that raise while they are loaded.

Keras's adapter is given a stand-in for a PyDataset, which returns an exception in place of raising it. That passes
through Keras's workers like a batch, and is dealt with in the main process. A DataLoader is left to PyTorch's
integration.
"""

from __future__ import annotations

import functools
import multiprocessing.pool
from collections.abc import Iterator
from typing import Any

from firstfault._integrations.keras import compat, integration
from firstfault._integrations.keras.training import Training
from firstfault._runtime.patch import Function, patch


class Failed:
    """Stands for a batch that could not be made."""

    def __init__(self, number: int, error: Any) -> None:
        self.number, self.error = number, error

    def __reduce__(self) -> tuple[Any, ...]:
        """Keep the text of the traceback, as a pool of processes does for an exception that is raised."""
        with_traceback = vars(multiprocessing.pool)["ExceptionWithTraceback"]
        return Failed, (self.number, with_traceback(self.error, self.error.__traceback__))


class _StandIn:
    """Has the attributes of the program's data."""

    def __init__(self, data: Any) -> None:
        self.__wrapped__ = data

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


class _Dropping(_StandIn):
    """Stands in for a DataLoader."""

    def __iter__(self) -> Iterator[Any]:
        from firstfault._integrations import torch as pytorch

        return pytorch.dropping_bad_samples(iter(self.__wrapped__))


class Catching(_StandIn):
    """Stands in for a PyDataset."""

    def __getitem__(self, number: int) -> Any:
        try:
            return self.__wrapped__[number]
        except Exception as error:
            return Failed(number, error)

    def __reduce__(self) -> tuple[Any, ...]:
        return Catching, (self.__wrapped__,)


@functools.cache
def install() -> None:
    """Patch the adapters through which Keras reads the data, once."""
    patch(compat.TorchDataLoaderAdapter, "__init__", _adapting_loader)
    patch(compat.PyDatasetAdapter, "__init__", _adapting)
    patch(compat.PyDatasetAdapter, "_standardize_batch", _resolving)


def _skipping_training() -> Training | None:
    """Return the call of `fit` that is about to read some data. A prediction must keep a row for each sample."""
    training = integration.thread.training
    return training if training and training.session.policy == "skip" and not training.inferences else None


def _adapting_loader(create: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        if _skipping_training() is not None:
            self._dataloader = _Dropping(self._dataloader)

    return wrapper


def _adapting(create: Function) -> Function:
    def wrapper(self: Any, x: Any, *args: Any, **kwargs: Any) -> None:
        if (training := _skipping_training()) is not None:
            self._firstfault_training, x = training, Catching(x)
        create(self, x, *args, **kwargs)

    return wrapper


def _resolving(standardize: Function) -> Function:
    def wrapper(self: Any, batch: Any) -> Any:
        if type(batch) is Failed:
            from firstfault._integrations.keras.diagnose.dropping import stand_in_for

            training, failed = self._firstfault_training, batch
            arguments = (training, self.py_dataset.__wrapped__, failed.number, failed.error)
            if (batch := training.diagnoser.guard.call(stand_in_for, *arguments)) is None:
                raise failed.error
        return standardize(self, batch)

    return wrapper
