"""The `firstfault` program: finds the command's module and hands over to it."""

from __future__ import annotations

import argparse
import importlib
import os
import sys

import firstfault
from firstfault import __version__, commands
from firstfault.errors import USAGE_STATUS, UsageError
from firstfault.terminal import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import NoReturn

SIGINT_STATUS = 130
SIGPIPE_STATUS = 141


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def public_modules(package: ModuleType) -> list[str]:
    files = os.listdir(os.path.dirname(package.__file__ or ""))
    return sorted(name[:-3] for name in files if name.endswith(".py") and not name.startswith("_"))


def build_parser(argv: list[str]) -> Parser:
    parser = Parser(prog="firstfault", description=firstfault.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"firstfault {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    names = public_modules(commands)
    for name in argv[:1] if argv and argv[0] in names else names:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(subparser)
        subparser.set_defaults(handler=module.run)
    return parser


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        arguments = build_parser(argv).parse_args(argv)
        status: int = arguments.handler(arguments)
        if sys.stdout is not None:
            sys.stdout.flush()
    except UsageError as error:
        say(f"error: {error}")
        return USAGE_STATUS
    except KeyboardInterrupt:
        return SIGINT_STATUS
    except BrokenPipeError:
        # The reader has left, as `head` does. Python flushes stdout again at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return SIGPIPE_STATUS
    return status
