"""The HTML report of each sort of run, as Chromium shows it."""

import re
from typing import get_args

import pytest
from support import firstfault, run

from firstfault._base import catalogue
from firstfault._base.findings import Kind
from firstfault._report.formats import _plain, html

pytestmark = pytest.mark.slow
OPENINGS = {
    "nan": ("divided zero by zero", "after 30 training steps. The run was stopped before the model was damaged"),
    "divergence": ("became unstable", "It began after 60 training steps"),
    "skips": ("divided zero by zero", "left out the bad work, and the run went on until a later fault"),
    "warned": ("divided zero by zero", "Do not rely on a model that this run saved"),
    "private": ("divided zero by zero", "Ask the program's author"),
    "crash": ("crashed", "That ended the run"),
    "hang": ("got stuck", "no progress"),
    "deployment": ("square root of a negative", "in round 2, with the participant named"),
    "rounds": ("No fault was found", "8 rounds"),
    "healthy": ("No fault was found", "watched 40 steps"),
    "unwatched": ("No training was seen", "cannot say whether all is well"),
    "error": ("The program failed", "raised KeyError"),
    "killed": ("was killed", "time limit"),
}
# For each text, the ratio of its lightness to that of what lies behind it.
CONTRASTS = """(() => {
  const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(c => ((c / 255 + .055) / 1.055) ** 2.4)
    .reduce((sum, c, i) => sum + c * [.2126, .7152, .0722][i], .05);
  const behind = e => (c => c.startsWith('rgba') ? behind(e.parentElement) : c)(getComputedStyle(e).backgroundColor);
  return [...document.querySelectorAll('main *')]
    .filter(e => [...e.childNodes].some(n => n.nodeType == 3 && n.data.trim()))
    .map(e => light(getComputedStyle(e)[e instanceof SVGElement ? 'fill' : 'color']) / light(behind(e)))
    .map(ratio => Math.max(ratio, 1 / ratio));
})()"""


@pytest.mark.parametrize("name", OPENINGS)
def test_it_opens_in_plain_words_and_fits_a_phone_and_asks_for_nothing(runs, browse, name):
    tab = browse(html.render(runs[name]), width=340)
    headline, words = OPENINGS[name]
    assert headline in tab.each("h1")[0] and words in tab.each("header")[0]
    assert tab.each("header h2") == ["What happened", "What to do"]
    assert not re.search(r"\bNone\b", tab.value("document.body.innerText"))
    assert tab.value("document.documentElement.scrollWidth") == 340
    assert (len(tab.requests()), tab.complaints()) == (1, [])


def test_every_kind_and_code_has_plain_words():
    assert len({_plain.plain("FF9999", kind) for kind in (*get_args(Kind), None)}) == len(get_args(Kind)) + 1
    assert [key for key in _plain._CODES if not any(code.startswith(key) for code in catalogue.titles())] == []
    words = " ".join(
        text for code in catalogue.titles() for kind in get_args(Kind) for text in _plain.plain(code, kind)
    )
    assert not re.findall(r"tensor|gradient|optimizer|softmax|float\d|SIG[A-Z]", words)


@pytest.mark.parametrize(
    ("scheme", "media", "dark"), [("light", "screen", False), ("dark", "screen", True), ("dark", "print", False)]
)
def test_all_text_can_be_read_in_light_in_dark_and_on_paper(runs, browse, scheme, media, dark):
    everything = {**runs["skips"], "federation": runs["rounds"]["federation"], "history": runs["divergence"]["history"]}
    tab = browse(html.render(everything), scheme=scheme, media=media)
    assert (tab.value("getComputedStyle(document.body).backgroundColor") != "rgb(255, 255, 255)") == dark
    contrasts = tab.value(CONTRASTS)
    assert len(contrasts) > 100 and min(contrasts) >= 4.5


def test_the_marked_source_and_the_path(runs, browse):
    tab = browse(html.render(runs["nan"]))
    assert tab.each(".source mark") == ["x / x.sum(1, keepdim=True)"]
    assert (tab.each(".path .bad b"), tab.each(".path .warn b")) == (["div"], ["loss"])
    assert any(command.startswith("firstfault replay") for command in tab.each("#fault code"))


def test_a_crash_has_one_stack_from_native_code_to_python(runs, browse):
    tab = browse(html.render(runs["crash"]))
    languages = tab.each(".stack small")
    assert languages[0] == "native" and languages[-1] == "Python"
    assert tab.each(".stack li span")[-2:] == ["train.py:3", "train.py:4"]


def test_folded_stacks_are_printed(runs, browse):
    hang = runs["hang"]
    hang["fault"]["processes"] *= 2
    heights = [
        browse(html.render(hang), media=media).each("details", "e.offsetHeight") for media in ("screen", "print")
    ]
    assert heights[1][0] > heights[0][0] * 1.5


def test_what_was_not_watched_is_in_the_opening_too(runs, browse):
    report = runs["healthy"]
    report["coverage"]["unwatched"] = ["a library (there is no integration for it)"]
    tab = browse(html.render(report))
    assert "was not watched" in tab.each("header")[0] and tab.each("#coverage li") == report["coverage"]["unwatched"]


def test_a_fault_leaves_its_page_and_a_healthy_run_never_loads_the_library(tmp_path):
    crashed = run("import ctypes; ctypes.string_at(0)", cwd=tmp_path)
    assert crashed.stderr.endswith("firstfault: the report as a page: out/attempt-1/report.html\n")
    rendered = firstfault("report", "out", "--format", "html", cwd=tmp_path).stdout
    assert (tmp_path / "out/attempt-1/report.html").read_text() == rendered
    healthy = run("import numpy", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "firstfault._cli.launcher" in healthy.stderr and "jinja2" not in healthy.stderr
    assert not (tmp_path / "out/attempt-2/report.html").exists()


def test_a_page_that_cannot_be_written_does_not_change_the_status(tmp_path):
    result = run("import ctypes, os; os.mkdir('out/attempt-1/report.html'); ctypes.string_at(0)", cwd=tmp_path)
    assert result.status == 3 and "cannot write report.html" in result.stderr
