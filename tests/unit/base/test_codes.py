import re
import subprocess
import sys

import pytest
from paths import ROOT

from firstfault._base import catalogue


def explain(*arguments):
    return subprocess.run([sys.executable, "-m", "firstfault", "explain", *arguments], capture_output=True, text=True)


def test_every_code_in_the_sources_has_a_page_and_no_page_is_unused():
    sources = [*ROOT.glob("engine/src/**/*.cpp"), *ROOT.glob("bindings/**/*.cpp"), *ROOT.glob("src/**/*.py")]
    used = {code for path in sources for code in re.findall(r"\bFF\d{4}\b", path.read_text(encoding="utf-8"))}
    assert used == set(catalogue.titles())


def test_the_table_has_a_row_for_each_page():
    table = (ROOT / "docs" / "codes.md").read_text(encoding="utf-8")
    rows = re.findall(
        r"^\| \[(FF\d{4})\]\(\.\./src/firstfault/_base/catalogue/\1\.md\) \| .+ \| (.+) \|$", table, re.MULTILINE
    )
    assert rows == list(catalogue.titles().items())


def test_pages_start_with_their_code_and_refer_to_real_codes():
    titles = catalogue.titles()
    for code, title in titles.items():
        page = catalogue.page(code)
        assert page.startswith(f"# {code}: {title}\n")
        assert set(re.findall(r"FF\d{4}", page)) <= set(titles)


@pytest.mark.parametrize("spelling", ["FF0203", "ff0203", "0203", "203"])
def test_explain_prints_the_page(spelling):
    result = explain(spelling)
    assert (result.returncode, result.stdout, result.stderr) == (0, catalogue.page("FF0203"), "")


def test_explain_alone_lists_every_code():
    assert [line.split()[0] for line in explain().stdout.splitlines()] == list(catalogue.titles())


@pytest.mark.parametrize("code", ["FF9999", "", "../cli", "\x1b[2J"])
def test_an_unknown_code_gets_one_plain_line(code):
    result = explain(code)
    assert (result.returncode, result.stdout) == (2, "")
    assert "there is no code" in result.stderr
    assert result.stderr.removesuffix("\n").isprintable()
