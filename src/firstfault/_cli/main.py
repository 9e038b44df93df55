"""Parses the command line, and hands over to the command's module."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import sys

from firstfault._base import VERSION
from firstfault._base.errors import USAGE_STATUS, UsageError, own_failure
from firstfault._base.terminal import discard_stdout, printable, say, write_stdout
from firstfault._cli import commands

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from types import ModuleType
    from typing import Any, NoReturn

SIGINT_STATUS = 130
SIGPIPE_STATUS = 141
EXAMPLES = """\
examples:
  firstfault run train.py    # watch it, and stop at its first fault
  firstfault replay          # reproduce that fault, and try an edit against it
  firstfault explain FF0203  # read about a fault's code
  firstfault run --help      # every command has its own examples
"""


class Parser(argparse.ArgumentParser):
    """Parses arguments, ends its help with examples, and raises UsageError in place of exiting."""

    def __init__(self, examples: str = "", **options: Any) -> None:
        self._examples = examples  # as an epilog they would be wrapped like prose
        # argparse makes a formatter for every argument, and to learn the width it imports shutil, with its compressors.
        super().__init__(formatter_class=lambda prog: argparse.HelpFormatter(prog, width=80), **options)

    def format_help(self) -> str:
        """Return the help at the terminal's width, followed by the examples."""
        self.formatter_class = argparse.HelpFormatter
        return f"{super().format_help()}\n{self._examples}"

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        """Flush the output, and exit."""
        write_stdout("")  # left to Python's last flush, a reader that has gone would cause a complaint
        super().exit(status, message)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def within(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    """Return the type of an option that takes a number in this range."""

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= kind(text) <= most:
                return kind(text)
        raise argparse.ArgumentTypeError(f"give a {'whole ' * (kind is int)}number from {least} to {most:,.0f}")

    return parse


def write_lines(lines: Iterable[str]) -> None:
    """Print the lines of a command's result, with their control characters spelled out."""
    write_stdout("".join(f"{printable(line)}\n" for line in lines))


def public_modules(package: ModuleType) -> list[str]:
    """Return the names of a package's modules that do not start with an underscore, without importing them."""
    files = [name for folder in package.__path__ for name in os.listdir(folder)]
    return sorted(name[:-3] for name in files if name.endswith(".py") and not name.startswith("_"))


def build_parser(argv: list[str]) -> Parser:
    """Return the parser. If `argv` names a command, only that command is imported."""
    description = "Names the first fault of a training run, with its cause and fix."
    parser = Parser(EXAMPLES, prog="firstfault", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"firstfault {VERSION}")
    add_command = parser.add_subparsers(title="commands", metavar="COMMAND", required=True).add_parser
    names = public_modules(commands)
    for name in argv[:1] if argv and argv[0] in names else names:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        summary, _, examples = (module.__doc__ or "").partition("\n\n")
        subparser = add_command(name, examples=examples, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(subparser)
        subparser.set_defaults(handler=module.run, refuse=subparser.error)
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    # Its search for translations, which Python does not ship, would slow every start.
    vars(argparse)["_"] = lambda text: text
    try:
        arguments, unknown = build_parser(argv).parse_known_args(argv)
        if unknown:
            arguments.refuse(f"unrecognized arguments: {' '.join(unknown)}")
        status: int = arguments.handler(arguments)
        if sys.stdout is not None:
            sys.stdout.flush()
    except UsageError as error:
        say(f"error: {error}", safe=True)
        return USAGE_STATUS
    except KeyboardInterrupt:
        return SIGINT_STATUS
    except BrokenPipeError:  # the reader has left, as `head` does
        discard_stdout()
        return SIGPIPE_STATUS
    except Exception as error:
        say(own_failure("the command did not finish", error))
        raise
    return status
