"""Run an unmodified program, and watch every Python process that it starts.

examples:
  firstfault run train.py --epochs 3
  firstfault run -m package.train
  firstfault run --on-fault skip train.py       # drop each bad step, and go on
  firstfault run --hang-after 600 -- sh job.sh  # any command; end it if stuck
"""

from __future__ import annotations

import argparse
import os
import signal
import sys

from firstfault._base import settings
from firstfault._base.errors import NoRoom, UsageError
from firstfault._base.terminal import say
from firstfault._cli.launcher import Launcher
from firstfault._cli.main import within
from firstfault._report import live

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `run`."""
    parser.usage = "%(prog)s [OPTIONS] (script.py | -m module | -- command) [ARGS]"
    add = parser.add_argument
    add("--out", metavar="DIR", help="where to record the run (default: a new folder under firstfault-runs/)")
    about = "what to do at a fault; auto stops only where going on is useless (default: %(default)s)"
    add("--on-fault", choices=settings.POLICIES, default=settings.POLICY, help=about)
    about = "under skip, stop after this many (default: %(default)s)"
    add("--max-skips", metavar="N", type=int, default=settings.MAX_SKIPS, help=about)
    add("--ignore", metavar="RULE", action="append", default=[], help="accept faults by code, location or tensor")
    add("--fail-on", metavar="RULE", action="append", default=[], help="treat the findings that match as faults")
    add("--notify", metavar="COMMAND", help="run this on a fault, with the run folder as its last argument")
    add("--hang-after", metavar="SECONDS", type=float, help="no progress for this long is a fault")
    about = "the largest capsule to save; 0 saves no capsule and no weights (default: %(default)s)"
    add("--capsule-limit", metavar="SIZE", default=settings.CAPSULE_LIMIT, help=about)
    add("--inspect", metavar="STEP", type=int, help="inspect every operation of this step as it runs")
    add("--quarantine", metavar="FILE", action="append", default=[], help="leave out the samples that it lists")
    add("--trap", action="store_true", help="find the line of a C or C++ extension that makes a NaN (x86-64 Linux)")
    add("--tensorboard", metavar="DIR", help="at the end, write the history and the fault there for TensorBoard")
    add("--private", action="store_true", help="keep nothing of the data on disk, only the report of `share`")
    add("--strict", action="store_true", help="under --private, also hide steps and the names of modules and tensors")
    about = "how long the program may outlive the fault that stops it (default: %(default)g)"
    add("--grace", metavar="SECONDS", type=within(float, 0, 1e6), default=10.0, help=about)
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(default_of=parser.get_default)


def run(arguments: argparse.Namespace) -> int:
    """Start the program under a launcher, or replace this process with it if it cannot be watched."""
    command = arguments.program if arguments.module is None else ["-m", *arguments.module, *arguments.program]
    argv = argv_of(command)
    if settings.disabled():
        if arguments.quarantine:
            say("warning: FIRSTFAULT_DISABLE is set, so --quarantine leaves nothing out")
        _exec_unwatched(argv)
    try:
        rules = settings.project_rules(os.getcwd(), os.path.dirname(command[0]))
    except FileNotFoundError:
        raise UsageError("the working directory no longer exists") from None
    chosen = settings.Settings(
        arguments.on_fault,
        arguments.max_skips,
        arguments.ignore + rules,
        arguments.capsule_limit,
        arguments.inspect,
        hang_after=arguments.hang_after,
        private=arguments.private,
        strict=arguments.strict,
        fail_on=arguments.fail_on,
        options=_options(arguments),
    )
    chosen.inherit()
    chosen.quarantine, chosen.trap = arguments.quarantine, arguments.trap
    if chosen.trap and (sys.platform, os.uname().machine) != ("linux", "x86_64"):
        raise UsageError("--trap works only on x86-64 Linux")
    if chosen.quarantine:
        from firstfault._diagnosis.quarantine import applied, listing

        lists = [listing.read_whole(name) for name in chosen.quarantine]
    if arguments.tensorboard is not None:
        from firstfault._report.formats import _tensorboard

        _tensorboard.prepare(arguments.tensorboard)
    try:
        attempt = live.begin(arguments.out, command, chosen)
    except NoRoom as refusal:
        if chosen.quarantine:  # without a folder it would train on the samples that it was told to leave out
            raise
        say(f"{refusal}. The program runs unwatched", safe=True)
        _exec_unwatched(argv)
    if chosen.quarantine:
        applied.keep_copies(lists, attempt.folder)
    if outer := os.environ.get("FIRSTFAULT_RUN"):
        from firstfault._base import unwatched

        unwatched.note(outer, f"a nested run, which is recorded in {attempt.public_folder}", "nested-run")
    return Launcher(attempt, chosen, arguments.notify, arguments.grace, arguments.tensorboard).run(argv)


def _options(arguments: argparse.Namespace) -> list[str]:
    """Return the options that were given, other than --quarantine, for the commands that a report prints."""
    words = []
    for name, given in vars(arguments).items():
        if name not in ("module", "program", "quarantine") and given != arguments.default_of(name):
            option = f"--{name.replace('_', '-')}"
            values = given if isinstance(given, list) else [given]
            words += [option if value is True else f"{option}={value}" for value in values]
    return words


def argv_of(command: list[str]) -> list[str]:
    """Return the arguments that start a script, `-m` and a module, or `--` and a command."""
    if command in ([], ["--"], ["-m"]):
        raise UsageError("nothing to run: give a script, -m and a module, or -- and a command")
    first = command[0]
    if first == "--":
        if not _is_command(command[1]):
            reason = "it is not executable" if os.path.exists(command[1]) else "no such command"
            hint = "; for a script, leave out the --" if command[1].endswith(".py") else ""
            raise UsageError(f"cannot run {command[1]}: {reason}{hint}")
        return command[1:]
    if first not in ("-m", "-") and not os.access(first, os.R_OK):
        reason = "Permission denied" if os.path.exists(first) else "no such file"
        hint = f"; for a command, write `firstfault run -- {first} ...`" if _is_command(first) else ""
        raise UsageError(f"cannot open the script {first}: {reason}{hint}")
    return [sys.executable, *_interpreter_options(), *command]


def _is_command(name: str) -> bool:
    import shutil  # slow to import, and a script that exists does not need it

    return shutil.which(name) is not None


def _interpreter_options() -> list[str]:
    """Return the options of `python -u -m firstfault run ...`, less those that would keep us out of the program."""
    before = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if before[-2:] != ["-m", "firstfault"]:
        return []
    return [option for option in before[:-2] if option not in ("-I", "-E", "-S")]


def _exec_unwatched(argv: list[str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        raise UsageError(f"cannot run {argv[0]}: {error.strerror}") from None
