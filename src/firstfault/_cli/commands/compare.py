"""Show where two runs or shared reports first differ.

examples:
  firstfault compare runs/good runs/bad
  firstfault compare synthetic/share.json from-owner/share.json --format json
"""

import argparse

from firstfault._base.terminal import write_stdout
from firstfault._report.compare import render


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `compare`."""
    parser.add_argument("a", metavar="A", help="a run folder, a share.json, or a folder that holds one")
    parser.add_argument("b", metavar="B", help="another, of either kind")
    parser.add_argument("--format", choices=list(render.FORMATS), default="text", help="default: text")


def run(arguments: argparse.Namespace) -> int:
    """Print the comparison."""
    from firstfault._report.compare.comparison import compare

    write_stdout(render.FORMATS[arguments.format](compare(arguments.a, arguments.b)))
    return 0
