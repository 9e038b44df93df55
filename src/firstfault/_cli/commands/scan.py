"""Check checkpoints, model updates and data files for NaN, Inf, invalid state and damage.

examples:
  firstfault scan run  # a folder: name the last good checkpoint
  firstfault scan table.csv --format json
"""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable

from firstfault._base.terminal import printable

EXIT_STATUS = {"ok": 0, "unreadable": 2, "invalid": 3}


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, or a folder to search")
    parser.add_argument("--format", choices=["text", "json"], default="text", help="of the results (default: text)")
    parser.add_argument("--series", action="store_true", help="each PATH is a checkpoint of one run, oldest first")
    parser.add_argument("--delimiter", type=_delimiter, help="of CSV files: a character, or 'tab' (default: detected)")


def run(arguments: Namespace) -> int:
    """Check the files, print the results and return the exit status."""
    from firstfault._tools.files import render
    from firstfault._tools.files.results import FileResult, worst
    from firstfault._tools.files.scanner import scan_paths

    def show(result: FileResult) -> None:
        if arguments.format == "text":
            _write(render.file_lines(result))

    scan = scan_paths(arguments.paths, show, as_series=arguments.series, delimiter=arguments.delimiter)
    if arguments.format == "text":
        _write(render.summary_lines(scan))
    else:
        print(render.as_json(scan))
    return EXIT_STATUS[worst(scan.files)]


def _delimiter(text: str) -> str:
    text = "\t" if text in ("tab", "\\t") else text
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise ArgumentTypeError("give one ASCII character other than a quote, or 'tab'")
    return text


def _write(lines: Iterable[str]) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print("\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding), flush=True)
