"""Holds the wording of every finding and coded warning, and the page of each fault code."""

from __future__ import annotations

from firstfault._base.catalogue.message import Message, load

__all__ = ["Message", "page", "summary", "table", "titles"]


def titles() -> dict[str, str]:
    """Return every code, in order, with its title."""
    return {code: entry["title"] for code, entry in load("codes").items() if code != "families"}


def page(code: str) -> str | None:
    """Return the Markdown page of a code such as "FF0203", or None if there is no such code."""
    if code not in titles():
        return None
    entry = load("codes")[code]
    example = "    " + entry["example"].replace("\n", "\n    ")
    return f"# {code}: {entry['title']}\n\n{entry['meaning']}\n\n## Example\n\n{example}\n\n## Fix\n\n{entry['fix']}\n"


def summary(code: str) -> tuple[str, str, str] | None:
    """Return a code's title and the first paragraphs of its meaning and its fix, each as one line."""
    if code not in titles():
        return None
    entry = load("codes")[code]
    meaning, fix = (entry[part].partition("\n\n")[0].replace("\n", " ") for part in ("meaning", "fix"))
    return entry["title"], meaning, fix


def table() -> str:
    """Return the Markdown table of docs/codes.md."""
    families = load("codes")["families"]
    rows = "".join(f"| {code} | {families[code[:4]]} | {title} |\n" for code, title in titles().items())
    return f"| Code | Family | Meaning |\n|---|---|---|\n{rows}"
