"""Load every sample, and list those that crash, hang, raise, hold non-finite values or break collation.

examples:
  firstfault sweep train.py --epochs 3  # the data that this program builds
  firstfault sweep data:train_set       # writes quarantine.txt
  firstfault sweep data.py:read_scene --files scenes/
  firstfault run --quarantine quarantine.txt train.py
"""

import contextlib
import glob
import os
import re
import signal
import sys
from argparse import REMAINDER, SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator

from firstfault._base import encoding
from firstfault._base.errors import FAULT_STATUS, USAGE_STATUS, UsageError
from firstfault._base.settings import parse_size
from firstfault._base.terminal import write_stdout
from firstfault._cli.commands.run import argv_of
from firstfault._cli.main import within

DEFAULT_OUT = "quarantine.txt"
_PASSED_ON = ("check", "collate", "allow", "limit", "workers", "retries", "timeout")


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.usage = (
        "%(prog)s [OPTIONS] (script.py | -m module | -- command) [ARGS]\n"
        "       %(prog)s (module:dataset | file.py:function) [OPTIONS]\n"
        "       %(prog)s --merge FILE... [--out FILE]"
    )
    add = parser.add_argument
    add("--like", metavar="FILE", help="a fault's quarantine file: sweep its dataset, with its limits too")
    add("--files", nargs="+", metavar="PATH", default=[], help="sweep these files, folders or quoted patterns")
    add("--files-from", metavar="LIST", help="sweep the files that this one lists, one to a line")
    add("--check", metavar="module:function", help="your own rule: it gets a sample, and returns False or raises")
    add("--collate", metavar="module:function", help="the collate function, for a dataset that is named")
    about = "accept such values, or samples of any shape; or let the program write its files"
    add("--allow", choices=["nan", "inf", "shape", "writes"], action="append", default=[], help=about)
    about = "the most records to read of a stream (default: %(default)s)"
    add("--limit", metavar="N", type=within(int, 1, 1e15), default=1_000_000, help=about)
    add("--out", metavar="FILE", help=f"the quarantine file (default: {DEFAULT_OUT})")
    add("--format", choices=["text", "json"], default="text", help="of the results (default: text)")
    add("--workers", metavar="N", type=within(int, 1, 4096), help="on each machine (default: one for each processor)")
    add("--timeout", metavar="SECONDS", type=within(float, 0.01, 1e6), default=60.0, help="per sample (default: 60)")
    add("--retries", metavar="N", type=within(int, 0, 1000), default=3, help="of a sample that fails (default: 3)")
    add("--memory-limit", metavar="SIZE", default="0", help="the most that a worker may add to the dataset's memory")
    add("--restart", action="store_true", help="start over instead of resuming an unfinished sweep")
    add("--keep-going", action="store_true", help="go on even if all of the first 100 samples fail")
    add("--shard", metavar="I/N", type=_shard, help="sweep only part I of N, counted from 0")
    add("--merge", nargs="+", metavar="FILE", help="join the results of shards into one quarantine file")
    add("--ray", metavar="ADDRESS", help="sweep on this Ray cluster: auto, HOST:PORT, or local for a new one")
    add("-m", dest="module", nargs=REMAINDER, help="run a module, as `python -m` does")
    add("program", nargs=REMAINDER, help=SUPPRESS)
    parser.set_defaults(parse=parser.parse_args)


def run(arguments: Namespace) -> int:
    """Sweep the dataset or merge the shards, print the results, and return the exit status."""
    from firstfault._diagnosis.quarantine import listing as listings
    from firstfault._tools.sweep import job, render
    from firstfault._tools.sweep.cluster import Cluster
    from firstfault._tools.sweep.local import Local
    from firstfault._tools.sweep.program import Program
    from firstfault._tools.sweep.request import Request

    target, program = _target_or_program(arguments)
    if bool(arguments.merge) == bool(target or program):
        arguments.refuse("give either a dataset, before any --files, or a program, or --merge")
    argv, is_filtered = argv_of(program) if program else [], True
    path = DEFAULT_OUT if arguments.out is None else arguments.out
    if not os.path.basename(path):
        arguments.refuse("--out must name a file")
    if arguments.shard:
        stem, extension = os.path.splitext(path)
        path = f"{stem}.shard-{arguments.shard[0]}-of-{arguments.shard[1]}{extension}"
    output = job.Output(os.path.abspath(path))  # the dataset's module may change the working directory
    with contextlib.ExitStack() as stack:
        stack.enter_context(output.claimed())
        if arguments.merge:
            listing = job.merge(arguments.merge, output)
        else:
            request = Request(target, _files(arguments), **{name: getattr(arguments, name) for name in _PASSED_ON})
            request.memory_limit, request.program = parse_size(arguments.memory_limit), program
            request.like = None if arguments.like is None else listings.read_whole(arguments.like)
            stack.enter_context(_stdout_to_stderr())
            cluster = arguments.ray and stack.enter_context(contextlib.closing(Cluster(request, arguments.ray)))
            if program:
                signal.signal(signal.SIGTERM, signal.default_int_handler)  # the program must be ended too
            running = stack.enter_context(contextlib.closing(Program(request, argv))) if program else None
            sweeper = cluster or running or Local(request)
            is_filtered = getattr(sweeper, "is_filtered", True)
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's warning: save, and stop
            shard = arguments.shard or (0, 1)
            listing = job.sweep(sweeper, request, output, shard, arguments.restart, arguments.keep_going)
    is_json = arguments.format == "json"
    write_stdout(render.as_json(listing, path) if is_json else render.as_text(listing, path, program, is_filtered))
    has_failures = any(entry.kind != "manual" for entry in listing.entries.values())
    return FAULT_STATUS if has_failures else USAGE_STATUS if listing.unread else 0


def _target_or_program(arguments: Namespace) -> tuple[str, list[str]]:
    """Return the dataset's name or the program's command. What follows a name is more of our own options."""
    words = arguments.program if arguments.module is None else ["-m", *arguments.module, *arguments.program]
    if not words:
        return "", []
    if words[0] in ("-m", "--") or os.path.isfile(words[0]) or words[0].endswith(".py"):
        if arguments.files or arguments.files_from or arguments.ray or arguments.collate:
            arguments.refuse("--files, --collate and --ray need a dataset or a function, as module:name")
        return "", words
    arguments.parse(words[1:], arguments)
    if more := arguments.program or arguments.module:
        arguments.refuse(f"unrecognized arguments: {' '.join(more)}")
    return words[0], []


def _files(arguments: Namespace) -> list[str] | None:
    if not arguments.files and arguments.files_from is None:
        return None
    paths = [] if arguments.files_from is None else _listed(arguments.files_from)
    for given in arguments.files:
        pattern = os.path.join(glob.escape(given), "**") if os.path.isdir(given) else given
        found = [given] if os.path.isfile(given) else glob.glob(pattern, recursive=True)
        if not (found := [path for path in found if not os.path.isdir(path)]):
            raise UsageError(f"no file matches {given}")
        paths += found
    if not paths:
        raise UsageError(f"{arguments.files_from} lists no files")
    distinct = {os.path.abspath(path): path for path in paths}
    return [distinct[whole] for whole in sorted(distinct)]


def _listed(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            content = file.read()
        text = content.decode(encoding.detect(content[:4096]), "surrogateescape")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    lines = [line for line in re.split(r"[\r\n\0]", text) if line.strip()]
    return [line if line == line.strip() or os.path.lexists(line) else line.strip() for line in lines]


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep what the dataset prints out of our results."""
    if sys.stdout is None or sys.stderr is None:
        yield
        return
    stream, saved = sys.stdout, os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout = stream
        with contextlib.suppress(OSError):
            stream.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ArgumentTypeError("give I/N, with I from 0 to N-1")
    return int(match[1]), int(match[2])
