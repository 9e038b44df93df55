"""Defines a model's training step as something that can be run, taken back and run again."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np

from firstfault._base import isolation
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._diagnosis.randomness import HostState
from firstfault._diagnosis.search.symptom import Symptom
from firstfault._integrations.keras.variables import Variables

Logs = Any
Result = TypeVar("Result")
Take = Callable[[Any], Logs]
Listener = Callable[[list[Any]], None]


class KeptTable(NamedTuple):
    """Stands for the values that a table had, which the backend keeps as the rows that were overwritten since."""

    values: Callable[[], np.ndarray]
    is_unchanged: Callable[[], bool | None]  # None if only the whole table can tell


class Values(dict[int, np.ndarray]):
    """Maps a variable's id to its values. Those of a table, or of one made later, are made when they are asked for."""

    def __init__(self, values: dict[int, np.ndarray]) -> None:
        super().__init__(values)
        self.makers: dict[int, Callable[[], Any]] = {}
        self.tables: dict[int, KeptTable] = {}

    def __missing__(self, key: int) -> np.ndarray:
        return self.setdefault(key, self.tables[key].values() if key in self.tables else np.array(self.makers[key]()))

    def has(self, key: int) -> bool:
        """Return whether this variable has values, though they may not have been made yet."""
        return key in self or key in self.makers or key in self.tables


@dataclass
class Snapshot:
    """Holds a model's state on the host, so that watching takes none of a device's memory."""

    values: Values
    host: HostState | None
    generators: Any = None


class Backend(abc.ABC):
    """Runs one model's steps, and reads and writes its state."""

    # The backend's integration provides these.
    unwatched: Callable[[], AbstractContextManager[object]]  # keeps it from watching this thread, for a block
    credit: Callable[[int], None]  # tells it of updates that it has not seen

    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        self.model, self.function, self.variables = model, function, Variables(model)
        self.keep_evidence: Callable[[Any], None] = lambda _: None  # is given what a debugger needs of a diagnosis
        self.runs_python = bool(model.run_eagerly)  # the program's own code runs in each step

    @staticmethod  # noqa: B027
    def install() -> None:
        """Patch what the backend's integration needs to watch a loop of the program's own."""

    @staticmethod
    def supports(model: Any) -> bool:
        """Return whether this class can run the model. If not, the backend's integration watches it."""
        return keras.distribution.distribution() is None

    @abc.abstractmethod
    def train(self, take: Take, *args: Any) -> Any:
        """Stand in for Keras's `train_function`, and have `take` make each call of `execute`."""

    @abc.abstractmethod
    def step(self, batch: Any) -> Logs:
        """Take one step as the program would."""

    @abc.abstractmethod
    def try_step(self, batch: Any) -> Logs:
        """Take one step as an experiment, which leaves no state that `restore` cannot put back."""

    @abc.abstractmethod
    def explain(self, batch: Any, symptom: Symptom, place: Place) -> Iterator[Finding]:
        """Yield ever better findings for the step that the present state takes with this batch."""

    @abc.abstractmethod
    def observing_gradients(self, listener: Listener) -> AbstractContextManager[object]:
        """Give the listener the gradients that each backward pass of a `plain_step` makes, before any clip."""

    @abc.abstractmethod
    def value(self, variable: Any) -> Any:
        """Return the variable's present tensor."""

    @abc.abstractmethod
    def on_host(self, value: Any) -> Any:
        """Return a tensor as an array. It may be a view, and so is not to be kept."""

    @abc.abstractmethod
    def free_view(self, value: Any) -> Any:
        """Return a tensor as an array if that costs nothing, and otherwise None."""

    def plain_step(self, batch: Any) -> None:
        """Take one step as an experiment, uncompiled, so that the program's functions are given real values."""
        self.model.train_step(batch)

    def test_step(self, batch: Any, *, compiled: bool = False) -> None:
        """Take one step of the validation as an experiment."""
        tensors = keras.tree.map_structure(lambda it: it if it is None else keras.ops.convert_to_tensor(it), batch)
        self.model.test_function([tensors]) if compiled else self.model.test_step(tensors)

    def can_fork(self) -> bool:
        """Return whether a diagnosis may run in a forked child."""
        return False

    def retake(self, steps: Callable[[], Result]) -> Result | None:
        """Take steps a second time, on a guarded thread. Return None if they would have had an effect."""

        def run() -> Result:
            with self.unwatched(), np.errstate(all="ignore"):
                return steps()

        try:
            return isolation.guarded(run)
        except isolation.NotRepeatable:
            return None

    def has_own_code(self) -> bool:
        """Return whether the model has a layer or a loss that is not Keras's own."""
        parts = [*self.model._flatten_layers(), *keras.tree.flatten(getattr(self.model, "loss", None))]
        return not all(map(_is_stock, parts))

    def execute(self, given: Any) -> Logs:
        """Make one call of the compiled step, which on JAX may have several batches."""
        return self.step(given)

    def split(self, given: Any) -> list[Any]:
        """Return the batches of one call of `execute`."""
        return [given]

    def count(self, given: Any) -> int:
        """Return the number of batches in one call of `execute`."""
        return 1

    def is_stacked(self, given: Any) -> bool:
        """Return whether the batches of one call lie along a first axis of its tensors."""
        return False

    def join(self, batch: Any) -> Any:
        """Return what `execute` takes for this one batch."""
        return batch

    def may_come_from_nan(self, error: Exception) -> bool:
        """Return whether a step's exception is worth a replay, which tests whether it goes with the bad value."""
        return False

    def read(self, variable: Any) -> Any:
        """Return the variable's present values as an array, which is not to be kept."""
        return self.on_host(self.value(variable))

    def number(self, value: Any) -> float:
        """Return the mean of a tensor's values."""
        values = self.on_host(value)
        return float(values) if values.ndim == 0 else float(values.astype(np.float64).sum()) / max(values.size, 1)

    def generators(self) -> Any:  # noqa: B027
        """Return the random state that is not in a variable."""

    def set_generators(self, state: Any) -> None:  # noqa: B027
        """Put back what `generators` returned."""

    def is_followed(self, variable: Any) -> bool:
        """Return whether this is a table whose rows are checked as they are written, and are all valid."""
        return False

    def keep_table(self, variable: Any) -> KeptTable | None:
        """Keep the present values of a table that `is_followed`, with no copy."""
        return None

    def snapshot(self) -> Snapshot:
        """Copy all that a step may change."""
        values = Values({})
        for variable in self.variables.all:
            if (table := self.keep_table(variable)) is not None:
                values.tables[id(variable)] = table
            else:
                values[id(variable)] = np.array(self.read(variable))
        return Snapshot(values, HostState.now() if self.runs_python else None, self.generators())

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to a snapshot."""
        self._write(snapshot.values)
        self.set_generators(snapshot.generators)
        if snapshot.host is not None:
            snapshot.host.restore()

    def add_variables(self, made: list[tuple[Any, Any]], start: Snapshot) -> None:
        """Add to `start` the variables that a step has made, as TensorFlow's first does. Each has its initializer."""
        self.variables, makers = Variables(self.model, [variable for variable, _ in made]), start.values.makers

        def first(variable: Any, initializer: Any) -> Any:
            return self.on_host(initializer(variable.shape, dtype=variable._dtype))

        makers |= {id(variable): functools.partial(first, variable, make) for variable, make in made if callable(make)}
        for variable in self.variables.all:
            if not start.values.has(id(variable)):
                start.values[id(variable)] = np.array(self.read(variable))

    def read_from_model(self) -> None:  # noqa: B027
        """Have steps begin from the model's own state, and not from one that `fit` hands in."""

    def write_to_model(self) -> None:  # noqa: B027
        """Give the model the present state, as when the training ends here."""

    def _write(self, values: Values) -> None:
        for variable in self.variables.all:
            variable.assign(values[id(variable)].copy())


def _is_stock(part: Any) -> bool:
    """Return whether a layer or a loss draws no random numbers but PyTorch's, and keeps no state but its variables."""
    if part is None or isinstance(part, str):
        return True
    return part.__module__.startswith("keras.") and type(part).__name__ not in ("Lambda", "TorchModuleWrapper")
