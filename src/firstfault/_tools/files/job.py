"""The check of one file: what a format's reader is given, and where it reports."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from firstfault import _native
from firstfault._tools.files.region import Region
from firstfault._tools.files.results import FileResult, Problem, Unreadable

MAX_PROBLEMS = 1000
MAX_MESSAGES = 20

# For each tensor, by name and shape: "finite" or "infinite", when it was last valid.
History = dict[tuple[str, tuple[int, ...]], str]


@dataclass
class Measured:
    stats: _native.Stats
    first_bad: list[int] | None


@dataclass
class Job:
    result: FileResult
    file: Region
    history: History = field(default_factory=dict)
    delimiter: str | None = None

    def report(self, problem: Problem) -> None:
        self.result.problem_count += 1
        if len(self.result.problems) < MAX_PROBLEMS:
            self.result.problems.append(problem)

    def note(self, text: str) -> None:
        _add_message(self.result.notes, text)

    def error(self, text: str) -> None:
        _add_message(self.result.errors, text)

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Damage to one part of a file does not keep the others from being checked."""
        try:
            yield
        except Unreadable as error:
            self.error(f"{name}: {error}")

    def count_tensor(self) -> None:
        self.result.tensors = (self.result.tensors or 0) + 1

    def judge(self, name: str, shape: Sequence[int], measured: Measured) -> None:
        name = name.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
        stats, key = measured.stats, (name, tuple(shape))
        self.result.values += stats.count
        verdict = _native.check_state(name, stats, self.history.get(key, "unknown"))
        if verdict is None:
            self.history[key] = "infinite" if stats.inf else "finite"
            if stats.inf:
                self.note(f"{name} holds Inf in {stats.inf:,} of {stats.count:,} values, which looks deliberate")
        else:
            count = stats.nan + stats.inf or None
            self.report(Problem(verdict.code, verdict.cause, verdict.fix, count, name, measured.first_bad or None))


def _add_message(messages: list[str], text: str) -> None:
    if len(messages) <= MAX_MESSAGES and text not in messages:
        messages.append(text if len(messages) < MAX_MESSAGES else "there are more of these")


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise Unreadable(f"reading this format needs {package}: pip install 'firstfault[files]'") from error
