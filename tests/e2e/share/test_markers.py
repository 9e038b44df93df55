"""No marker is in what `share` or a private run writes. An ordinary run's folder is the control."""

import base64
import json
import os
import signal
import struct
import sys
import urllib.parse
from pathlib import Path

import markers
import pytest
from federating import isolated, needs_flower
from markers import NUMBERS, TEXTS
from support import FIRSTFAULT, execute, firstfault, line_of, read_report, started, wait_until

from firstfault import load_shared
from firstfault._cli import main

STUDY = Path(__file__).with_name("study.py")
ARGUMENTS = [TEXTS["argument"], f"--patient={NUMBERS['argued']}"]
KEPT = {"report.json", "share.json", "share.html", "run.json", "lock"}
# The kind of fault, a piece of the line to blame, and markers that the ordinary folder must be seen to hold.
BLOCKS = {
    "torch_nan": ("nan", "x.sqrt()", {"value", "index", "patient", "label", "folder", "user"}),
    "torch_inf": ("inf", "(-x).exp()", {"value", "index", "patient", "label"}),
    "torch_input": ("nan", None, {"value", "index", "patient"}),
    "torch_divergence": ("divergence", None, {"patient"}),
    "torch_silent": ("silent", "clip_grad_norm_", {"value", "patient"}),
    "torch_federation": ("nan", ".log()", {"value", "client"}),
    "torch_failure": ("exception", "row: int(TEXTS", {"message", "index", "file", "label"}),
    "torch_exception": ("exception", "raise PatientError", {"message", "value", "index", "column", "label", "file"}),
    "torch_index": ("exception", "Embedding(3, 4)", {"examples", "index", "column", "label", "file"}),
    "jax_nan": ("nan", "value_and_grad", {"patient"}),
    "jax_input": ("nan", None, {"value", "patient", "column"}),
}
KERAS_BLOCKS = {
    "tensorflow_input": ("nan", None, {"patient"}),
    "keras_nan": ("nan", None, {"patient"}),
    "keras_input": ("nan", None, {"patient"}),
}
RUNS = {
    "numpy": (["study_numpy.py"], "nan", {"value", "client", "column", "argument", "argued"}),
    "crash": (["study.py", "torch_crash"], "crash", {"assertion", "file", "index", "patient", "argument"}),
    "hang": (["--hang-after", "4", "study.py", "torch_hang"], "hang", {"file", "index", "argument"}),
    "exception": (["study.py", "torch_exception"], "exception", {"message", "value", "column", "label", "argument"}),
    "failure": (["study.py", "failure"], None, {"argument", "folder"}),
}


@pytest.mark.parametrize(
    "hidden",
    [
        TEXTS["client"].encode("utf-16"),
        json.dumps(TEXTS["client"]).encode(),
        "".join(f"&#{ord(char)};" for char in TEXTS["client"]).encode(),
        urllib.parse.quote(TEXTS["client"]).encode(),
        TEXTS["client"].encode().hex().encode(),
        *(base64.b64encode(b"x" * before + TEXTS["client"].encode() + b"tail") for before in range(3)),
        f"{NUMBERS['patient']:,}".encode(),
        f"{NUMBERS['value']:.3g}".encode(),
        struct.pack("<q", NUMBERS["patient"]),
        struct.pack("<f", NUMBERS["value"]),
        base64.b64encode(b"x" + struct.pack("<d", NUMBERS["value"])),
    ],
    ids=lambda _: "",
)
def test_the_search_sees_through_encodings(hidden):
    assert len(markers.in_bytes(b"before " + hidden + b" after")) == 1


def check(site, case, kind, control, tmp_path):
    """Returns the shared fault, which both ways of making it must agree on."""
    ordinary, private = site.project / "ordinary" / case, site.project / "private" / case
    assert control <= markers.under(ordinary)
    assert main.main(["share", str(ordinary), "--out", str(tmp_path / "sent")]) == 0
    assert markers.under(tmp_path / "sent") == markers.under(private) == set()
    assert {path.name for path in (tmp_path / "sent").iterdir()} == {"share.json", "share.html"}
    assert {path.name for path in private.rglob("*") if not path.is_dir()} == KEPT

    full, sent, kept = read_report(ordinary), load_shared(tmp_path / "sent"), load_shared(private)
    assert sent["verdict"] == kept["verdict"] == read_report(private)["verdict"] == ("fault" if kind else "error")
    for fault in (sent["fault"], kept["fault"]) if kind else ():
        assert fault["kind"] == kind
        for name in ("code", "step", "round", "phase", "op", "module", "signal", "native_function"):
            assert fault[name] == full["fault"][name], name
        assert (fault["location"] or {}).get("line") == (full["fault"]["location"] or {}).get("line")
        assert (fault["client"] is None) == (full["fault"]["client"] is None)
    return kept["fault"]


@pytest.fixture(scope="module")
def blocks(make_site):
    site = make_site()
    result = execute([sys.executable, "study.py", "--blocks", *BLOCKS], cwd=site.project, env=site.env, timeout=400)
    assert result.status == 0, result.stderr
    return site, result


@pytest.mark.parametrize("case", BLOCKS)
def test_a_block(blocks, case, tmp_path):
    kind, line, control = BLOCKS[case]
    fault = check(blocks[0], case, kind, control, tmp_path)
    assert case != "torch_index" or fault["exception"] == "IndexError"
    assert kind is None or fault["location"]["file"] == "study.py"
    assert line is None or fault["location"]["line"] == line_of(STUDY, line)


def test_keras_and_tensorflow(make_site, tmp_path):
    site = make_site()
    env = {**site.env, "KERAS_BACKEND": "tensorflow"}
    result = execute([sys.executable, "study.py", "--blocks", *KERAS_BLOCKS], cwd=site.project, env=env, timeout=400)
    assert result.status == 0, result.stderr
    for case, (kind, _, control) in KERAS_BLOCKS.items():
        assert check(site, case, kind, control, tmp_path)["location"]["file"] == "study.py"


def test_what_a_private_block_raises_could_be_stored_in_a_notebook(blocks):
    raised = [line for line in blocks[1].stderr.splitlines() if "'verdict': 'fault'" in line]
    assert len(raised) == sum(kind is not None for kind, _, _ in BLOCKS.values())
    assert markers.in_bytes("".join(raised)) == set()


def both_ways(site, case, *command, launch=execute):
    """The private run's result, once it is seen to have written nothing but its folder and the key."""
    before = site.files()
    private = site.project / "private" / case
    result = launch(
        [*FIRSTFAULT, "run", "--private", "--out", f"private/{case}", *command], cwd=site.project, env=site.env
    )
    assert {path.name for path in site.files() - before if private not in path.parents} <= {"share.key"}
    control = launch([*FIRSTFAULT, "run", "--out", f"ordinary/{case}", *command], cwd=site.project, env=site.env)
    assert result.status == control.status, result.stderr
    return result


@pytest.mark.parametrize("case", RUNS)
def test_a_run(make_site, case, tmp_path):
    command, kind, control = RUNS[case]
    site = make_site()
    result = both_ways(site, case, *command, *ARGUMENTS)
    fault = check(site, case, kind, control, tmp_path)
    assert f"Send private/{case}/share.html and private/{case}/share.json, and nothing else" in result.stderr
    shown = firstfault("show", f"ordinary/{case}", cwd=site.project)
    if case in ("crash", "hang", "exception"):  # the first two can show only the sample's file
        assert {"index", "file", "label"} <= markers.in_bytes(shown.stdout), shown.stderr
    if case == "numpy":
        assert (fault["op"], fault["round"], fault["tensor"]) == ("sqrt", 2, "weights")
    elif case == "crash":
        assert (fault["crash"], fault["record_blamed"], fault["in_worker"]) == ("a native assertion failed", True, True)
    elif case == "exception":
        assert (result.status, fault["own_exception"], fault["record_blamed"]) == (3, "PatientError", True)
        assert "raised PatientError at step 2, because of one sample" in result.stderr
        assert markers.in_bytes(result.stdout) == set() and "firstfault show" not in result.stderr.rpartition("\n\n")[2]
    elif case == "hang":
        assert (fault["limit"], fault["setting"]) == (4, "--hang-after")
    else:
        assert (result.status, markers.in_bytes(result.stdout)) == (1, {"output"})
        assert "message" in markers.in_bytes(result.stderr)  # the program's own traceback is left alone
    if kind:  # a log file may be on the other end of this pipe
        ours = result.stderr[result.stderr.index("fault[FF") :]
        assert markers.in_bytes(ours) == set()


@needs_flower
def test_flower(make_site, tmp_path):
    site = make_site()
    (site.project / "pyproject.toml").write_text(
        '[project]\nname = "study"\nversion = "1.0.0"\n[tool.flwr.app]\npublisher = "test"\n'
        '[tool.flwr.app.components]\nserverapp = "study_flower:server"\nclientapp = "study_flower:client"\n'
    )
    command = ["--on-fault", "skip", "--", "flwr", "run", ".", "--federation-config", "num-supernodes=2"]
    env = {name: value for name, value in site.env.items() if name != "TMPDIR"}  # Ray's sockets need a short path
    both_ways(site, "flower", *command, launch=lambda words, cwd, **_: isolated(*words, cwd=cwd, env=env))
    fault = check(site, "flower", "dropped", {"message", "examples", "value", "output"}, tmp_path)
    assert (fault["code"], fault["round"], fault["exception"]) == ("FF1107", 2, "KeyError")
    assert fault["location"]["file"] == "study_flower.py"
    rounds = load_shared(site.project / "private" / "flower")["federation"]["rounds"]
    turns = [next(turn for turn in round["clients"] if turn["client"] == fault["client"]) for round in rounds]
    assert [turn["status"] for turn in turns] == ["answered", "raised", "rejected"]
    assert (turns[0]["examples"], rounds[0]["limit"]) == ("10000-99999", 300)


def test_a_killed_run_leaves_its_shared_report_and_nothing_else(make_site):
    site = make_site()
    before, out = site.files(), site.project / "out"
    program = (
        "import os, study, time, torch; print(os.environ['FIRSTFAULT_RUN'], flush=True); "
        "study.torch_nan(); time.sleep(600)"
    )
    command = [
        *FIRSTFAULT,
        "run",
        "--private",
        "--on-fault",
        "warn",
        "--out",
        "out",
        "--",
        sys.executable,
        "-c",
        program,
    ]
    with started([*command, *ARGUMENTS], cwd=site.project, env=site.env) as process:
        memory = Path(process.stdout.readline().strip())
        wait_until(lambda: (read_report(out) or {}).get("fault"), 180)
        assert {"value", "index", "argument"} <= markers.under(memory)
        assert site.root not in memory.parents
        os.killpg(process.pid, signal.SIGKILL)
    wait_until(lambda: not memory.parent.exists())
    assert markers.under(out) == set()
    assert all(out in path.parents for path in site.files() - before)
    report = json.loads(firstfault("report", "out", "--format", "json", cwd=site.project).stdout)
    assert (report["fault"]["op"], report["run"]["state"]) == ("sqrt", "killed")
