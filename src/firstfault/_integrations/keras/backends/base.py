"""A model's training step as something that can be run, taken back and run again."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import keras
import numpy as np

from firstfault._base import isolation
from firstfault._diagnosis.randomness import HostState
from firstfault._integrations.keras.variables import Variables

if TYPE_CHECKING:
    from firstfault._base.findings import Finding
    from firstfault._base.source import Place
    from firstfault._diagnosis.search.symptom import Symptom

Logs = Any
Result = TypeVar("Result")
Replace = Callable[[object, str, Callable[[Any], Any]], None]
Take = Callable[[Any], Logs]
Hear = Callable[[list[Any]], None]


class Values(dict[int, np.ndarray]):
    """By the id of the variable. One that was made later gets its first value only when that is asked for."""

    def __init__(self, values: dict[int, np.ndarray]) -> None:
        super().__init__(values)
        self.makers: dict[int, Callable[[], Any]] = {}

    def __missing__(self, key: int) -> np.ndarray:
        return self.setdefault(key, np.array(self.makers[key]()))


@dataclass
class Snapshot:
    """It is kept on the host, so that watching takes none of a device's memory."""

    values: Values
    host: HostState | None
    generators: Any = None


class NotReproduced(Exception):
    pass


class Backend(abc.ABC):
    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        self.model, self.function = model, function
        self.variables = Variables(model)
        self.keep_evidence: Callable[[Any], None] = lambda _: None  # is given what a debugger needs of a diagnosis
        self.runs_python = bool(model.run_eagerly)  # the program's own code runs in each step

    @staticmethod  # noqa: B027
    def install(replace: Replace) -> None:
        """Tell the backend's adapter what it needs for a loop of the program's own."""

    @staticmethod
    def takes(model: Any) -> bool:
        """If not, the backend's adapter watches this model as it would any other program."""
        return keras.distribution.distribution() is None

    @staticmethod
    @abc.abstractmethod
    def unwatched() -> AbstractContextManager[object]:
        """The backend's adapter does not watch this thread meanwhile."""

    @staticmethod
    @abc.abstractmethod
    def credit(updates: int) -> None:
        """Tell the backend's adapter of updates that it has not seen."""

    @abc.abstractmethod
    def train(self, take: Take, *args: Any) -> Any:
        """Stands for Keras's `train_function`, and has `take` make each call of `execute`."""

    @abc.abstractmethod
    def step(self, batch: Any) -> Logs: ...

    @abc.abstractmethod
    def explain(self, batch: Any, symptom: Symptom, place: Place) -> Iterator[Finding]:
        """Ever better findings for the step that the present state takes with this batch."""

    @abc.abstractmethod
    def hearing_gradients(self, hear: Hear) -> AbstractContextManager[object]:
        """Give `hear` the gradients that each backward pass of a `plain_step` makes, before any clip."""

    def can_fork(self) -> bool:
        """Whether a diagnosis may run in a forked child."""
        return False

    def retake(self, steps: Callable[[], Result]) -> Result | None:
        """Run `steps`, which takes steps a second time, on a guarded thread. None if they would have had an effect."""

        def run() -> Result:
            with self.unwatched(), np.errstate(all="ignore"):
                return steps()

        try:
            return isolation.guarded(run)
        except isolation.NotRepeatable:
            return None

    def has_own_code(self) -> bool:
        """Whether the model has a layer or a loss that is not Keras's own."""
        parts = [*self.model._flatten_layers(), *keras.tree.flatten(getattr(self.model, "loss", None))]
        return not all(map(_is_stock, parts))

    def execute(self, given: Any) -> Logs:
        return self.step(given)

    def split(self, given: Any) -> list[Any]:
        """The batches of one call of `execute`."""
        return [given]

    def count(self, given: Any) -> int:
        return 1

    def is_stacked(self, given: Any) -> bool:
        return False

    def join(self, batch: Any) -> Any:
        """What `execute` takes for this one batch."""
        return batch

    def try_step(self, batch: Any) -> Logs:
        """A step that is an experiment."""
        return self.step(batch)

    def plain_step(self, batch: Any) -> None:
        """An experiment in which the program's functions are given real values."""
        self.model.train_step(batch)

    def is_caused_by_nan(self, error: Exception) -> bool:
        """Whether that is likely enough to be worth a replay."""
        return False

    def value(self, variable: Any) -> Any:
        return variable.value

    def on_host(self, value: Any) -> Any:
        """Where it can be, this is a view, and so is not to be kept."""
        return np.asarray(value)

    def glimpse(self, value: Any) -> Any:
        """The same, if it costs nothing."""
        return value if type(value) is np.ndarray else None

    def read(self, variable: Any) -> Any:
        return self.on_host(self.value(variable))

    def generators(self) -> Any:
        """The random state that is not in a variable."""
        return None

    def set_generators(self, state: Any) -> None:  # noqa: B027
        pass

    def snapshot(self) -> Snapshot:
        values = Values({id(each): np.array(self.read(each)) for each in self.variables.all})
        return Snapshot(values, HostState.now() if self.runs_python else None, self.generators())

    def adopt(self, born: list[tuple[Any, Any]], start: Snapshot) -> None:
        """TensorFlow builds a model in its first step, as does a second optimizer. `born` has their initializers."""
        self.variables, makers = Variables(self.model, [each for each, _ in born]), start.values.makers

        def first(variable: Any, initializer: Any) -> Any:
            return self.on_host(initializer(variable.shape, dtype=variable._dtype))

        makers |= {id(each[0]): functools.partial(first, *each) for each in born if callable(each[1])}
        for variable in self.variables.all:
            if id(variable) not in start.values and id(variable) not in makers:
                start.values[id(variable)] = np.array(self.read(variable))

    def restore(self, snapshot: Snapshot) -> None:
        self.write(snapshot.values)
        self.set_generators(snapshot.generators)
        if snapshot.host is not None:
            snapshot.host.restore()

    def write(self, values: dict[int, np.ndarray]) -> None:
        for variable in self.variables.all:
            variable.assign(values[id(variable)].copy())

    def read_from_model(self) -> None:  # noqa: B027
        """Steps are to begin from the model's own state, and not from one that `fit` hands in."""

    def write_to_model(self) -> None:  # noqa: B027
        """The training ends here, and the model is to have the present state."""


def _is_stock(part: Any) -> bool:
    """Such a layer or loss draws no random numbers but PyTorch's, and keeps no state but its variables."""
    if part is None or isinstance(part, str):
        return True
    return part.__module__.startswith("keras.") and type(part).__name__ not in ("Lambda", "TorchModuleWrapper")
