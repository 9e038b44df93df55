"""Begins an attempt, and keeps its report up to date while the program runs."""

from __future__ import annotations

from firstfault._base import debug
from firstfault._base.errors import NoRoom, UsageError
from firstfault._base.terminal import say
from firstfault._report import report
from firstfault._report.formats import json
from firstfault._store import attempts, event_log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from firstfault._base.settings import Settings
    from firstfault._report.model import Report


class LiveAttempt(attempts.Attempt):
    """Builds and publishes the report of an attempt that this process owns. A private run overrides what is kept."""

    refresh_seconds = float("inf")  # how often the report is published although no fault has come

    def gather(self, unwritten: Sequence[event_log.Log] = ()) -> tuple[Report, list[str]]:
        """Return the report so far, and an error for each file that cannot be read.

        Our own event logs are not checked against the model, as that takes time and could only hide a fault. Under test
        they are, which shows that all that we write can be loaded again.
        """
        logs, damage = event_log.load_all(self.folder, _check if debug.raises() else None)
        return report.assemble([report.Part(self.folder, self.info, [*unwritten, *logs])], damage), damage

    def publish(self, current: Report) -> None:
        """Replace report.json."""
        self.put("report.json", json.render(current))

    def public(self, current: Report) -> Report:
        """Return as much of the report as may be kept."""
        return current

    def shown(self, current: Report) -> Report:
        """Return as much of the report as stderr may be given."""
        return current

    def close(self) -> None:
        """Release what the attempt holds, once all has been published and shown."""


def begin(out: str | None, command: list[str], settings: Settings) -> LiveAttempt:
    """Start an attempt in `out`, or in a temporary folder if that is full or read-only. Raise NoRoom if both are."""
    try:
        return _begin(out, command, settings)
    except NoRoom as refusal:
        import tempfile

        try:
            attempt = _begin(tempfile.mkdtemp(prefix="firstfault-run-"), command, settings)
        except (OSError, UsageError):
            raise refusal from None
        say(f"{refusal}. It is recorded in {attempt.public_folder} instead", safe=True)
        return attempt


def _begin(out: str | None, command: list[str], settings: Settings) -> LiveAttempt:
    if settings.private:
        from firstfault._report.share.private import PrivateAttempt

    attempt = PrivateAttempt(out, command, settings) if settings.private else LiveAttempt(out, command, settings.policy)
    settings.run_folder = attempt.public_folder
    return attempt


def _check(log: event_log.Log) -> None:
    import copy

    from firstfault._report import checking

    checking.check_log(copy.deepcopy(log))  # it fills in missing fields, which a user's run would still lack
