"""Renders a bug report that is ready to paste. All of the user's text is in code blocks, where nothing is markup."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from firstfault._base import VERSION
from firstfault._base.terminal import printable
from firstfault._report.formats import _crashes, _federation, text
from firstfault._report.formats import _wording as wording
from firstfault._report.formats._story import story

if TYPE_CHECKING:
    from collections.abc import Iterable

    from firstfault._report.model import Report

_LONGEST_BLOCK = 7000  # all the blocks together stay under the 65,536 characters that issue trackers accept
_LONGEST_LINE = 1500


def render(report: Report, colour: bool = False) -> str:
    """Return the Markdown."""
    words, fault, run = story(report).words, report["fault"], report["run"]
    parts = [f"## {words.headline}", words.meaning]
    if fault:
        frames = [
            f"{frame['function']} at {frame['place']}" + f", {frame['times']} times" * (frame["times"] > 1)
            for frame in _crashes.joined(fault)
        ]
        parts.append(_block(text.diagnostic(fault).splitlines()))
        parts += _folded("Stack, innermost first", frames if len(frames) > 1 else [])
        parts += _folded("Where each process stood", _crashes.all_stacks(fault["processes"]))
    if report["stopped_by"]:
        parts += _section("The fault that ended the run", text.diagnostic(report["stopped_by"]).splitlines())
    findings = "".join(text.diagnostic(entry, sort="finding") for entry in report["findings"])
    parts += _section("Findings", findings.splitlines())
    parts += _section("Next steps", wording.aligned(wording.next_commands(report)))
    parts += _section("Rounds", _federation.table(report["federation"]))
    parts += _section("Warnings", [text.warning(entry).rstrip() for entry in wording.other_warnings(report)])
    facts = [
        ("Command", wording.command(run)),
        ("Outcome", wording.summary(report)),
        ("On a fault", run["policy"]),
        *wording.facts(report),
        ("Reported by", f"firstfault {VERSION}"),
    ]
    parts += _section("The run", [f"{label + ':':13}{value}" for label, value in facts if value])
    return "\n\n".join(parts) + "\n"


def _section(title: str, lines: list[str]) -> list[str]:
    return [f"### {title}", _block(lines)] if lines else []


def _folded(title: str, lines: list[str]) -> list[str]:
    return [f"<details><summary>{title}</summary>", _block(lines), "</details>"] if lines else []


def _block(lines: Iterable[str]) -> str:
    """Return a code block whose fence is longer than any run of backticks inside, so none can close it early."""
    body = "\n".join(wording.clip(printable(line), _LONGEST_LINE) for line in lines).rstrip()
    body = wording.clip(re.sub("`{100,}", "`" * 97 + "...", body), _LONGEST_BLOCK)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}text\n{body}\n{fence}"
