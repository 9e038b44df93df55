"""The manual hangs together, and its Python is real."""

import doctest
import importlib
import os
import re
from urllib.parse import unquote

import pytest
from pages import PAGES, ROOT, anchors, blocks, links

from firstfault._cli import commands, main


def test_every_link_and_anchor_resolves():
    broken, checked = [], 0
    for page in PAGES:
        for link in (unquote(each) for each in links(page) if not each.startswith("https://")):
            file, _, anchor = link.partition("#")
            target = os.path.normpath(os.path.join(os.path.dirname(page), file)) if file else page
            checked += 1
            if not (ROOT / target).exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {link}")
    assert broken == [] and checked > 100


def test_the_readme_leads_to_every_page():
    manual = (ROOT / "README.md").read_text(encoding="utf-8").partition("\n## Manual\n")[2]
    assert sorted(re.findall(r"\]\((docs/[^)#]*)\)", manual)) == PAGES[1:]


def test_every_command_and_option_is_in_the_manual():
    manual = "".join((ROOT / page).read_text(encoding="utf-8") for page in PAGES)
    reference = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    for name in main.public_modules(commands):
        assert re.search(rf"^\| \[?`{name}\b", reference, re.MULTILINE), name
        parser = main.Parser("")
        importlib.import_module(f"firstfault._cli.commands.{name}").add_arguments(parser)
        options = set(re.findall(r"--[a-z-]+", parser.format_help()))
        assert [each for each in options if not re.search(rf"{each}(?![\w-])", manual)] == []


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_compiles_and_sessions_give_what_they_show(page):
    texts = [block.content for block in blocks(page, "python") if not block.content.startswith("%")]
    for text in texts:
        if not text.startswith(">>>"):
            compile(text, page, "exec")
    session = doctest.DocTestParser().get_doctest("\n".join(each for each in texts if ">>>" in each), {}, page, page, 0)
    assert doctest.DocTestRunner().run(session).failed == 0
