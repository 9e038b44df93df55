"""Delete old runs, with the capsules and weights that were saved in them.

examples:
  firstfault clean --dry-run          # list those older than 30 days
  firstfault clean --older-than 0 --keep 5
  firstfault clean out --older-than 7  # the earlier attempts of one run
"""

import argparse
import time

from firstfault._base.errors import UsageError
from firstfault._base.terminal import counted, printable, write_stdout
from firstfault._store import attempts, cleaning, runs

_DAY = 86_400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `clean`."""
    add = parser.add_argument
    about = f"a run folder, or a folder of them (default: {runs.DEFAULT_PARENT})"
    add("folder", metavar="DIR", nargs="?", default=runs.DEFAULT_PARENT, help=about)
    add("--older-than", metavar="DAYS", type=float, default=30, help="since anything in it changed (default: 30)")
    add("--keep", metavar="N", type=int, default=1, help="the newest attempts to keep, however old (default: 1)")
    add("--dry-run", action="store_true", help="list what would go, and delete nothing")


def run(arguments: argparse.Namespace) -> int:
    """Delete the attempts that are old enough and no longer running, and list them."""
    if not arguments.older_than >= 0 or arguments.keep < 0:
        raise UsageError("--older-than and --keep must be 0 or more")
    found = cleaning.find(arguments.folder)
    before = time.time() - arguments.older_than * _DAY
    old = [usage for usage in found[arguments.keep :] if usage.changed <= before and not attempts.is_going(usage.path)]
    for attempt in reversed(old):
        if not arguments.dry_run:
            cleaning.delete(attempt.path)
        write_stdout(f"{printable(attempt.path)}\n")
    verb, megabytes = "would delete" if arguments.dry_run else "deleted", sum(attempt.size for attempt in old) / 1e6
    write_stdout(f"{verb} {len(old):,} of {counted(len(found), 'attempt')}, {megabytes:,.1f} MB\n")
    return 0
