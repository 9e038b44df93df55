"""Defines the base class of every framework's integration. docs/extending.md has an example.

Every process that imports NumPy loads this file, so it imports next to nothing.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

    from firstfault._base.findings import Finding, Frame
    from firstfault._runtime.session import Session

_loaded: list[Integration] = []


class Integration:
    """Watches one framework. Its package makes the only instance, under the name `integration`.

    `install`, `start`, `examine` and `stop` are called inside a guard. The methods after them are how integrations
    help each other without importing each other: each is called on all that are `loaded()`, started or not.
    """

    minimum_version = "0"  # an older framework is listed as unwatched
    tested_version = "0"  # the newest that the tests have run with
    session: Session | None = None  # from just before `install` or `start` until just after `stop`
    is_installed = False
    is_half_installed = False  # `install` failed, so it is never started

    def __init__(self) -> None:
        _loaded.append(self)

    def install(self, session: Session) -> None:
        """Patch the framework, once in a process. The patches pass calls through while there is no session."""

    def start(self, session: Session) -> None:
        """Begin to watch. After `stop`, this may be called again with another session."""

    def examine(self, error: BaseException) -> None:
        """Look for a fault behind an exception that nothing caught."""

    def stop(self) -> None:
        """Make the last checks, and watch no more."""

    def steps(self) -> int | None:
        """Return the number of updates so far, if this framework is training."""
        return None

    def refine(self, finding: Finding) -> None:
        """Put a finding of the framework beneath this one into this one's names and wording."""

    def trace_back(self, finding: Finding) -> Finding:
        """Return the finding with the source of its bad input, if this library knows it."""
        return finding

    def origin_of_sent(self, arrays: object) -> Finding | None:
        """Return where the bad values were made in arrays that are leaving the process. They may be copies."""
        return None

    def origin_of_given(self, values: object, stack: list[Frame], *, all_of_them: bool = False) -> Finding | None:
        """Return where this framework made the bad values that another first saw at `stack`.

        With `all_of_them`, there is no answer if some of them have another origin.
        """
        return None

    def follow(self, value: object, site: int, origin: Callable[[], Finding]) -> None:
        """Take over a bad value that has left another framework as a number or an array."""

    def capsule_objects(self, framework: str) -> ModuleType | None:
        """Return the module that adds this library's objects to a capsule of `framework`, if it runs on that one."""
        return None

    def release(self) -> None:
        """Drop every reference to the program's arrays and tensors, weak ones too."""


def loaded() -> list[Integration]:
    """Return the integrations of the frameworks that the program has imported."""
    return list(_loaded)


def steps() -> int | None:
    """Return the number of updates so far, in the framework that has made the most."""
    return max((count for integration in loaded() if (count := integration.steps()) is not None), default=None)


def origin_of_given(values: object, stack: list[Frame], *, all_of_them: bool = False) -> Finding | None:
    """Return the first integration's answer to `Integration.origin_of_given`."""
    answers = (integration.origin_of_given(values, stack, all_of_them=all_of_them) for integration in loaded())
    return next(filter(None, answers), None)
