"""Write share.html and share.json, a report that holds nothing of the data.

examples:
  firstfault share out --out to-send
  firstfault share out --who  # which client each pseudonym stands for
"""

import argparse

from firstfault._base.errors import UsageError
from firstfault._base.terminal import say
from firstfault._cli.commands.report import add_folders
from firstfault._cli.main import write_lines
from firstfault._report import loading
from firstfault._report.share import store
from firstfault._report.share.pseudonyms import Pseudonyms, key_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `share`."""
    add_folders(parser)
    add = parser.add_argument
    add("--out", metavar="DIR", help="where to write the two files (default: the run folder)")
    add("--strict", action="store_true", help="also hide steps and the names of modules and tensors, and round times")
    about = "write nothing, and print the pseudonyms of these clients, or of all that the run folder names"
    add("--who", metavar="CLIENT", nargs="*", help=about)


def run(arguments: argparse.Namespace) -> int:
    """Write the two files and tell the owner what to check, or only print the pseudonyms."""
    pseudonyms = Pseudonyms()
    if arguments.who:
        return _print_pseudonyms({name: pseudonyms.of(name) for name in arguments.who})
    if arguments.out == "":
        raise UsageError("the name of the folder for --out is empty")
    first = arguments.folders[0]
    kept = store.of_private_run(first) if len(arguments.folders) == 1 else None
    if kept and arguments.who is not None:
        raise UsageError("a private run keeps no client's name, so give the names after --who")
    if kept:
        shared = store.tightened(kept, strict=arguments.strict)
    else:
        loaded, damage = loading.salvage(*arguments.folders)
        if damage and not loaded["fault"]:
            raise UsageError(damage[0])
        if damage:
            say(f"warning: {damage[0]}")
        shared = store.build(loaded, pseudonyms, strict=arguments.strict)
    if arguments.who is not None:
        return _print_pseudonyms(pseudonyms.given)
    out = arguments.out or first
    store.write(shared, out)
    lines = store.advice(out, [*arguments.folders, *(["--out", out] if arguments.out else [])], private=bool(kept))
    if pseudonyms.given:
        lines.append(f"Clients have pseudonyms, which `firstfault share --who` lists. Never send the key, {key_path()}")
    write_lines(lines)
    return 0


def _print_pseudonyms(pseudonyms: dict[str, str]) -> int:
    write_lines(sorted(f"{pseudonym}  {name}" for name, pseudonym in pseudonyms.items()) or ["this run has no clients"])
    return 0
