"""Test whether this installation computes correctly.

examples:
  firstfault doctor  # every framework that is installed
  firstfault doctor torch --format json
"""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from firstfault._base.errors import FAULT_STATUS, USAGE_STATUS, UsageError
from firstfault._base.terminal import write_stdout
from firstfault._cli.main import within, write_lines
from firstfault._tools.doctor.results import FRAMEWORKS, overall

EXIT_STATUS = {"ok": 0, "untested": USAGE_STATUS, "fault": FAULT_STATUS}


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    about = f"any of {', '.join(FRAMEWORKS)} (default: all that are installed)"
    add("frameworks", nargs="*", type=_framework, metavar="FRAMEWORK", help=about)
    add("--format", choices=["text", "json"], default="text", help="of the results (default: text)")
    about = "an import or an operation that takes longer has hung (default: 120)"
    add("--timeout", type=within(float, 0.001, 86_400), default=120.0, metavar="SECONDS", help=about)


def run(arguments: Namespace) -> int:
    """Test each framework, print the results and return the exit status."""
    from firstfault._tools.doctor import environment, render
    from firstfault._tools.doctor.examine import examine

    installations = []
    for name in dict.fromkeys(arguments.frameworks or FRAMEWORKS):
        if (found := examine(name, arguments.timeout)) is not None:
            installations.append(found)
            if arguments.format == "text":
                write_lines(render.installation_lines(found))
        elif arguments.frameworks:
            raise UsageError(f"{name} is not installed for {sys.executable}")
    if not installations:
        raise UsageError(f"none of {', '.join(FRAMEWORKS)} is installed for {sys.executable}")
    warnings = list(environment.little_shared_memory(environment.free_shared_memory()))
    if arguments.format == "text":
        write_lines(render.summary_lines(installations, warnings))
    else:
        write_stdout(render.as_json(installations, warnings) + "\n")
    return EXIT_STATUS[overall(installations)]


def _framework(text: str) -> str:
    if text not in FRAMEWORKS:
        raise ArgumentTypeError(f"{text!r} is not one of {', '.join(FRAMEWORKS)}")
    return text
