"""Writes the files of a blamed sample into the run folder."""

from __future__ import annotations

from typing import TYPE_CHECKING

from firstfault._base.findings import Finding

if TYPE_CHECKING:
    from firstfault._runtime.session import Session


def keep(session: Session, finding: Finding) -> None:
    """Write the sample's files once, and note them in the finding. Call it before the finding is recorded."""
    if finding.blamed is None or finding.blamed.is_kept:
        return
    finding.blamed.is_kept = True
