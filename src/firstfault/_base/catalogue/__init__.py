"""Holds the wording of every finding and coded warning, and the page of each fault code."""

from __future__ import annotations

from pathlib import Path

from firstfault._base.catalogue.message import Message

__all__ = ["Message", "page", "titles"]


def _paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("FF*.md"))}


def page(code: str) -> str | None:
    """The page of a code such as "FF0203", or None if there is no such code."""
    path = _paths().get(code)
    return path.read_text(encoding="utf-8") if path else None


def titles() -> dict[str, str]:
    """Every code, in order, with its title."""
    return {
        code: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix(f"# {code}: ")
        for code, path in _paths().items()
    }
