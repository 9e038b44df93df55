"""Load every sample in isolation, and list those that crash, hang, raise or hold non-finite values.

examples:
  firstfault sweep data:train_set  # writes quarantine.txt
  firstfault sweep data.py:read_scene --files scenes/
  firstfault run --quarantine quarantine.txt train.py
"""

import contextlib
import glob
import os
import re
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator

from firstfault._base import encoding
from firstfault._base.errors import FAULT_STATUS, UsageError
from firstfault._base.settings import parse_size
from firstfault._base.terminal import write_stdout
from firstfault._cli.main import within

DEFAULT_OUT = "quarantine.txt"


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.usage = (
        "%(prog)s (module:dataset | file.py:function) [OPTIONS]\n       %(prog)s --merge FILE... [--out FILE]"
    )
    add = parser.add_argument
    add("target", nargs="?", help="a dataset, or a function that builds one; with --files, one that loads a file")
    add("--files", nargs="+", metavar="PATH", default=[], help="sweep these files, folders or quoted patterns")
    add("--files-from", metavar="LIST", help="sweep the files that this one lists, one to a line")
    add("--check", metavar="module:function", help="your own rule: it gets a sample, and returns False or raises")
    add("--allow", choices=["nan", "inf"], action="append", default=[], help="accept such values in a sample")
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


def run(arguments: Namespace) -> int:
    """Sweep the dataset or merge the shards, print the results, and return the exit status."""
    from firstfault._tools.sweep import job, render
    from firstfault._tools.sweep.cluster import Cluster
    from firstfault._tools.sweep.local import Local
    from firstfault._tools.sweep.request import Request

    if bool(arguments.merge) == bool(arguments.target):
        arguments.refuse("give either a dataset, before any --files, or --merge")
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
            chosen = {name: getattr(arguments, name) for name in ("check", "allow", "workers", "retries", "timeout")}
            limit = parse_size(arguments.memory_limit)
            request = Request(arguments.target, _files(arguments), memory_limit=limit, **chosen)
            stack.enter_context(_stdout_to_stderr())
            cluster = arguments.ray and stack.enter_context(contextlib.closing(Cluster(request, arguments.ray)))
            sweeper = cluster or Local(request)
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's warning: save, and stop
            shard = arguments.shard or (0, 1)
            listing = job.sweep(sweeper, request, output, shard, arguments.restart, arguments.keep_going)
    write_stdout((render.as_json if arguments.format == "json" else render.as_text)(listing, path))
    return FAULT_STATUS if any(entry.kind != "manual" for entry in listing.entries.values()) else 0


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
