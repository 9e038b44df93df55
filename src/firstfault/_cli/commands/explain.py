"""Explain a fault code, or list them all.

examples:
  firstfault explain FF0203
  firstfault explain  # list the codes
"""

from argparse import ArgumentParser, Namespace

from firstfault._base import catalogue
from firstfault._base.errors import UsageError
from firstfault._base.terminal import write_stdout


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the optional code."""
    parser.add_argument("code", nargs="?", metavar="CODE", help="such as FF0203, or just 203")


def run(arguments: Namespace) -> int:
    """Print the page of the code, or list every code."""
    if arguments.code is None:
        write_stdout("".join(f"{code}  {title}\n" for code, title in catalogue.titles().items()))
        return 0
    page = catalogue.page("FF" + arguments.code.strip().upper().removeprefix("FF").zfill(4))
    if page is None:
        raise UsageError(f"there is no code {arguments.code!r}; `firstfault explain` lists them all")
    write_stdout(page)
    return 0
