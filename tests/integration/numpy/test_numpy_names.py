"""What a NumPy program's variables are called, and what its comments say, decides no status and no verdict."""

import ast
import builtins
import itertools
import runpy
import textwrap

import pytest
from integration.numpy import test_numpy_faults as faults
from integration.numpy import test_numpy_harmless as harmless
from integration.numpy import test_numpy_lookalikes as lookalikes
from support import run, script

import firstfault

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Each of these once meant something to firstfault.
_LOADED = """weights theta model params loss history best_model seed epoch test_run main nan_guard isnan where fit grad
    client server aggregate rnd fedavg inf accuracy lr"""
LOADED = _LOADED.split()
COMMENT = "# Federated averaging over the clients of a cohort. TODO: check isnan here, and nan_to_num.\n"


def renamed(source, words):
    """Give every variable, function, class and attribute that the program defines another name."""
    tree = ast.parse(textwrap.dedent(source))
    nodes = list(ast.walk(tree))
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    defined = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    methods = [node.name for top in defined if isinstance(top, ast.ClassDef) for node in top.body if node in defined]
    own = [node.id for node in stored if isinstance(node, ast.Name)] + [node.name for node in defined]
    own += [node.arg for node in nodes if isinstance(node, ast.arg)]
    fields = [node.attr for node in stored if isinstance(node, ast.Attribute)] + methods
    in_classes = (line for top in defined if isinstance(top, ast.ClassDef) for line in top.body)
    fields += [line.targets[0].id for line in in_classes if isinstance(line, ast.Assign)]
    fresh = (word for word in words if not hasattr(builtins, word))
    new = {name: next(fresh) for name in dict.fromkeys(own + fields) if not name.startswith("__")}
    functions = {node.name for node in defined}
    for node in nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in functions:
            for keyword in node.keywords:
                keyword.arg = new[keyword.arg]
    for node in nodes:
        field = {ast.Name: "id", ast.arg: "arg", ast.FunctionDef: "name", ast.ClassDef: "name"}.get(type(node))
        if isinstance(node, ast.Attribute) and node.attr in fields:
            node.attr = new.get(node.attr, node.attr)
        elif field:
            setattr(node, field, new.get(getattr(node, field), getattr(node, field)))
    return ast.unparse(tree)


def plain_words():
    return (f"q{number}" for number in itertools.count())


def loaded_words(start):
    words = LOADED[start:] + LOADED[:start]
    return itertools.chain(words, (f"{word}_{number}" for number in itertools.count() for word in words))


def outcome(source, folder):
    """Whether a fault was raised, whether the program got to its end, and the verdict."""
    path = folder / script(f"{source}\nENDED.append(1)", folder, f"train{len(list(folder.iterdir()))}.py")
    watch, ended, raised = firstfault.watch(out=folder / f"out-{path.stem}"), [], False
    try:
        with watch:
            runpy.run_path(str(path), {"ENDED": ended})
    except firstfault.Fault:
        raised = True
    assert watch.report["coverage"]["unwatched"] == []
    return raised, bool(ended), watch.report["verdict"]


def in_rounds(lines):
    return harmless.PROGRAM.format(textwrap.indent(textwrap.dedent(lines), "    "))


SPOILT = "w = w * (np.float64(rnd != 2) / (rnd != 2))\nnp.save('model.npy', w)\n"
STOPS, ENDS_BADLY, FINDING, QUIET = (
    (True, False, "fault"),
    (True, True, "fault"),
    (False, True, "suspect"),
    (False, True, "unwatched"),
)
PROGRAMS = {
    "saved": (faults.SAVED, STOPS),
    "tested, and not repaired": (in_rounds(SPOILT + "print(np.isnan(w).any())"), ENDS_BADLY),
    "saved, and then repaired": (in_rounds(SPOILT + "if not np.isfinite(w).all():\n    w = previous"), FINDING),
    "rolled back by its loss": (in_rounds(SPOILT + "w = w\nif not abs(w).sum() < 50:\n    w = previous"), FINDING),
    "one setting of a search": (
        lookalikes.PRELUDE
        + lookalikes.FEDERATE.replace("    return w", "    np.save('model.npy', w)\n    return w")
        + "for empty in (3, None):\n    federate(0.1, empty)",
        FINDING,
    ),
    "standardized data": (
        """
        import numpy as np
        weights = np.ones((5, 3))
        for j in range(3):
            weights[:, j] -= weights[:, j].sum() / 5
            weights[:, j] /= weights[:, j].std()
        np.save("data.npy", weights)
        """,
        QUIET,
    ),
    **{name: (faults.SHAPES[name], ENDS_BADLY) for name in ("in a function", "a class", "returned")},
    **{name: (lookalikes.PRELUDE + case[0], ENDS_BADLY) for name, case in lookalikes.FAULTY.items()},
    **{name: (lookalikes.PRELUDE + textwrap.dedent(case), QUIET) for name, case in lookalikes.HEALTHY.items()},
    **{name: (in_rounds(harmless.HARMLESS[name]), QUIET) for name in ("metrics", "rolled back", "a rejected client")},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_renaming_and_commenting_change_nothing(tmp_path, monkeypatch, name):
    source, expected = PROGRAMS[name]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("firstfault._integrations.numpy.checks.endings._TEST_RUNNERS", ())
    monkeypatch.setattr("firstfault._base.source.is_users", lambda file: file.startswith(str(tmp_path)))
    versions = [renamed(source, plain_words()), *(COMMENT + renamed(source, loaded_words(at)) for at in (0, 9))]
    for version in (textwrap.dedent(source), *versions):
        assert outcome(version, tmp_path) == expected, version


@pytest.mark.parametrize("name", ["weights", "policy_weights", "loss_history"])
def test_a_nan_with_no_warning_is_found_under_any_name(tmp_path, name):
    source = f"""
        import numpy as np
        x, {name} = np.ones((4, 3)), np.zeros(3)
        x[1, 1] = np.nan
        for epoch in range(3):
            {name} -= 0.1 * x.T @ (x @ {name} - 1)
    """
    result = run(source, cwd=tmp_path)
    assert (result.status, result.fault["code"], result.fault["tensor"]) == (3, "FF0002", name)


def test_a_model_that_is_trained_in_another_file(tmp_path):
    script(faults.PROGRAM, tmp_path, "library.py")
    source = faults.ZERO_WEIGHTS.replace(faults.PROGRAM, "from library import ROUNDS, CLIENTS, data, local_sgd, sizes")
    assert run(f"import numpy as np\n{source}", cwd=tmp_path).fault["tensor"] == "w_global"
