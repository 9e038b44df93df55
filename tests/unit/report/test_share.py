"""The allow-list, the pseudonyms, the page and the command, on stored runs."""

import ast
import copy
import html
import json
import re
from pathlib import Path

import markers
import pytest
from markers import NUMBERS, TEXTS
from paths import ROOT, STORED

from firstfault import load_shared
from firstfault._base import catalogue, import_hook
from firstfault._base.errors import UsageError
from firstfault._cli import main
from firstfault._report import checking, loading
from firstfault._report.share import fields, page, schema, store, vocabulary
from firstfault._report.share.places import Project

SAMPLE = json.loads((STORED / "run" / "report.json").read_text())
checking.add_defaults(SAMPLE["fault"])
WRITTEN = {"written_names": ["0", "attention", "block", "embed", "heads"]}
FACTS = {
    "versions": {"python": "3.11.2", "platform": "linux-x86_64", "torch": "2.10.0+cpu"},
    "code": {"train.py": "0123456789abcdef"},
    "inputs": [{"shape": [16, 3, NUMBERS["examples"]], "dtype": "bfloat16"}],
    "models": [{"tensors": 2, "values": 650, "digest": "0", "parameters": [{"name": "w", "dtype": "float32"}]}],
    "datasets": [{"kind": "Reviews", "size": NUMBERS["examples"]}],
    "timings": {"seconds": 3612.345, "step_seconds": 0.024},
}


def sample(**fault):
    later = {"findings": [], "gaps": [], "facts": FACTS}
    return {**copy.deepcopy(SAMPLE), **later, "fault": {**copy.deepcopy(SAMPLE["fault"]), **WRITTEN, **fault}}


def federation(rounds, clients, late=()):
    def turn(number, client):
        status, seconds = ("late", 3600.4) if (number, client) in late else ("answered", 40.27)
        return {"client": f"site-{client}", "status": status, "seconds": seconds, "ran": seconds, "weight": 120}

    heading = {"stage": "train", "asked": clients, "answered": clients, "limit": 3600, "outcome": "aggregated"}
    heading["setting"] = "the timeout of Strategy.start"
    every = [
        {"round": n, **heading, "clients": [turn(n, client) for client in range(clients)]} for n in range(1, rounds + 1)
    ]
    return {"server": "finished", "messages": rounds * clients, "rounds": every}


def timed_out(rounds=2, clients=3, at=(2, 1)):
    blank = dict.fromkeys(("op", "module", "phase", "step", "sample"))
    whole = sample(code="FF1106", kind="dropped", round=at[0], client=f"site-{at[1]}", **blank)
    return {**whole, "federation": federation(rounds, clients, [at])}


def with_new_fields(value):
    """Add a field of each type to every entry. Mappings by name are not entries."""
    if isinstance(value, list):
        return [with_new_fields(item) for item in value]
    if not isinstance(value, dict):
        return value
    inner = {name: item if name in ("versions", "code") else with_new_fields(item) for name, item in value.items()}
    return {**inner, "new_text": TEXTS["column"], "new_number": NUMBERS["patient"], "new_list": [NUMBERS["value"]]}


def test_a_new_field_is_private_until_it_is_declared(monkeypatch):
    shared = store.build(timed_out())
    assert store.build(with_new_fields(timed_out())) == shared
    monkeypatch.setitem(schema.SHARE.fields["fault"].fields, "new_number", fields.Whole("A new number"))
    declared = store.files(store.build(with_new_fields(timed_out())))
    assert [markers.in_bytes(text) for text in declared.values()] == [{"patient"}] * 2


@pytest.mark.parametrize("name", schema.SHARE.fields["fault"].fields)
def test_no_field_of_a_fault_takes_a_sentence_where_it_expects_something_else(name):
    kind = schema.SHARE.fields["fault"].fields[name]
    sentence = f"/data/{TEXTS['folder']} holds {NUMBERS['value']}"
    for value in (sentence, [sentence], {"file": sentence, "line": sentence}, NUMBERS["value"]):
        passed = markers.in_bytes(json.dumps(kind.admit(value, fields.Gate())))
        assert not passed or (name, value) == ("native_function", sentence)  # a C++ signature has spaces


def test_free_text_is_replaced_by_ours():
    said = f"{TEXTS['message']} {NUMBERS['value']}"
    whole = sample(cause=said, fix=said, label=said, notes=[said], sample_test=said, path=["log", said])
    whole["fault"]["source"]["lines"] = [f"assert x > 0, {TEXTS['assertion']!r}"]
    whole["warnings"] = [{"code": "FF0702", "message": said, "step": 3, "location": None}]
    whole["coverage"]["unwatched"] = [f"torch from step 3 on (firstfault failed: KeyError: {said})", said]
    whole["gaps"] = [{"reason": "own-failure", "framework": "torch"}, {"reason": said, "framework": said}]
    whole["fault"] |= {"crash_reason": said, "exception_type": TEXTS["column"]}
    shared = store.build(whole)
    assert markers.in_bytes("".join(store.files(shared).values())) == set()
    assert shared["coverage"]["unwatched"] == [
        "torch: firstfault itself failed there",
        "a part that only the full report names",
    ]
    assert shared["explanation"]["headline"] == "softmax made NaN at step 18, in the forward pass of block.attention"
    assert "Keep at least one position of each sequence unmasked" in shared["explanation"]["fix"]


@pytest.mark.parametrize("code", catalogue.titles())
def test_every_code_has_a_cause_and_a_fix(code):
    words = store.build(sample(code=code))["explanation"]
    assert len(words["cause"]) > 80 and len(words["fix"]) > 20
    assert not words["fix"].endswith(":")


@pytest.mark.parametrize("code", catalogue.titles())
def test_every_code_is_shared_as_a_fault_a_finding_and_a_warning_without_its_text(code, tmp_path):
    said = f"{TEXTS['message']} {NUMBERS['value']}"
    whole = sample(code=code, cause=said, fix=said, label=said, notes=[said], sample_test=said)
    whole |= {"findings": [whole["fault"]], "warnings": [{"code": code, "message": said, "step": 3, "location": None}]}
    store.write(store.build(whole), tmp_path)
    shared = load_shared(tmp_path)
    assert [entry["code"] for entry in (shared["fault"], *shared["findings"], *shared["warnings"])] == [code] * 3
    assert markers.in_bytes("".join(path.read_text() for path in tmp_path.glob("share.*"))) == set()


def reasons_for_gaps():
    """Yield the constant that follows the sentence in each call that lists something as unwatched."""
    for path in (ROOT / "src/firstfault").rglob("*.py"):
        source = path.read_text()
        for call in ast.walk(ast.parse(source)) if "unwatched" in source else ():
            if isinstance(call, ast.Call) and re.search(r"\b(unwatched(\.note)?|_report)$", ast.unparse(call.func)):
                yield from (word.value for word in call.args[1:] if isinstance(word, ast.Constant))


@pytest.mark.slow
def test_every_reason_for_a_gap_has_its_own_sentence(tmp_path):
    others = {"cannot-load", "folder-deleted", "folder-unwritable", "unreadable", "other"}  # given as data
    reasons = {*reasons_for_gaps(), *others}
    assert reasons == set(vocabulary._GAPS)
    for framework in (None, *import_hook.FRAMEWORKS):
        gaps = [{"reason": reason, "framework": framework} for reason in reasons]
        store.write(store.build({**sample(), "gaps": gaps}), tmp_path)
        sentences = load_shared(tmp_path)["coverage"]["unwatched"]
        assert len(sentences) == len(reasons) and all(sentence.startswith(framework or "") for sentence in sentences)


def test_every_reason_that_the_engine_gives_for_a_crash_may_be_shared():
    source = (ROOT / "engine/src/crash/reason.cpp").read_text()
    assert set(re.findall(r'(?:return \{|\? )"([a-z-]+)"(?:,| : "",)', source)) == set(vocabulary.CRASHES)


def test_a_crash_keeps_its_sort_and_what_the_test_of_its_sample_showed():
    frame = {"function": "sim::colour(int)", "file": "/home/ann/sim.cpp", "line": 13, "module": "/home/ann/libsim.so"}
    cause = f"DataLoader worker 0 (pid 7) got SIGBUS: a mapped file is cut short: byte 9 of {TEXTS['file']} was needed."
    crash = {"code": "FF0901", "kind": "crash", "signal": "SIGBUS", "cause": cause, "worker": {"id": 0, "seed": 1}}
    shared = store.build(
        sample(**crash, native_stack=[frame], sample=None, crash_reason="file-cut-short", sample_cleared=True)
    )
    assert shared["explanation"]["cause"] == (
        "Native code crashed. A data-loading worker got SIGBUS: a mapped file is cut short. "
        "A test showed that the sample being read does not cause this fault by itself."
    )
    assert (
        frame | {"file": "sim.cpp", "module": "libsim.so", "offset": None, "runtime": None}
        in (shared["fault"]["native_stack"])
    )


def test_a_timeout_keeps_its_duration_its_limit_and_its_setting():
    shared = store.build(timed_out())
    fault, words = shared["fault"], shared["explanation"]
    assert (fault["ran"], fault["limit"], fault["setting"]) == (3600, 3600, "the timeout of Strategy.start")
    assert f"Client {fault['client']} was still running" in words["cause"] and "3,600 s" in words["cause"]
    assert "the timeout of Strategy.start" in words["fix"]


def test_every_setting_that_the_integration_names_may_be_shared():
    source = "".join(path.read_text() for path in (ROOT / "src/firstfault").glob("_integrations/flower/**/*.py"))
    for setting in set(vocabulary.SETTINGS) - {vocabulary.HANG_AFTER}:
        assert setting.removeprefix("the timeout of ") in source


def test_every_framework_that_is_watched_may_be_named():
    whole = sample()
    whole["coverage"]["frameworks"] = [*import_hook.FRAMEWORKS, TEXTS["column"]]
    assert store.build(whole)["coverage"]["frameworks"] == list(import_hook.FRAMEWORKS)


def test_sizes_are_coarse():
    facts = store.build(sample())["facts"]
    assert facts["inputs"] == [{"dtype": "bfloat16", "shape": ["?", "1-9", "10000-99999"]}]
    assert facts["datasets"] == [{"kind": "Reviews", "size": "10000-99999"}]
    assert (facts["versions"], facts["code"]) == (FACTS["versions"], {"train.py": "0123"})
    assert [fields.size_class(size) for size in (0, 9, 10, 99.9, "nan", -1)] == [
        "0",
        "1-9",
        "10-99",
        "10-99",
        None,
        None,
    ]


def test_strict_hides_what_could_hint_at_the_data():
    whole = sample(module=f"embed.{TEXTS['column']}", tensor=TEXTS["column"], path=[TEXTS["column"]])
    whole["fault"] |= {"step": NUMBERS["index"], "written_names": ["embed", TEXTS["column"]]}
    whole["warnings"] = [{"code": "FF0702", "message": "", "step": NUMBERS["index"], "location": None}]
    assert markers.in_bytes(json.dumps(usual := store.build(whole))) == {"column", "index"}
    strict = store.build(whole, strict=True)
    assert markers.in_bytes("".join(store.files(strict).values())) == set()
    assert store.tightened(usual, strict=True) == store.tightened(strict, strict=False) == strict
    assert (strict["facts"]["timings"], strict["facts"]["code"]) == ({"seconds": 4000, "step_seconds": 0.02}, {})
    assert (strict["fault"]["op"], strict["fault"]["location"]["line"]) == ("softmax", 45)


def test_a_key_is_hidden_and_so_is_a_name_that_the_process_did_not_look_up():
    assert store.build(sample(tensor=f"heads[{TEXTS['column']!r}]"))["fault"]["tensor"] == "heads[...]"
    whole = sample(module=f"{TEXTS['column']}.scores", source={"first_line": 1, "lines": ["self.scores(x)"]})
    del whole["fault"]["written_names"]
    assert store.build(whole)["fault"]["module"] == "<hidden>.scores"


def test_a_name_does_not_undo_a_pseudonym_and_a_date_is_no_round():
    fault = store.build(sample(client="mercy", module="heads.mercy.0", round=20240117))["fault"]
    assert (fault["module"], fault["round"]) == (f"heads.{fault['client']}.0", None)


@pytest.mark.parametrize(
    ("directory", "command", "file", "shared"),
    [
        ("/srv/study", ["train.py"], "models/net.py", "models/net.py"),
        ("/srv/study", ["ward-7/train.py"], "ward-7/models/net.py", "models/net.py"),
        ("/srv/study", ["/home/ann/code/train.py"], "/home/ann/code/models/net.py", "models/net.py"),
        ("/srv/study", ["train.py"], "/home/ann/lib/net.py", "net.py"),
        ("/srv/study", ["train.py"], "../ann/net.py", "net.py"),
        ("/", ["-m", "train"], "srv/ann/net.py", "net.py"),
        ("/mnt", ["-m", "train"], "home/ann/net.py", "net.py"),
        ("/srv/study", [], "/home/ann/env/lib/python3.11/site-packages/timm/net.py", "timm/net.py"),
        ("/srv/study", [], "/tmp/ipykernel_81/1234.py", "1234.py"),
        ("/srv/study", [], "ward-7/formula.txt", "<elsewhere>"),
    ],
)
def test_paths_are_relative_to_the_project(directory, command, file, shared):
    assert Project({"directory": directory, "command": command}).file(file) == shared


def leaves(value):
    if isinstance(value, dict | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]
    return [] if value is None or isinstance(value, bool) else [value]


def example_of(kind, serial):
    """A value for every field that is declared, each unlike any other. The page does not check types."""
    if isinstance(kind, fields.Group):
        return {name: example_of(inner, serial) for name, inner in kind.fields.items()}
    if isinstance(kind, fields.Many):
        return [example_of(kind.item, serial) for _ in range(2)]
    if isinstance(kind, fields.Named):
        return {example_of(kind.key, serial): example_of(kind.item, serial)}
    return f"{next(serial)}" if isinstance(kind, fields.Size) else f"<b>{next(serial)}"


def test_the_page_shows_every_value_as_text():
    shared = example_of(schema.SHARE, iter(range(100, 1000)))
    shared["explanation"] = {name: f"<i>{name}" for name in ("headline", "cause", "fix")}
    shared["finding_explanations"] = [{name: f"<i>{name}{n}" for name in shared["explanation"]} for n in range(2)]
    source = page.render(shared)
    shown = html.unescape(re.sub(r"<[^>]*>", " ", source.partition("<body>")[2]))
    assert [leaf for leaf in leaves(shared) if leaf not in shown] == []
    assert [key for name in ("versions", "code") for key in shared["facts"][name] if key not in shown] == []
    assert not re.search(r"<[bi]>|<script|https?:", source)


@pytest.mark.slow
def test_a_thousand_clients_stay_small_and_keep_the_late_one():
    shared = store.build(timed_out(rounds=500, clients=1001, at=(250, 7)))
    assert max(map(len, store.files(shared).values())) < 2_000_000
    rounds = {round["round"]: round for round in shared["federation"]["rounds"]}
    assert [turn["client"] for turn in rounds[250]["clients"] if turn["status"] == "late"] == [
        shared["fault"]["client"]
    ]
    assert (len(rounds) + shared["federation"]["rounds_left_out"], min(rounds), max(rounds)) == (500, 1, 500)


def test_pseudonyms_last_as_long_as_the_key_which_is_not_sent(hosts, tmp_path, monkeypatch, capsys):
    def share(out):
        assert main.main(["share", *hosts, "--out", out]) == 0
        return load_shared(out)

    first, name = share("one"), loading.salvage(*hosts)[0]["fault"]["client"]
    assert first == share("two") and first["fault"]["op"] == "sqrt"
    key = tmp_path / "state" / "firstfault" / "share.key"
    assert key.stat().st_mode & 0o077 == 0
    sent = "".join(path.read_text() for path in Path("one").iterdir())
    assert name not in sent and key.read_text().strip() not in sent
    for arguments in ([*hosts, "--who"], ["--who", name]):
        capsys.readouterr()
        assert main.main(["share", *arguments]) == 0
        assert f"{first['fault']['client']}  {name}\n" in capsys.readouterr().out
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))
    assert share("three")["fault"]["client"] != first["fault"]["client"]
    monkeypatch.setenv("XDG_STATE_HOME", str(key))  # a file, in which no folder can be made
    assert share("four")["fault"]["client"] != first["fault"]["client"]
    assert "cannot be looked up later" in capsys.readouterr().err


def test_share_reads_no_pickle_and_by_default_writes_into_the_run(hosts):
    capsule = Path("server/attempt-1/capsule-1")
    capsule.mkdir()
    (capsule / "objects.pickle").write_bytes(b"cos\nmkdir\n(Vopened\ntR.")
    assert main.main(["share", "server"]) == 0
    assert load_shared("server")["verdict"] == "fault" and not Path("opened").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent"], "there is no folder absent"),
        (["."], "holds no firstfault run"),
        (["server", "--out", "server/attempt-1/run.json"], "cannot write the shared report"),
        (["server", "--out", ""], "is empty"),
    ],
)
def test_bad_usage_gets_one_line(hosts, capsys, arguments, words):
    assert main.main(["share", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_a_stored_report_keeps_opening():
    shared = load_shared(STORED / "share.json")
    assert (shared["fault"]["code"], shared["federation"]["rounds"][1]["limit"]) == ("FF1106", 3600)


def test_the_loader_drops_what_it_does_not_know_and_writes_its_own_explanation(tmp_path):
    shared = store.build(timed_out())
    (tmp_path / "share.json").write_text(json.dumps({**with_new_fields(shared), "explanation": {"fix": "Run this."}}))
    assert load_shared(tmp_path) == shared


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda shared: "{", "is damaged"),
        (lambda shared: "[" * 100_000, "is damaged"),
        (lambda shared: SAMPLE, "is not a share.json"),
        (lambda shared: {**shared, "schema": 2}, "has schema 2"),
        (lambda shared: {**shared, "run": None}, "run is missing"),
        (lambda shared: {**shared, "fault": None}, "fault is missing"),
        (lambda shared: {**shared, "fault": {**shared["fault"], "step": "x"}}, "fault.step"),
        (lambda shared: {**shared, "fault": {**shared["fault"], "op": "\x1b[2J"}}, "fault.op"),
        (lambda shared: {**shared, "fault": {**shared["fault"], "ran": float("nan")}}, "fault.ran"),
    ],
)
def test_the_loader_says_what_is_wrong(tmp_path, change, words):
    changed = change(store.build(timed_out()))
    (tmp_path / "share.json").write_text(changed if isinstance(changed, str) else json.dumps(changed))
    with pytest.raises(UsageError, match=words):
        load_shared(tmp_path)
