"""Finds the sample behind a batch that the program's own code makes: a PyDataset, or a generator.

The lists, arrays and tables that the code reads are replaced by copies in which other samples stand in for most. The
sample is the one without which the batch no longer shows what is looked for.
"""

from __future__ import annotations

import abc
import bisect
import copy
import inspect
import itertools
import random
import time
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from firstfault._base import source
from firstfault._diagnosis.randomness import HostState
from firstfault._diagnosis.search import records

_MOST_BLAMED, _MOST_DONORS, _LARGEST_COPY = 4, 5, 256 << 20
_DRAWS = 4
_RANDOM = (random.Random, np.random.Generator, np.random.RandomState)
Order = np.ndarray | None  # for each sample, the one that stands in its place
Shows = Callable[[Any], bool]  # is given a batch, or the exception that making it raised


class BatchMaker(abc.ABC):
    """Makes batches again from copies of the program's objects, always with the same random numbers."""

    def __init__(self, dataset: object, name: str, space: dict[str, Any]) -> None:
        self.dataset, self.name, self._space = dataset, name, space
        self._host = HostState.now()
        self.allow(records.SECONDS_TO_SEARCH)
        self.columns: dict[str, Any] = {}  # by name, the containers with one entry for each sample

    def allow(self, seconds: float) -> None:
        """Set the time for the search for a batch, and then again for the search for its samples."""
        self._seconds, self._deadline = seconds, time.monotonic() + seconds

    @abc.abstractmethod
    def scan(self, likely: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """Yield each batch, or what it raises, with its number. The `likely` ones may come first."""

    @abc.abstractmethod
    def _make(self, space: dict[str, Any], number: int) -> Any:
        """Return this batch."""

    def make(self, number: int, order: Order = None) -> Any:
        """Return this batch, or the exception that making it raises."""
        space = self._prepare(order)
        try:
            return self._make(space, number)
        except Exception as error:
            return error

    def redrawn(self, number: int, order: Order = None) -> list[Any]:
        """Make this batch a few times, with other global random numbers each time."""
        usual, made = self._host, []
        try:
            for seed in range(_DRAWS):
                self._host = HostState(random.Random(seed).getstate(), np.random.RandomState(seed).get_state())
                made.append(self.make(number, order))
        finally:
            self._host = usual
            usual.restore()
        return made

    def only(self, key: int) -> np.ndarray:
        """Return the order in which this sample stands in for all."""
        return np.full(len(next(iter(self.columns.values()))), key)

    def stored(self, key: int) -> dict[str, Any]:
        """Return the sample's entry in each container."""
        return {name: getattr(held, "iloc", held)[key] for name, held in self.columns.items()}

    def culprits(self, number: int, shows: Shows, *, most: int = _MOST_BLAMED) -> tuple[list[int], int] | None:
        """Return the samples for which this batch `shows`, and one that can take their place."""
        self.allow(self._seconds)
        held = {name: value for name, value in _members(self._space) if _is_container(value)}
        for length in sorted(set(map(len, held.values())), reverse=True):
            alike = {name: value for name, value in held.items() if len(value) == length}
            self.columns = {name: value for name, value in alike.items() if not _is_permutation(value)} or alike
            for donor in dict.fromkeys(length * at // _MOST_DONORS for at in range(_MOST_DONORS)):
                if isinstance(made := self.make(number, self.only(donor)), Exception) or shows(made):
                    continue
                if keys := self._search(lambda order: shows(self.make(number, order)), donor, most):
                    return keys, donor
        self.columns = {}
        return None

    def _search(self, shows: Callable[[np.ndarray], bool], donor: int, most: int) -> list[int]:
        every, found = np.arange(len(self.only(donor))), list[int]()

        def shows_before(end: int) -> bool:
            return shows(np.where((every < end) & ~np.isin(every, found), every, donor))

        while shows_before(len(every)):
            key = bisect.bisect_left(range(1, len(every)), True, key=shows_before)
            if len(found) == most or not shows(np.where(every == key, every, donor)):
                return []
            found.append(key)
        return found

    def _prepare(self, order: Order) -> dict[str, Any]:
        """Return copies of the variables, and put the random generators back. Raises TimeoutError in the end."""
        self._check_time()
        self._host.restore()
        replaced = {} if order is None else {id(held): _reordered(held, order) for held in self.columns.values()}

        def copied(value: Any, depth: int) -> Any:
            if id(value) in replaced:
                return replaced[id(value)]
            if isinstance(value, _RANDOM):
                return copy.deepcopy(value)
            if depth == 0 and _is_own_object(value):
                vars(value := copy.copy(value)).update({name: copied(part, 1) for name, part in vars(value).items()})
                return value
            is_small = type(value) is np.ndarray and value.nbytes <= _LARGEST_COPY // 64
            return copy.copy(value) if is_small or type(value) in (list, dict, set) else value

        return {name: copied(value, 0) for name, value in self._space.items()}

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError("making the batches again takes too long")


class DatasetMaker(BatchMaker):
    """Makes the batches of a `keras.utils.PyDataset`."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, type(dataset).__name__, {"self": dataset})
        self.count: int | None = dataset.num_batches

    def scan(self, likely: Iterable[int]) -> Iterator[tuple[int, Any]]:
        first = [number for number in dict.fromkeys(likely) if self.count is None or 0 <= number < self.count]
        every = itertools.count() if self.count is None else range(self.count)
        for number in itertools.chain(first, (number for number in every if number not in first)):
            yield number, self.make(number)

    def _make(self, space: dict[str, Any], number: int) -> Any:
        return space["self"][number]


class GeneratorMaker(BatchMaker):
    """Makes the batches of a generator, by calling its function again with what it was given."""

    def __init__(self, generator: Any, arguments: Mapping[str, Any], scope: dict[str, Any], most: int) -> None:
        """Make a maker. `arguments` and `scope` are the variables of its frame before it began."""
        self._code, self._scope, self._own, self._most = generator.gi_code, scope, set(arguments), most
        used = {name: scope[name] for name in _globals_of(self._code) if name in scope}
        super().__init__(None, f"{generator.__name__}()", used | dict(arguments))

    def scan(self, likely: Iterable[int]) -> Iterator[tuple[int, Any]]:
        number, batches = -1, self._start(self._prepare(None))
        try:
            for number, batch in enumerate(itertools.islice(batches, self._most)):
                yield number, batch
                if time.monotonic() > self._deadline:
                    return
        except Exception as error:
            yield number + 1, error

    def _make(self, space: dict[str, Any], number: int) -> Any:
        return next(itertools.islice(self._start(space), number, None))

    def _start(self, space: dict[str, Any]) -> Iterator[Any]:
        code, scope = self._code, self._scope | {name: space[name] for name in space.keys() - self._own}
        cells = tuple(types.CellType(space[name]) for name in code.co_freevars)
        names, rest, keywords = inspect.getargs(code)
        positional, named = names[: code.co_argcount], {name: space[name] for name in names[code.co_argcount :]}
        given = [*(space[name] for name in positional), *space.get(rest or "", ())]
        made: Iterator[Any] = types.FunctionType(code, scope, closure=cells)(
            *given, **named, **space.get(keywords or "", {})
        )
        return made


def _members(space: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the variables, and the attributes of those that are objects of the program's own classes."""
    for name, value in space.items():
        yield name, value
        if _is_own_object(value):
            yield from ((f"{name}.{part}".removeprefix("self."), held) for part, held in vars(value).items())


def _is_own_object(value: Any) -> bool:
    functions = (part for kind in type(value).__mro__ for part in vars(kind).values() if inspect.isfunction(part))
    is_dataset = hasattr(type(value), "num_batches")
    is_own = is_dataset or any(source.is_users(function.__code__.co_filename) for function in functions)
    return is_own and hasattr(value, "__dict__") and not hasattr(type(value), "trainable_weights")


def _is_container(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and len(value) > 1 and value.nbytes <= _LARGEST_COPY
    return (type(value) in (list, tuple) or hasattr(type(value), "iloc")) and len(value) > 1


def _is_permutation(value: Any) -> bool:
    """Return whether a container is only the order in which the samples are taken."""
    is_whole = type(value) in (list, np.ndarray) and isinstance(value[0], int | np.integer)
    return is_whole and np.array_equal(np.sort(value), np.arange(len(value)))


def _reordered(held: Any, order: np.ndarray) -> Any:
    if hasattr(held, "iloc"):
        return held.iloc[order].set_axis(held.index)
    return held[order] if isinstance(held, np.ndarray) else type(held)(held[at] for at in order.tolist())


def _globals_of(code: types.CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_globals_of, inner))
