"""Checks the catalogue against the sources that use it. Run this file as a script to update docs/codes.md."""

import ast
import functools
import math
import pickle
import re
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from firstfault._base import catalogue
from firstfault._base.catalogue import Message, message
from firstfault._base.findings import Finding
from firstfault._cli.main import main

ROOT = Path(__file__).parents[3]
DOCS = ROOT / "docs" / "codes.md"
FILES = sorted((ROOT / "src/firstfault/_base/catalogue/messages").glob("*.toml"))
ENTRIES = {
    f"{file.stem}.{name}": entry for file in FILES for name, entry in message.load(f"messages/{file.stem}").items()
}
FRAMEWORKS = ("torch", "jax", "tensorflow", "keras", "numpy")
PYTHON = {path: path.read_text(encoding="utf-8") for path in ROOT.glob("src/**/*.py")}
ENGINE = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("engine/src/**/*.cpp"))


def current_docs():
    return DOCS.read_text(encoding="utf-8").partition("| Code |")[0] + catalogue.table()


def wordings(key, field=None):
    """Yield the variants of each field of an entry, or of one field."""
    entry = ENTRIES[key]
    is_phrase = isinstance(entry, str) or "cause" not in entry
    for name, wording in {field: entry}.items() if is_phrase else entry.items():
        if field in (None, name):
            yield name, wording if isinstance(wording, dict) else {"default": wording}


def placeholders(key, field=None):
    """Yield (name, format, is always rendered) for each placeholder of an entry and of what it includes."""

    def walk(pieces, field, always):
        for _, name, spec, _ in pieces:
            if name and name.startswith("@"):
                included = name[1:] if "." in name else f"{key.partition('.')[0]}.{name[1:]}"
                yield f"@{included}", "", False
                yield from ((name, spec, always and sure) for name, spec, sure in placeholders(included, field))
            elif name is not None:
                yield name, spec, always and not spec.startswith("?")
                if spec.startswith(("?", "#")):
                    for branch in message.branches(spec[1:]):
                        yield from walk(branch, field, False)
                else:
                    yield from walk(message.parse(spec), field, always)

    for name, variants in wordings(key, field):
        for framework, template in variants.items():
            yield from walk(message.parse(template), name, framework == "default")


@functools.cache
def python_calls():
    """Return each `Message(...)` call in the package, with its file."""
    trees = {path: ast.parse(text) for path, text in PYTHON.items() if "catalogue" in text and "Message(" in text}
    calls = [(path, node) for path, tree in trees.items() for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [(path, call) for path, call in calls if getattr(call.func, "id", "") == "Message" and call.args]


def test_every_key_in_the_package_exists_and_gets_its_parameters():
    checked, wrong = 0, []
    for path, call in python_calls():
        choice = call.args[0]
        for node in (choice.body, choice.orelse) if isinstance(choice, ast.IfExp) else (choice,):
            if not isinstance(node, ast.Constant):
                continue
            checked += 1
            given = {keyword.arg for keyword in call.keywords}
            if node.value not in ENTRIES:
                wrong.append(f"{path.name}: no entry {node.value}")
            elif None not in given:
                needed = {name.partition(".")[0] for name, _, always in placeholders(node.value) if always}
                wrong += [f"{path.name}: {node.value} lacks {name}" for name in needed - given]
    assert checked
    assert wrong == []


def test_every_key_in_the_engine_exists_and_its_parameters_are_set():
    keys = set(re.findall(r'"((?:rules|state)\.\w+)"', ENGINE))
    assert len(keys) > 100
    assert keys - set(ENTRIES) == set()
    names = {name.partition(".")[0] for key in keys for name, _, _ in placeholders(key) if name[0] != "@"}
    assert names - set(re.findall(r'\{"(\w+)",', ENGINE)) == {"effect"}  # which callers add


def test_every_entry_is_used():
    sources = ENGINE + "".join(PYTHON.values())
    prefixes = tuple(re.findall(r'f"(\w+\.\w*)\{', sources))
    used = (set(re.findall(r"""["'](\w+\.\w+)["']""", sources)) & set(ENTRIES)) | {
        key for key in ENTRIES if key.startswith(prefixes)
    }
    used |= {name[1:] for key in used for name, _, _ in placeholders(key) if name[0] == "@"}
    assert set(ENTRIES) - used == set()


@pytest.mark.parametrize("topic", [file.stem for file in FILES])
def test_every_entry_renders_for_every_framework(topic):
    inner = Message.verbatim("FF0001", "cause", "fix")
    for key in (key for key in ENTRIES if key.startswith(f"{topic}.")):
        for field, variants in wordings(key):
            assert field in (None, "code", "cause", "fix"), key
            assert "default" in variants, key
            assert set(variants) <= {"default", *FRAMEWORKS}, key
        found = [(*name.partition("."), spec) for name, spec, _ in placeholders(key)]
        given = {name: 2 for name, *_ in found}
        given |= {name: [2] for name, _, _, spec in found if spec and not re.search(r"^[?#]|[\d{,%a-g]$|^\.", spec)}
        given |= {name: 2.0 for name, _, _, spec in found if spec.startswith(".")}
        given |= {name: inner for name, dot, _, _ in found if dot}
        for framework in FRAMEWORKS:
            worded = Message(key, **given).worded_for(framework)
            assert all(isinstance(text, str) for text in (worded.code, worded.cause, worded.fix)), key


def test_every_code_has_a_page_and_no_page_is_unused():
    sources = ENGINE + "".join([*PYTHON.values(), *(file.read_text(encoding="utf-8") for file in FILES)])
    assert set(re.findall(r"\bFF\d{4}\b", sources)) == set(catalogue.titles())


def test_the_families_that_the_engine_reads_from_keys_match_the_codes():
    families = {"FF01": ("domain", "pole", "division"), "FF0211": ("labels",), "FF0212": ("labels",)}
    families |= dict.fromkeys(("FF0201", "FF0202", "FF0204"), ("overflow",))
    for key in (key for key in ENTRIES if key.startswith("rules.") and "code" in dict(wordings(key))):
        code = Message(key, inner=Message.verbatim("FF0001", "", "")).code
        family = key.removeprefix("rules.").partition("_")[0]
        expected = families.get(code, families.get(code[:4]))
        assert family in expected if expected else family not in sum(families.values(), ()), key


@pytest.mark.parametrize("framework", FRAMEWORKS[1:])
def test_no_advice_of_the_rules_is_in_pytorchs_words(framework):
    inner = Message.verbatim("FF0001", "", "")
    for key in (key for key in ENTRIES if key.startswith("rules.") and "fix" in dict(wordings(key))):
        for flag in (True, False):
            given = {"op": "f", "inner": inner, "narrow": flag, "computed": flag, "dtype": "float16", "smallest": 1.0}
            fix = Message(key, **given).worded_for(framework).fix
            assert not re.search(r"torch|clamp\(|masked_fill|\.float\(|autocast|drop_last|\.backward", fix), key


def test_nested_messages_take_the_framework_of_the_outer_one():
    clip = Message("rules.clip_overflow", norm=3e20, dtype="float32", largest=3.4e38, zeroed=True).worded_for("jax")
    assert "firstfault.optax.clip_by_global_norm" in clip.fix
    skipping = Message("rules.skipping", count=1, scale=0.5, gradient=clip).worded_for("keras")
    assert skipping.cause.startswith("LossScaleOptimizer has skipped 1 step in a row")
    assert "firstfault.keras.clip_safely" in skipping.fix


def test_text_in_a_parameter_is_never_a_template():
    name = "{@limit} {0} }{ a|b \udce9"
    assert Message("rules.bad_batch", tensor=name, contents="NaN").cause == f"The input {name} already holds NaN."


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.25, "0.25"),
        (65504.0, "65,504"),
        (3.4028e38, "3.403e38"),
        (1e-8, "1e-8"),
        (-0.0, "0"),
        (1234567, "1,234,567"),
        (math.nan, "NaN"),
        (-math.inf, "-inf"),
        ([1, 0.5], "1, 0.5"),
    ],
)
def test_numbers(value, text):
    assert Message("rules.setting", name="x", value=value).cause == f"x={text}"


def test_a_finding_keeps_its_message_but_never_as_a_field():
    finding = Finding.of(Message("rules.bad_batch", tensor="secret", contents="NaN"), "nan", "observed")
    copy = pickle.loads(pickle.dumps(replace(finding, step=3)))
    assert (copy.code, copy.message.key, copy.message.parameters["tensor"]) == ("FF0501", "rules.bad_batch", "secret")
    assert not any(isinstance(value, Message) for value in asdict(copy).values())
    copy.cause = "Edited {by} hand."
    assert (copy.message.worded_for("jax").cause, copy.message.fix) == ("Edited {by} hand.", finding.fix)


def test_the_table_in_the_docs_is_current():
    assert DOCS.read_text(encoding="utf-8") == current_docs(), f"run: python {__file__}"


def test_pages_start_with_their_code_and_refer_to_real_codes():
    titles = catalogue.titles()
    for code, title in titles.items():
        page = catalogue.page(code)
        assert page.startswith(f"# {code}: {title}\n")
        assert set(re.findall(r"FF\d{4}", page)) <= set(titles)
        assert all(part and "\n" not in part for part in catalogue.summary(code))


@pytest.mark.parametrize("spelling", ["FF0203", "ff0203", "0203", "203"])
def test_explain_prints_the_page(spelling, capfd):
    assert (main(["explain", spelling]), *capfd.readouterr()) == (0, catalogue.page("FF0203"), "")


def test_explain_alone_lists_every_code(capfd):
    assert main(["explain"]) == 0
    assert [line.split()[0] for line in capfd.readouterr().out.splitlines()] == list(catalogue.titles())


@pytest.mark.parametrize("code", ["FF9999", "", "../cli", "\x1b[2J"])
def test_an_unknown_code_gets_one_plain_line(code, capfd):
    status, (out, error) = main(["explain", code]), capfd.readouterr()
    assert (status, out) == (2, "")
    assert "there is no code" in error
    assert error.removesuffix("\n").isprintable()


if __name__ == "__main__":
    DOCS.write_text(current_docs(), encoding="utf-8")
