"""What the source of a program shows: whether it tests for NaN, can deal with damage, or gives up."""

import runpy
import sys
import textwrap

import pytest

from firstfault import _native
from firstfault._base import source
from firstfault._base.source import Place
from firstfault._diagnosis.policy import giving_up, nan_tests
from firstfault._diagnosis.policy.signs import signs_at

HEAD = "import math, sys\nimport numpy as np\nloss = x = 1.0\n"


def seen(tmp_path, text, look):
    """Runs the program, and gives what `look` returns at its first call of `step()`."""
    found = []

    def step(*_):
        found.append(found[0] if found else look())
        return 1.0

    (path := tmp_path / "program.py").write_text(HEAD + textwrap.dedent(text))
    runpy.run_path(str(path), {"step": step})
    return found[0]


def own_place():
    here = Place.here()
    return Place([frame for frame in here.stack if frame.file.endswith("program.py")], here.context)


def own_frames():
    frames = _native.Stack.capture(source.loop_variables).frames()
    return [frame for frame in frames if frame[0].co_filename.endswith("program.py")]


@pytest.mark.parametrize(
    ("text", "tests"),
    [
        ("step()  # check isnan here", False),
        ("step(); 'np.isnan(loss)'", False),
        ("isnan = is_finite = False\nstep(isnan)", False),
        ("def isnan(value):\n    return value < 0\nisnan(step())", False),
        ("class State:\n    is_nan = False\nstep(State.is_nan)", False),
        ("math.isnan(step())", True),
        ("from math import isfinite as fine\nfine(step())", True),
        ("def odd(value):\n    return value != value\nodd(step())", True),
        ("odd = lambda value: value == float('inf')\nodd(step())", True),
        ("list(map(math.isinf, [step()]))", True),
        ("np.nanmean([step()])", True),
    ],
)
def test_only_a_real_test_for_nan_counts(tmp_path, text, tests):
    found = seen(
        tmp_path, text, lambda: [each(own_frames()) for each in (nan_tests.tests_for_nan, nan_tests.file_tests_for_nan)]
    )
    assert found == [tests, tests]


LOOP = "for i in range(2):\n    loss = step()\n"
SIGNS = {
    "nothing": (LOOP, ""),
    "cleaning the data": ("x = np.nan_to_num(x)\n" + LOOP, ""),
    "a function that only prepares": ("def load():\n    return np.isnan(x)\nload()\n" + LOOP, ""),
    "a class that is not used": (
        "class Env:\n    def real(self):\n        math.isnan(x)\n" + LOOP + "    loss.real",
        "",
    ),
    "a variable named as a function": (
        "def loss():\n    math.isnan(x)\n"
        "def train():\n    for i in range(2):\n        loss = step()\n        loss\ntrain()",
        "",
    ),
    "a test in the loop": (LOOP + "    math.isfinite(loss)", "tests"),
    "a loop on one line": ("for i in range(2): math.isfinite(x); step()", "tests"),
    "a test after it": (LOOP + "np.nanargmin([loss])", "tests"),
    "a test in a method": (
        "class Guard:\n    def see(self, v):\n        return v != v\nguard = Guard()\n" + LOOP + "    guard.see(loss)",
        "tests",
    ),
    "a callback of a trainer": (
        "class Guard:\n    def on_end(self, v):\n        return v != v\nstep([Guard()])",
        "tests",
    ),
    "a rollback with no test": (LOOP + "    if loss > 9:\n        x.load_state_dict(saved)", "can load"),
    "a target network": (LOOP + "    if loss > 9:\n        x.load_state_dict(x.state_dict())", ""),
    "a grid": (
        "def trial(rate):\n    if not rate:\n        x.init(rate)\n    for i in range(2):\n        step()\n"
        "scores = [trial(rate) for rate in (1, 2)]",
        "builds",
    ),
    "a grid through min": (
        "def trial(rate):\n    w = rate * 2\n    for i in range(2):\n        w = step(w)\n    return w\n"
        "min((1, 2), key=trial)",
        "builds",
    ),
    "epochs that carry the weights": (
        "def epoch(w):\n    for i in range(2):\n        w = step(w)\n    return w\n"
        "for e in range(2):\n    x = epoch(x)",
        "",
    ),
}


@pytest.mark.parametrize(("text", "reason"), SIGNS.values(), ids=SIGNS)
def test_the_signs_that_a_program_deals_with_damage(tmp_path, text, reason):
    signs = seen(tmp_path, text, lambda: signs_at(own_place()))
    assert (signs.reason[: len(reason)], bool(signs)) == (reason, bool(reason))


@pytest.mark.parametrize(("module", "tests"), [("careful", True), ("careless", False)])
def test_an_imported_function_is_that_of_its_own_module(tmp_path, monkeypatch, module, tests):
    (tmp_path / "careful.py").write_text("def look(value):\n    return value != value\n")
    (tmp_path / "careless.py").write_text("def look(value):\n    return False\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("careful", "careless"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    text = f"import careful, careless\nfrom {module} import look\n{LOOP}    look(loss)"
    assert bool(seen(tmp_path, text, lambda: signs_at(own_place()))) is tests


def test_a_test_for_nan_is_no_sign_for_damage_that_it_cannot_see(tmp_path):
    assert not seen(tmp_path, LOOP + "    math.isfinite(loss)", lambda: signs_at(own_place(), visible=False))


COUNTING = (
    "bad = 0\n"
    + LOOP
    + "    if loss != loss:\n        bad += 1\n        if bad > 3:\n            break\n        continue"
)
ENDINGS = {
    "break": (LOOP + "    if not math.isfinite(loss):\n        break", 1, True),
    "else": (LOOP + "    if np.isfinite(loss).all():\n        pass\n    else:\n        break", 1, True),
    "exit": (LOOP + "    if loss > 1e9 or math.isnan(loss):\n        sys.exit(0)", 1, True),
    "negated order": (LOOP + "    if not loss < 1e9:\n        raise SystemExit", 1, True),
    "flag": (LOOP + "    bad = math.isnan(loss)\n    if bad:\n        break", 1, True),
    "while": ("ok = True\nwhile ok and x < 3:\n    x += 1\n    if math.isnan(step()):\n        ok = False", 1, True),
    "return": (
        "def train():\n    for i in range(2):\n        if math.isnan(step()):\n            return\ntrain()",
        1,
        True,
    ),
    "helper": (
        "def one():\n    if math.isnan(step()):\n        return None\n    return 1\n"
        "for i in range(2):\n    done = one()\n    if done is None:\n        break",
        1,
        True,
    ),
    "continue": (LOOP + "    if math.isnan(loss):\n        continue\n    if loss < 0:\n        break", 1, False),
    "converged": (LOOP + "    if loss < 1e-9:\n        break", 1, False),
    "only logs": (LOOP + "    if math.isnan(loss):\n        print(loss)\n    if i > 5:\n        break", 1, False),
    "helper skips": ("def one():\n    if math.isnan(step()):\n        return\nfor i in range(2):\n    one()", 1, False),
    "one of a count": (COUNTING, 1, False),
    "all of a count": (COUNTING, 4, True),
}


@pytest.mark.parametrize(("text", "repeats", "leaves"), ENDINGS.values(), ids=ENDINGS)
def test_giving_up_is_told_from_skipping(tmp_path, text, repeats, leaves):
    assert seen(tmp_path, text, lambda: giving_up.gives_up(own_place().stack, own_place().stack, repeats)) is leaves


def test_a_library_installed_with_target_is_not_the_users(tmp_path, monkeypatch):
    (tmp_path / "layers-1.0.dist-info").mkdir()
    (tmp_path / "layers-1.0.dist-info" / "RECORD").write_text('layers/__init__.py,sha256=x,1\n"layers/a,b.py",,\n')
    monkeypatch.syspath_prepend(tmp_path)
    files = ("layers/__init__.py", "layers/a,b.py", "train.py")
    assert [source.is_users(str(tmp_path / name)) for name in files] == [False, False, True]
