"""Tests whether the sample that was being loaded is to blame: it must fail when loaded alone, while another loads."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import pickle
from array import array
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from firstfault import _native
from firstfault._base import crash_log, linux
from firstfault._diagnosis.crashes.trials import HUNG, LOADED, Trial, data_files

if TYPE_CHECKING:
    from firstfault._diagnosis.quarantine.identity import Identity

TRIES = 3
NEEDED = 2  # a random transform may spare a bad sample once
TIME_LIMIT = 30.0
# A sample hangs if it takes this long, and this many times as long as another.
LEAST_HANG_SECONDS = 3.0
HANG_FACTOR = 50
_IDENTIFY_SECONDS = 5.0
_NO_SWAP = ("", "")
_UNFIT = "no earlier copy of the process was left, and a copy made afterwards did not load samples as usual"
Load = Callable[[Trial], object]


class Subject(Protocol):
    """Loads from a dataset in the way that the program does."""

    name: str
    is_stream: bool

    def prepare(self, number: int | None, seed: int | None, attempt: int) -> None:
        """Make this process like the worker that died, if one did. Each attempt after 0 draws other random numbers."""

    def load(self, key: Any, listed: bool) -> object:
        """Load one sample. `listed` says whether the key was one of a list."""

    def batches(self) -> Iterator[object]:
        """Iterate over a stream's batches from its start."""

    def others(self, key: Any) -> list[Any]:
        """Return the keys of some other samples, to serve as controls."""

    def identity(self, key: Any, probed: bool) -> Identity:
        """Describe the innermost dataset, with digests of other samples than this one if it is to be `probed`."""

    def underlying(self, key: Any) -> Any:
        """Return the key in the innermost dataset, which holds the sample."""


@contextlib.contextmanager
def _at(position: int) -> Iterator[None]:
    scope = _native.SampleTracker(position)
    scope.begin(b"")
    yield
    scope.end()


class Experiment:
    """Runs the trials. The question says how the process ended and what it was loading, and `answer` grows.

    A `late` copy was made in the middle of the sample, and has whatever an earlier sample damaged or this one left half
    done. Its results count only if every control loads, and every try either loads or fails as the process did.
    """

    def __init__(self, subject: Subject, question: dict[str, Any], answer: dict[str, Any]) -> None:
        self._subject, self._question, self._answer = subject, question, answer
        self._ending: str = question["ending"]
        self._limit = min(TIME_LIMIT, question["hang_after"]) if self._ending == HUNG else TIME_LIMIT
        self._is_late: bool = answer.get("late", False)
        inherited = [] if self._is_late else linux.files_being_read(os.getpid())
        self._open = [path for path in data_files(question["files"]) if path not in inherited]

    def run(self) -> None:
        """Test the stream, or the samples that were being loaded, and fill in the answer."""
        self._answer["dataset"] = self._subject.name
        if self._is_late and self._question["heap_damaged"]:
            self._answer["failure"] = (
                "the crash was in the memory allocator, and no earlier copy of the process was left"
            )
        elif self._subject.is_stream:
            self._test_stream(self._question["index"] + 1)
        else:
            self._test_samples(*self._suspects())

    def _start(self, load: Load, attempt: int = 0, **options: Any) -> Trial:
        question = self._question
        prepare = functools.partial(self._subject.prepare, question["worker"], question["seed"], attempt)
        return Trial(prepare, load, **options)

    def _run_all(self, starts: list[Callable[[], Trial]]) -> list[Trial]:
        """Run hangs side by side, and other trials in turn, as each may need all the memory that it is allowed."""
        if self._ending == HUNG:
            return [trial.wait(self._limit) for trial in [start() for start in starts]]
        return [start().wait(self._limit) for start in starts]

    def _set_hang_limit(self, control: Trial) -> None:
        if self._ending == HUNG:
            self._limit = min(self._question["hang_after"], max(LEAST_HANG_SECONDS, HANG_FACTOR * control.seconds))

    def _control(self, others: list[Any], loading: Callable[[Any], Load]) -> tuple[Any, Trial | None]:
        """Return another sample that loads, with its trial."""
        controls = ((other, self._start(loading(other)).wait(self._limit)) for other in others)
        if not self._is_late:
            return next((pair for pair in controls if pair[1].ending == LOADED), (None, None))
        loaded = list(itertools.takewhile(lambda pair: pair[1].ending == LOADED, controls))
        return loaded[0] if loaded and len(loaded) == len(others) else (None, None)

    def _conclude(self, tries: list[Trial], failures: list[Trial], controlled: bool) -> bool:
        if self._is_late and not (controlled and all(trial.ending in (LOADED, self._ending) for trial in tries)):
            self._answer["failure"] = _UNFIT
            return False
        blamed = len(failures) >= NEEDED and controlled
        self._answer.update(tries=TRIES, failures=len(failures), controlled=controlled, blamed=blamed)
        self._answer.update(limit=self._limit, out_of_memory=any(trial.out_of_memory for trial in failures))
        self._keep_lines(failures)
        return blamed

    def _keep_lines(self, failures: list[Trial]) -> None:
        if lines := next(filter(None, (trial.note(crash_log.LINES) for trial in failures)), None):
            self._answer["lines"] = lines.hex()

    def _suspects(self) -> tuple[list[Any], bool]:
        question = self._question
        if question["index"] is not None:
            return [question["index"]], False
        batch = bytes.fromhex(question["batch"])
        keys = array("q", batch).tolist()[1:] if not any(batch[:1]) else pickle.loads(batch)
        return (keys, True) if isinstance(keys, list) else ([keys], False)

    def _test_samples(self, suspects: list[Any], listed: bool) -> None:
        if not suspects:
            return
        subject, answer = self._subject, self._answer

        def loading(*keys: Any) -> Callable[[Trial], None]:
            def load(_: Trial) -> None:
                for position, key in enumerate(keys):
                    with _at(position):
                        subject.load(key, listed)

            return load

        key = suspects[0]
        if len(suspects) > 1:
            answer["batch"] = [_shown(subject.underlying(suspect)) for suspect in suspects]
            screen = self._start(loading(*suspects)).wait(self._limit)
            if screen.ending != self._ending or (position := screen.index()) is None:
                answer["screened"] = screen.ending == LOADED
                return
            key = suspects[position]
        answer["sample"] = _shown(subject.underlying(key))
        others = [*subject.others(key), *(suspect for suspect in suspects if suspect is not key)][:TRIES]
        good, control = self._control(others, loading)
        if control:
            self._set_hang_limit(control)
        elif self._is_late:
            answer["failure"] = _UNFIT
            return
        starts: list[Callable[[], Trial]] = [
            functools.partial(self._start, loading(key), attempt, lines=self._question["lines"])
            for attempt in range(TRIES)
        ]
        *tries, traced = self._run_all([*starts, lambda: self._start(loading(key), swap=_NO_SWAP)])
        shared = self._start(loading(good), swap=_NO_SWAP).wait(self._limit).files() if control else []
        self._name_file(traced.files(), shared)
        if self._conclude(tries, [trial for trial in tries if trial.ending == self._ending], control is not None):
            answer["key"] = pickle.dumps(key).hex()
            self._identify(key)

    def _identify(self, key: Any) -> None:
        """Describe the dataset for the quarantine file."""

        def describe(_: Trial) -> None:
            for probed in (False, True):  # the first is left if the second takes too long
                _native.write_note(crash_log.BATCH, pickle.dumps(self._subject.identity(key, probed)))

        self._answer["identity"] = self._start(describe).wait(_IDENTIFY_SECONDS).note(crash_log.BATCH).hex()

    def _name_file(self, opened: list[str], shared: list[str]) -> None:
        """Choose, of the files that only this sample opens, one that was still open, or else the last."""
        own = [os.path.abspath(path) for path in opened if path not in shared]
        if not own and len(opened) == 1:
            own = [os.path.abspath(opened[0])]
        still_open = [path for path in own if os.path.realpath(path) in self._open]
        self._answer["files"] = own
        self._answer["file"] = self._question["mapped_file"] or next(reversed(still_open or own), None)

    def _test_stream(self, batches: int) -> None:
        """Swap the stream's first file for the suspect, which then comes alone. A stream cannot start in the middle."""

        def read(trial: Trial, enough: Callable[[Trial], bool] = lambda trial: False) -> None:
            stream = self._subject.batches()
            for position in range(batches):
                with _at(position):
                    if enough(trial) or next(stream, stream) is stream:
                        return

        replay = self._start(read, swap=_NO_SWAP, lines=self._question["lines"]).wait(self._limit)
        opened = replay.files()
        again = self._answer["replayed"] = replay.ending == self._ending and replay.index() == batches - 1
        self._keep_lines([replay] if again else [])
        last_open = [path for path in self._open if not again or path in map(os.path.realpath, opened)][-1:]
        suspect = self._question["mapped_file"] or next(iter(last_open or opened[-1:] * again), None)
        if suspect is None:
            return
        self._answer["file"] = suspect = os.path.abspath(suspect)
        suffix = os.path.splitext(suspect)[1]

        def alike(trial: Trial) -> list[str]:
            return [path for path in trial.files() if os.path.splitext(path)[1] == suffix]

        def first_as(substitute: str) -> Trial:
            return self._start(lambda trial: read(trial, lambda trial: len(alike(trial)) > 1), swap=(first, substitute))

        if not (first := next(iter(alike(replay)), "")):
            return
        folder = os.path.dirname(suspect)
        siblings = (os.path.join(folder, name) for name in sorted(os.listdir(folder)) if name.endswith(suffix))
        candidates = (path for path in (first, *siblings) if os.path.isfile(path))
        if (other := next((path for path in candidates if not os.path.samefile(path, suspect)), None)) is None:
            return
        control = first_as(other).wait(self._limit)
        controlled = control.ending == LOADED or len(alike(control)) > 1
        if control.ending == LOADED:
            self._set_hang_limit(control)
        tries = self._run_all([lambda: first_as(suspect)] * TRIES)
        self._conclude(
            tries, [trial for trial in tries if trial.ending == self._ending and alike(trial) == [first]], controlled
        )


def _shown(key: Any) -> int | str:
    return key if isinstance(key, int) else repr(key)
