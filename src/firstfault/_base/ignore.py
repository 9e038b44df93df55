"""Matches a fault against the rules of `--ignore` and `--fail-on`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from firstfault._base.findings import Frame


def matching_rule(rules: list[str], code: str, location: Frame | None, names: Iterable[str | None] = ()) -> str | None:
    """Return the first rule that names this code, this location or one of these modules and tensors."""
    known = [name for name in names if name]
    for rule in rules:
        if _is_code(rule, code) or (location and _is_place(rule, location)) or any(_is_name(rule, n) for n in known):
            return rule
    return None


def _is_code(rule: str, code: str) -> bool:
    return rule[:2].upper() == "FF" and fnmatchcase(code, rule.upper())


def _is_place(rule: str, location: Frame) -> bool:
    pattern = rule
    if match := re.fullmatch(r"(.+):(\d+)", rule):
        pattern = match[1]
        if int(match[2]) != location.line:
            return False
    elif "/" not in rule and not rule.endswith(".py"):
        return False  # `model*` means a module, not every file in a folder of that name
    file = os.path.abspath(location.file)
    pattern = os.path.normpath(pattern) + ("/*" if pattern.endswith("/") else "")
    if pattern.startswith("../"):
        pattern = os.path.abspath(pattern)
    if "/" not in pattern:
        return _same(os.path.basename(file), pattern)
    return _same(file, pattern) or file.endswith(f"/{pattern}") or fnmatchcase(file, f"*/{pattern}")


def _is_name(rule: str, name: str) -> bool:
    """Return whether the rule matches the name, or the name of a module that holds it."""
    return _same(name, rule) or name.startswith(f"{rule}.") or fnmatchcase(name, f"{rule}.*")


def _same(text: str, pattern: str) -> bool:
    return text == pattern or fnmatchcase(text, pattern)
