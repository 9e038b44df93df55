"""Render a run, also one that is still going or was killed.

examples:
  firstfault report                # the latest run
  firstfault report out --format html > report.html
  firstfault report server site-a  # the hosts of a federation, as one run
"""

import argparse
import importlib
import sys

from firstfault._base.errors import UsageError
from firstfault._base.terminal import wants_colour, write_stdout
from firstfault._cli.main import public_modules
from firstfault._report import formats
from firstfault._store.runs import LATEST_RUN


def add_folders(parser: argparse.ArgumentParser) -> None:
    """Declare the run folders that a command reads."""
    about = f"a run folder, or one for each host of a federation (default: {LATEST_RUN})"
    parser.add_argument("folders", metavar="DIR", nargs="*", default=[LATEST_RUN], help=about)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `report`. Each public module in `formats` is a format."""
    add_folders(parser)
    parser.add_argument("--format", choices=public_modules(formats), default="text", help="default: text")
    parser.add_argument("--tensorboard", metavar="DIR", help="also write the history and the fault for TensorBoard")


def run(arguments: argparse.Namespace) -> int:
    """Print the report. A damaged file is an error, but does not hide a fault that another file holds."""
    from firstfault._report import loading

    loaded, damage = loading.salvage(*arguments.folders)
    if loaded["fault"] or not damage:
        renderer = importlib.import_module(f"{formats.__name__}.{arguments.format}")
        text = renderer.render(loaded, wants_colour(sys.stdout))
        if arguments.tensorboard is not None:
            from firstfault._report.formats import _tensorboard

            _tensorboard.write(loaded, _tensorboard.prepare(arguments.tensorboard))
        write_stdout(text)
    if damage:
        raise UsageError(damage[0])
    return 0
