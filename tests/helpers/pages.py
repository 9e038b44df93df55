"""Reads the README and the manual as a Markdown viewer does."""

import re
from collections import Counter
from functools import cache

from markdown_it import MarkdownIt
from paths import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def blocks(page, *languages):
    return [token for token in tokens(page) if token.type == "fence" and token.info in languages]


def links(page):
    parts = [part for token in tokens(page) for part in (token, *(token.children or ()))]
    found = [part.attrs.get("href") or part.attrs["src"] for part in parts if part.type in ("link_open", "image")]
    html = "".join(part.content for part in parts if part.type in ("html_block", "html_inline"))
    return found + re.findall(r'(?:src|href)="([^"]*)"', html)


def anchors(page):
    """As GitHub spells them."""
    seen, found = Counter(), set()
    for before, token in zip(tokens(page), tokens(page)[1:], strict=False):
        if before.type == "heading_open":
            title = "".join(part.content for part in token.children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


def commands(text):
    """The lines of a shell block, less their comments."""
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.replace("\\\n", " ").splitlines())
    return [line for line in lines if line]
