"""Print the sample that caused a fault, with its bad values marked.

examples:
  firstfault show            # of the latest run
  firstfault show out --all  # also those of its skipped steps and its findings
"""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from firstfault._base.errors import UsageError
from firstfault._base.terminal import counted, wants_colour, write_stdout
from firstfault._cli.commands.report import add_folders

if TYPE_CHECKING:
    from firstfault._report.model import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `show`."""
    add_folders(parser)
    parser.add_argument("--all", action="store_true", help="print every sample that the run has stored")


def run(arguments: argparse.Namespace) -> int:
    """Print the sample of the fault, or else of the first skip or finding that has one."""
    from firstfault._report import loading, samples
    from firstfault._report.formats import _sample, _wording

    report, damage = loading.salvage(*arguments.folders)
    if not (entries := _wording.with_samples(report)):
        raise UsageError(damage[0] if damage else f"{report['run']['folder']} has no sample: {_why_none(report)}")
    shown, colour = entries if arguments.all else entries[:1], wants_colour(sys.stdout)
    texts = [_sample.render(samples.load(report, fault), fault, sort, colour) for sort, fault in shown]
    if more := len(entries) - len(shown):
        texts.append(f"This run has {counted(more, 'more sample')}, which --all prints.\n")
    write_stdout("\n".join(texts))
    return 0


def _why_none(report: Report) -> str:
    from firstfault._report.formats._wording import blames_sample

    if report.get("private"):
        return "a private run keeps nothing of the data"
    faults = [fault for fault in (report["stopped_by"], report["fault"], *report["findings"]) if fault]
    if not faults:
        return "it has no fault or finding" + " so far" * (report["run"]["state"] == "running")
    if (fault := next(filter(blames_sample, faults), None)) is None:
        return f"{faults[0]['code']} blames none. `firstfault report` says what was found"
    named = fault["data_file"] if fault["sample"] is None else f"sample {fault['sample']}"
    elsewhere = f"If rank {fault['rank']} ran on another host, give that host's folder too. " * bool(fault["ranks"])
    return (
        f"{fault['code']} blames {named}, but no copy of it was stored here. {elsewhere}"
        "A run with --capsule-limit 0 has none, nor has one that an earlier firstfault recorded: run the program again"
    )
