"""Holds what the user asked for, in options and pyproject.toml, and passes it to the watched processes."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys

from firstfault._base.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

POLICIES = ("auto", "stop", "warn", "skip")
POLICY = "auto"
MAX_SKIPS = 10
CAPSULE_LIMIT = "2GB"


class Settings:
    """Holds the validated options of a run or a `watch` block."""

    def __init__(
        self,
        policy: str = POLICY,
        max_skips: int = MAX_SKIPS,
        ignore: Iterable[str] = (),
        capsule_limit: int | str = CAPSULE_LIMIT,
        inspect_step: int | None = None,
        quarantine: Iterable[str] = (),
        trap: bool = False,
        hang_after: float | None = None,
        private: bool = False,
        strict: bool = False,
        fail_on: Iterable[str] = (),
        options: Iterable[str] = (),
        run_folder: str = "",
    ) -> None:
        if policy not in POLICIES:
            raise UsageError(f"on_fault must be auto, stop, warn or skip, not {policy!r}")
        self.policy = policy
        self.max_skips = _count(max_skips, "the limit on skips")
        self.ignore = _rules(ignore, "a rule to ignore")
        self.fail_on = _rules(fail_on, "a rule to fail on")
        self.capsule_limit = parse_size(str(capsule_limit))
        self.inspect_step = None if inspect_step is None else _count(inspect_step, "the step to inspect")
        self.quarantine = list(quarantine)
        self.options = list(options)  # those given to `run`, other than --quarantine
        self.run_folder = run_folder  # the one that the user is told of
        self.trap = trap
        if hang_after is not None and not 0 < hang_after < float("inf"):
            raise UsageError(f"--hang-after must be a number of seconds above 0, not {hang_after:g}")
        self.hang_after = hang_after
        if strict and not private:
            raise UsageError("strict is an option of a private run, and of `firstfault share`")
        self.private, self.strict = private, strict
        self.capsule_limit = 0 if private else self.capsule_limit

    def inherit(self, outer: Settings | None = None) -> None:
        """Become private if the run or the block around this one is private."""
        with contextlib.suppress(KeyError, TypeError, ValueError):
            outer = outer or self.decode(os.environ["FIRSTFAULT_SETTINGS"])
        if outer and outer.private:
            self.private, self.strict, self.capsule_limit = True, self.strict or outer.strict, 0

    def encode(self) -> str:
        """Return the settings as text, for the environment of the watched processes."""
        return json.dumps(vars(self))

    @classmethod
    def decode(cls, text: str) -> Settings:
        """Read what `encode` returned."""
        return cls(**json.loads(text))


def disabled() -> bool:
    """Return whether `FIRSTFAULT_DISABLE` has turned firstfault off."""
    return os.environ.get("FIRSTFAULT_DISABLE", "") not in ("", "0")


def parse_size(text: str) -> int:
    """Convert a size such as 500MB or 2GiB to bytes."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a size such as 500MB or 2GiB")
    number, prefix, binary = match.groups()
    unit: int = (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    return round(float(number) * unit)


def project_rules(*folders: str) -> list[str]:
    """Return the ignore rules in the pyproject.toml nearest to the first of these folders that has any."""
    for folder in folders:
        path = _nearest_pyproject(os.path.abspath(folder))
        if path and (rules := _rules_in(path)):
            return rules
    return []


def _rules(rules: Iterable[str], what: str) -> list[str]:
    distinct = list(dict.fromkeys(rules))
    if not all(isinstance(rule, str) and rule.strip() for rule in distinct):
        raise UsageError(f"{what} must be a code, a location or a name")
    return distinct


def _count(value: int, what: str) -> int:
    if not isinstance(value, int) or value < 0:
        raise UsageError(f"{what} must be a whole number of 0 or more, not {value!r}")
    return value


def _nearest_pyproject(folder: str) -> str | None:
    while not os.path.isfile(path := os.path.join(folder, "pyproject.toml")):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return path


def _rules_in(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            content = file.read()
        # A file that does not address us is not ours to complain about, or to spend start-up time on.
        if b"firstfault" not in content:
            return []
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool")
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    table = tools.get("firstfault", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise UsageError(f"{path}: tool.firstfault must be a table")
    if unknown := sorted(set(table) - {"ignore"}):
        raise UsageError(f"{path}: [tool.firstfault] has no setting {unknown[0]!r}, only 'ignore'")
    rules = table.get("ignore", [])
    if not isinstance(rules, list) or not all(isinstance(rule, str) for rule in rules):
        raise UsageError(f"{path}: ignore in [tool.firstfault] must be a list of strings")
    return rules
