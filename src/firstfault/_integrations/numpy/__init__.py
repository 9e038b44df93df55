"""Watches NumPy. Nothing runs until it warns of a floating-point error; then the value is followed to what it reaches.

Every process that imports NumPy loads this file, so the rest of the package waits for that first warning.
"""

from __future__ import annotations

import atexit
import sys

from firstfault import _native
from firstfault._runtime.integration import Integration

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from firstfault._base.findings import Finding, Frame
    from firstfault._integrations.numpy.monitor import WarningMonitor
    from firstfault._runtime.session import Session

FOR_EVER = 1e6  # seconds for which a line's warnings are ignored


class NumpyIntegration(Integration):
    """Listens for NumPy's warnings, and makes a `WarningMonitor` at the first from the program's own code."""

    minimum_version, tested_version = "1.24", "2.6"
    join_run: Callable[[], object] | None = None
    _monitor: WarningMonitor | None = None
    _is_running = False

    def start(self, session: Session) -> None:
        self._is_running = True
        _listen()

    def examine(self, error: BaseException) -> None:
        if self._monitor is not None:
            self._monitor.examine(error)

    def stop(self) -> None:
        monitor, self._monitor, self._is_running = self._monitor, None, False
        if monitor is not None:
            monitor.finish()

    def origin_of_sent(self, arrays: object) -> Finding | None:
        return None if self._monitor is None else self._monitor.origin_of_copies(arrays)

    def origin_of_given(self, values: object, stack: list[Frame], *, all_of_them: bool = False) -> Finding | None:
        return None if self._monitor is None else self._monitor.origin_of(values, stack, all_of_them)

    def follow(self, value: object, site: int, origin: Callable[[], Finding]) -> None:
        if "numpy" in sys.modules and (monitor := self.monitor()) is not None:
            monitor.adopt(value, site, origin)

    def release(self) -> None:
        if self._monitor is not None:
            self._monitor.marks.clear()

    def monitor(self) -> WarningMonitor | None:
        """Return the session's monitor. The first call makes it and, under `run`, the session too."""
        if not self._is_running and self.join_run is not None:
            join, self.join_run = self.join_run, None
            join()
        if self._monitor is None and self._is_running and (session := self.session) is not None:
            from firstfault._integrations.numpy.monitor import WarningMonitor
            from firstfault._runtime.guard import guard

            with guard("numpy", framework="numpy", session=session):
                self._monitor = self._monitor or WarningMonitor(session)  # another thread may have come first
        return self._monitor


integration = NumpyIntegration()


def listen(join_run: Callable[[], object]) -> None:
    """Listen with no session, which most processes of a run never need. `join_run` starts one."""
    integration.join_run = join_run
    _listen()
    atexit.register(_at_exit)


def _listen() -> None:
    if (array_type := getattr(sys.modules.get("numpy"), "ndarray", None)) is not None:
        _native.listen_to_numpy(array_type, _on_warning)


def _on_warning(message: str, site: int) -> float:
    from firstfault._base import source

    frame = sys._getframe(1)
    if next(source.users_frames(frame), None) is None or (monitor := integration.monitor()) is None:
        return FOR_EVER
    return monitor.on_warning(message, site, frame)


def _at_exit() -> None:
    """Look for a model that holds NaN although NumPy never warned, as when the data held it from the start."""
    if integration.join_run is None or "torch" in sys.modules:
        return
    variables = list(getattr(sys.modules.get("__main__"), "__dict__", {}).values())
    try:
        if any(stats.nan for value in variables for _, stats in _native.bad_values_in(value)):
            from firstfault._integrations.numpy.checks import endings

            if endings.unexplained_nan() is not None and integration.monitor() is not None:
                integration.stop()
    except Exception as error:  # not `with guard`, whose import would slow the exit of every process
        from firstfault._runtime.guard import guard

        guard().fail(error)
