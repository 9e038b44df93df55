"""Writes the files of a blamed sample into the run folder."""

from __future__ import annotations

from typing import TYPE_CHECKING

from firstfault._base.findings import Blamed, Finding
from firstfault._runtime.guard import guard
from firstfault._store import samples

if TYPE_CHECKING:
    from firstfault._runtime.session import Session


_MOST_FILES = 32  # of one process, as a run may skip thousands of samples


def keep(session: Session, finding: Finding, *, is_final: bool = False) -> None:
    """Write the sample's files once, and note them in the finding. Call it before the finding is recorded.

    The sample of a fault that ends the run, which `is_final` says, is stored however many others have been.
    """
    if finding.blamed is not None:
        store(session, finding, finding.blamed, is_final=is_final)
    if finding.blamed is None or finding.blamed.is_kept:
        return
    finding.blamed.is_kept = True
    with guard(session=session):
        from firstfault._diagnosis.quarantine.recording import record

        record(session, finding, finding.blamed)


def store(session: Session, finding: Finding, blamed: Blamed, *, is_final: bool) -> None:
    """Write only the file that `firstfault show` prints, unless the finding has one or the run saves no data."""
    if finding.sample_file is None and session.capsule_limit:  # which is 0 in a private run too
        with guard(session=session):
            if is_final or samples.count_own(str(session.folder)) < _MOST_FILES:
                _write(session, finding, blamed)


def _write(session: Session, finding: Finding, blamed: Blamed) -> None:
    from firstfault._diagnosis.samples.describing import describe

    described = describe(blamed, finding.bad_values, finding.data_file)
    try:
        finding.sample_file = samples.write(str(session.folder), described)
    except OSError as error:
        finding.notes = list(dict.fromkeys([*finding.notes, f"the sample could not be stored: {error.strerror}"]))
