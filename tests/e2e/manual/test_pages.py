"""The manual hangs together, and its Python is real."""

import doctest
import importlib
import os
import re
import sys
import types
from urllib.parse import unquote

import numpy as np
import pytest
from pages import PAGES, ROOT, anchors, blocks, links

import firstfault
from firstfault._cli import commands, main
from firstfault._runtime import watching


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


def test_the_adapter_of_the_guide_works(tmp_path, monkeypatch):
    tiny = types.ModuleType("tiny")
    tiny.update = original = lambda weights, gradients: weights - gradients
    (tmp_path / "tiny_adapter.py").write_text(blocks("docs/extending.md", "python")[0].content)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "tiny", tiny)
    monkeypatch.setitem(integrations.ADAPTERS, "tiny", "tiny_adapter")
    monkeypatch.setattr(watching, "FRAMEWORKS", ("tiny",))

    def train(*gradients):
        with firstfault.watch(out=tmp_path / "out") as watch:
            for gradient in gradients:
                tiny.update(np.ones(3), gradient)
        return watch.report

    healthy = train(1.0, 2.0)
    assert (healthy["verdict"], healthy["coverage"]["steps"], tiny.update) == ("healthy", 2, original)
    with pytest.raises(firstfault.Fault) as caught:
        train(1.0, 2.0, np.nan)
    fault = caught.value.report["fault"]
    assert (fault["code"], fault["step"], fault["location"]["function"]) == ("FF0403", 2, "train")
