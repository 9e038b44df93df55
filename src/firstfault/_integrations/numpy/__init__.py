"""NumPy. Nothing runs until it warns of a floating-point error; then the value is followed to see what it reaches.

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
    from firstfault._integrations.numpy.monitor import Adapter
    from firstfault._runtime.session import Session

_FOR_EVER = 1e6  # seconds

_session: Session | None = None
_adapter: Adapter | None = None
_join: Callable[[], object] | None = None


def listen(join: Callable[[], object]) -> None:
    """Under `run`. `join` starts this process's session and this adapter, which most processes will never need."""
    global _join
    _join = join
    _hear()
    atexit.register(_at_exit)


def _hear() -> None:
    if (array_type := getattr(sys.modules.get("numpy"), "ndarray", None)) is not None:
        _native.listen_to_numpy(array_type, _heard)


def _heard(message: str, site: int) -> float:
    from firstfault._base import source

    frame = sys._getframe(1)
    if next(source.users_frames(frame), None) is None or (adapter := _started()) is None:
        return _FOR_EVER
    return adapter.heard(message, site, frame)


def _started() -> Adapter | None:
    global _adapter, _join
    if _session is None and _join is not None:
        join, _join = _join, None
        join()
    if _adapter is None and (session := _session) is not None:
        from firstfault._integrations.numpy.monitor import Adapter

        try:
            _adapter = _adapter or Adapter(session)  # another thread may have been here during the import
        except Exception as error:
            session.failed("numpy", error)
    return _adapter


def _at_exit() -> None:
    """A NaN that was in the data from the start spreads with no warning at all."""
    if _join is None or "torch" in sys.modules:
        return
    variables = list(getattr(sys.modules.get("__main__"), "__dict__", {}).values())
    try:
        if not any(stats.nan for value in variables for _, stats in _native.bad_values_in(value)):
            return
        from firstfault._integrations.numpy.checks import endings

        if endings.unheard() is not None and _started() is not None:
            integration.stop()
    except Exception:
        return  # the program has ended, and a traceback of ours would look like its own


class NumpyIntegration(Integration):
    minimum_version, tested_version = "1.24", "2.4"

    def start(self, session: Session) -> None:
        global _session
        _session = session
        _hear()

    def examine(self, error: BaseException) -> None:
        if _adapter is not None:
            _adapter.examine(error)

    def stop(self) -> None:
        global _session, _adapter
        adapter, _session, _adapter = _adapter, None, None
        if adapter is not None:
            adapter.finish()

    def origin_of_sent(self, arrays: object) -> Finding | None:
        """Of the bad values in arrays that are leaving the process. They may be copies, as those in a message are."""
        return None if _adapter is None else _adapter.origin_of_copies(arrays)

    def origin_of_given(self, values: object, stack: list[Frame], *, all_of_them: bool = False) -> Finding | None:
        """Return the NumPy line behind the bad values that it first saw at `stack`, if that is known.

        With `all_of_them`, there is no answer if some of them have another origin.
        """
        return None if _adapter is None else _adapter.origin_of(values, stack, all_of_them)

    def follow(self, value: object, site: int, origin: Callable[[], Finding]) -> None:
        """For a framework's adapter: a bad value has left it, as numbers or an array. `origin` gives its origin."""
        if "numpy" in sys.modules and (adapter := _started()) is not None:
            adapter.adopt(value, site, origin)

    def release(self) -> None:
        """Drop every reference to the program's arrays and tensors, weak ones too."""
        if _adapter is not None:
            _adapter.marks.clear()


integration = NumpyIntegration()
