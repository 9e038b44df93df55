"""Explain a fault code, or list them all."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from firstfault import codes
from firstfault.errors import UsageError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("code", nargs="?", metavar="CODE", help="such as FF0203, or just 203")


def run(arguments: Namespace) -> int:
    if arguments.code is None:
        for code, title in codes.titles().items():
            print(f"{code}  {title}")
        return 0
    page = codes.page("FF" + arguments.code.strip().upper().removeprefix("FF").zfill(4))
    if page is None:
        raise UsageError(f"there is no code {arguments.code!r}; `firstfault explain` lists them all")
    print(page, end="")
    return 0
