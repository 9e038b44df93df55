"""Whatever names, paths and source lines contain, no format obeys it."""

import pytest
from markdown_it import MarkdownIt
from support import firstfault, run

from firstfault._report.formats import html, markdown, text

pytestmark = pytest.mark.slow
MARKUP = (
    "\"'></title></pre></svg><img src=planted.png onerror=document.title='ran'><script>document.title='ran'</script>"
    "\n````\n# [link](planted.png) ![](planted.png) {{ 7 * 7 }}\x1b[2J\x1b]0;x\x07\r\u202e\u2066\ud800"
)
# Only firstfault chooses these.
OURS = ("verdict", "kind", "code", "confidence", "phase", "state", "stage", "status", "outcome", "policy", "server")
NAMES = ("skips", "crash", "hang", "deployment", "divergence", "rounds", "error")


def planted(value, key=None):
    """The report with markup after every text, and in the names of layers, loop variables and packages."""
    if isinstance(value, dict):
        named = MARKUP * (key in ("layers", "context", "versions"))
        return {name + named: planted(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [planted(item, key) for item in value]
    return value + MARKUP if isinstance(value, str) and key not in OURS and value not in ("nan", "inf") else value


def elements(tab):
    return tab.each("*", "[e.tagName, ...e.getAttributeNames()].join()")


@pytest.mark.parametrize("name", NAMES)
def test_in_a_browser_even_without_the_policy(runs, browse, name):
    harmless = set(elements(browse(html.render(runs[name]))))
    tab = browse(html.render(planted(runs[name])), policy=False)
    assert set(elements(tab)) <= harmless | {"CODE"}
    assert (len(tab.requests()), tab.value("document.title") == "ran") == (1, False)
    shown = tab.value("document.documentElement.textContent")
    assert "<img src=planted.png" in shown and r"\u202e\u2066\ud800" in shown and "{{ 7 * 7 }}" in shown
    assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize("policy", [False, True])
def test_markup_would_be_noticed_and_the_policy_would_stop_it(runs, browse, policy):
    page = html.render(runs["healthy"]).replace("<main>", "<main>" + MARKUP.partition("\n")[0])
    tab = browse(page, policy=policy)
    blocked = [failure for failure in tab.heard("Network.loadingFailed") if failure.get("blockedReason") == "csp"]
    assert (tab.value("document.title") == "ran") != policy
    assert (len(tab.requests()) - len(blocked) > 1) != policy


def test_in_a_notebook(runs, browse):
    report = planted(runs["nan"])
    tab = browse(f"<title>notebook</title>{html.card(report)}")
    assert (tab.each("img, script, style, a"), tab.value("document.title")) == ([], "notebook")
    assert tab.each("iframe", "e.srcdoc") == [html.render(report)] and tab.each("iframe", "e.sandbox.length") == [0]
    assert not any("planted" in url for url in tab.requests())


@pytest.mark.parametrize("name", NAMES)
def test_in_markdown_it_is_all_inside_code_blocks(runs, name):
    tokens = MarkdownIt().parse(markdown.render(planted(runs[name])))
    assert {token.type for token in tokens if "planted" in token.content} == {"fence"}
    assert all(token.content.replace("\n", "").isprintable() for token in tokens)


def test_backticks_cannot_close_a_block(runs):
    report = runs["nan"]
    report["fault"]["cause"] = "`" * 5000 + " ``` planted"
    report["run"]["command"] = ["```"]
    blocks = [token for token in MarkdownIt().parse(markdown.render(report)) if token.type == "fence"]
    assert all(block.markup not in block.content for block in blocks)


@pytest.mark.parametrize("name", NAMES)
def test_in_a_terminal(runs, name):
    report = planted(runs[name])
    shown = text.render(report)
    assert shown.replace("\n", "").isprintable() and not any(line.startswith("`") for line in shown.splitlines())


def test_from_a_real_program_to_every_format(tmp_path):
    path = tmp_path / "<i>\x1b[2J\u202e.py"
    path.write_text("import ctypes\nctypes.string_at(0)  # <script> \x1b]0;x\x07 \u202e\n")
    outputs = [run(path, cwd=tmp_path, args=["<script>\x1b[2J"]).stderr]
    outputs += [firstfault("report", "out", "--format", form, cwd=tmp_path).stdout for form in ("markdown", "html")]
    for output in outputs:
        assert output.replace("\n", "").isprintable() and r"\x1b]0;x\x07 \u202e" in output
    assert "<script>" not in outputs[-1] and "&lt;i&gt;" in outputs[-1]
