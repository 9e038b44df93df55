"""Keeps a failure of firstfault's own from reaching the watched program."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from firstfault._base import debug
from firstfault._base.errors import Fault

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

Result = TypeVar("Result")


class guard:
    """Catches an exception in our own code and keeps its traceback in the run folder. Under test it raises again.

    `what` names the checks that are lost, for `coverage.unwatched`. Leave it out if only a detail is lost.
    `disable` is called first, to turn those checks off. `blind` says that training then goes on with no check at all.
    A guard has no state, so one object serves any number of blocks and threads.
    """

    def __init__(
        self,
        what: str | Callable[[], str] | None = None,
        *,
        disable: Callable[[], object] | None = None,
        blind: bool = False,
        framework: str | None = None,
        session: Session | None = None,
    ) -> None:
        self._what, self._disable, self._blind = what, disable, blind
        self._framework, self._session = framework, session

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, Fault | SystemExit):  # those two stop a run
            return False
        self.fail(error)
        return True

    def call(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result | None:
        """Call the function inside this guard. Return None if it fails."""
        try:  # not `with self`, which would cost every step two more calls
            return function(*args, **kwargs)
        except Exception as error:
            if not self.__exit__(None, error, None):
                raise
        return None

    def fail(self, error: BaseException) -> None:
        """Deal with an exception of ours that has been caught already, as in native code."""
        from firstfault._runtime import process

        what = self._what() if callable(self._what) else self._what
        if self._disable is not None:
            self._disable()
        debug.log(f"failed: {what or 'a detail'}", error)
        if (session := self._session or process.current()) is not None:
            session.failed(what, error, framework=self._framework, blind=self._blind)
        if debug.raises():
            raise error
