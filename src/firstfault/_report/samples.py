"""Loads the stored samples that a report's faults, skips and findings blame."""

from __future__ import annotations

import contextlib
import os
from typing import cast

from firstfault._base.errors import UsageError
from firstfault._report import checking, model
from firstfault._report.formats._wording import with_samples
from firstfault._store import runs, samples


def load(report: model.Report, fault: model.FaultEntry) -> model.Sample:
    """Return the sample of an entry that has a `sample_file`. Raise UsageError if the file is missing or damaged."""
    name = fault["sample_file"] or ""
    for run in report["hosts"] or [report["run"]]:
        # The folder is relative to where the reader is, or in a report of a live run to where the program started.
        for folder in (run["folder"], os.path.join(run["directory"], run["folder"])):
            if os.path.isdir(folder) and (path := samples.path_in(runs.find_attempt(folder), name)):
                checking.check(sample := samples.read(path), model.Sample, path)
                return cast(model.Sample, sample)
    raise UsageError(f"the sample's file, {name}, is no longer in {report['run']['folder']}")


def load_some(report: model.Report, room: int) -> dict[str, model.Sample]:
    """Return the samples of the faults and findings, by their files' names, as far as `room` characters hold them."""
    loaded = {}
    for fault in (fault for sort, fault in with_samples(report) if sort != "skip"):
        with contextlib.suppress(UsageError):
            if (size := len(repr(sample := load(report, fault)))) <= room:
                loaded[fault["sample_file"] or ""], room = sample, room - size
    return loaded
