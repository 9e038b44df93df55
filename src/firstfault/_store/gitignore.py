"""Keeps the files of a run out of git, without hiding the user's own files beside them."""

import contextlib
import os
import re

NAME = ".gitignore"
_REPORT_RULE = "/report.json"
# The program may write its results into the run folder too, so this names only our own files.
_RUN_RULES = f"# Written by firstfault: its report holds values from the data.\n/{NAME}\n{_REPORT_RULE}\n"


def ignore_everything(folder: str) -> None:
    """Make git ignore a folder that holds only our files."""
    with contextlib.suppress(OSError):
        _create(os.path.join(folder, NAME), "*\n")


def ignore_report(run_folder: str) -> None:
    """Make git ignore the report.json of a run folder.

    The .gitignore at the top of a repository is the user's even before it exists. In place of changing a file that
    the user commits, the rule goes into the repository's own list of exclusions.
    """
    path = os.path.join(run_folder, NAME)
    with contextlib.suppress(OSError):
        if not os.path.lexists(path) and not os.path.lexists(os.path.join(run_folder, ".git")):
            _create(path, _RUN_RULES)
        elif _REPORT_RULE not in _lines(path):
            _append(*(_repository_rule(run_folder) or (path, _REPORT_RULE)))


def remove_own(run_folder: str) -> None:
    """Delete the .gitignore that `ignore_report` made, unless someone has edited it."""
    path = os.path.join(run_folder, NAME)
    with contextlib.suppress(OSError):
        if _lines(path) == _RUN_RULES.splitlines():
            os.unlink(path)


def _repository_rule(run_folder: str) -> tuple[str, str] | None:
    """Return the exclusion file of the enclosing repository, and the rule for the report there."""
    import subprocess

    command = ["git", "rev-parse", "--show-prefix", "--git-path", "info/exclude"]
    try:
        answer = subprocess.run(command, cwd=run_folder, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        prefix, file = os.fsdecode(answer.stdout).splitlines()
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None
    return os.path.join(run_folder, file), "/" + re.sub(r"([\\*?\[])", r"\\\1", prefix) + _REPORT_RULE[1:]


def _create(path: str, text: str) -> None:
    with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)


def _lines(path: str) -> list[str]:
    if not os.path.isfile(path):
        return []
    with open(path, "rb") as file:
        return os.fsdecode(file.read()).splitlines()


def _append(path: str, rule: str) -> None:
    if rule not in _lines(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab") as file:
            file.write(os.fsencode(f"\n# Added by firstfault: its report holds values from the data.\n{rule}\n"))
