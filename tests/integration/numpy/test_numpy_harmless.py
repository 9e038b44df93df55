"""NumPy programs that watching must leave exactly as they are."""

import inspect
import sys
import textwrap

import pytest
from support import plain, run
from verdicts import outcome

PROGRAM = """
import sys, threading, warnings
import numpy as np
rng = np.random.default_rng(0)
data = [(x := rng.normal(size=(20, 5)), x.sum(1)) for _ in range(4)]
zeros, counts = np.zeros(5), np.array([0, 1, 2, 0, 3])
acc, history, seen = np.full((6, 5), np.nan), [], np.zeros(5)
def local_sgd(w, x, y):
    w = w.copy()
    for epoch in range(3):
        w -= 0.002 * x.T @ (x @ w - y)
    return w
w, params = np.zeros(5), []
for rnd in range(6):
    updates = []
    for client in range(4):
        updates.append(local_sgd(w, *data[client]))
    previous, w = w, np.mean(updates, axis=0)
{}
print(w.tobytes().hex(), np.geterr(), np.geterrcall(), sys.gettrace())
"""
HARMLESS = {
    "guards": """
        w += np.where(counts > 0, zeros / counts, 0)
        w += np.nanmean(zeros / counts) + 1 / (1 + np.exp(1e4 + w))
    """,
    "metrics": """
        acc[rnd] = zeros / counts
        history.append(np.mean([]))
        seen = 0.9 * seen + zeros / counts
        np.save("acc.npy", acc)
    """,
    "a log with a model's name": """
        params.append(zeros / counts)
        np.save("params.npy", params)
    """,
    "repaired": """
        w = w + zeros / counts
        w[np.isnan(w)] = 0
    """,
    "rolled back": """
        w = w * (np.float64(rnd % 2) / (rnd % 2))
        if not np.isfinite(w).all():
            w = previous
    """,
    "left over from the last round": """
        weights = zeros[:4] / np.float64(rnd < 5)
        if np.isnan(weights).any():
            continue
        w = w + weights @ np.stack(updates)
    """,
    "a rejected client": """
        updates[1] = local_sgd(w / np.float64(0), *data[1])
        np.save("update.npy", updates[1])
        w = np.mean([u for u in updates if np.isfinite(u).all()], axis=0)
    """,
    "its own handler": """
        with np.errstate(all="ignore"):
            w += np.nan_to_num(zeros / zeros)
        np.seterrcall(print)
        np.seterr(invalid="call", divide="warn")
        zeros / zeros, 1 / zeros
    """,
    "errors": """
        with warnings.catch_warnings(), np.errstate(divide="raise"):
            warnings.simplefilter("error")
            for top in (0, 1):
                try:
                    top / zeros
                except (RuntimeWarning, FloatingPointError) as error:
                    print(repr(error))
    """,
    "threads": """
        thread = threading.Thread(target=lambda: history.append(zeros / zeros))
        thread.start()
        thread.join()
    """,
    "a tracer": """
        lines = []
        def trace(frame, event, argument):
            lines.append((frame.f_code.co_name, event))
            return trace
        sys.settrace(trace)
        (lambda: zeros / zeros)()
        sys.settrace(None)
        print(lines[:2], lines[-1], [line for line in lines if "on_warning" in line[0]])
    """,
    "resized": """
        table = zeros / zeros
        table.resize(9)
    """,
    "an unrelated exception": """
        history.append(zeros / zeros)
        {}["inf"]
    """,
}


@pytest.mark.parametrize("name", HARMLESS)
def test_it_runs_and_prints_as_under_plain_python(tmp_path, name):
    source = PROGRAM.format(textwrap.indent(textwrap.dedent(HARMLESS[name]), "    "))
    result, expected = run(source, cwd=tmp_path), plain(source, cwd=tmp_path)
    assert (result.status, result.stdout) == (expected.status, expected.stdout)
    assert result.stderr.splitlines()[:-1] == expected.stderr.splitlines()
    assert result.report["verdict"] == ("error" if expected.status else "unwatched")
    assert result.report["coverage"] == {
        "processes": 0,
        "steps": 0,
        "model_calls": 0,
        "frameworks": [],
        "unwatched": [],
    }


def test_a_script_that_trains_nothing_may_end_with_nan(tmp_path):
    source = """
        import numpy as np
        weights = np.zeros(3)
        for column in range(3):
            weights[column] = np.float64(0) / 0
    """
    result = run(source, cwd=tmp_path)
    assert (result.status, result.report["verdict"]) == (0, "unwatched")


def test_nothing_is_loaded_before_the_first_warning(tmp_path):
    source = """
        import sys, numpy as np
        np.ones(3) / 2
        print(sorted(name for name in sys.modules if "session" in name or "_integrations.numpy." in name))
    """
    assert run(source, cwd=tmp_path).stdout == "[]\n"
    assert not list(tmp_path.glob("out/*/*.ffrec"))


def test_a_failure_of_the_check_at_exit_prints_no_traceback(tmp_path, forgiving):
    result = run("import numpy, firstfault._native as native; native.bad_values_in = None", cwd=tmp_path)
    assert (result.status, "Traceback" in result.stderr) == (0, False), result.stderr


def test_a_noisy_line_is_soon_muted_and_hides_no_other(tmp_path):
    source = """
        import numpy as np
        from firstfault._integrations.numpy import marks
        w, big, zero = np.zeros(2), np.full(2, 1e4), np.float64(0)
        for step in range(100_000):
            w -= 0.1 * (1 / (1 + np.exp(big)))
            if step == 99_000:
                print(next(marks._serials))
                w = w + zero / zero
    """
    result = run(source, cwd=tmp_path)
    assert int(result.stdout) < 5000
    assert (result.fault["location"]["line"], result.fault["context"]) == (8, {"step": 99_000})


def test_a_value_that_is_computed_once_is_no_model_whatever_its_name(tmp_path):
    program = """
        import numpy as np
        x, w = np.eye(4), np.ones(4)
        weights = np.zeros(4) / np.arange(4)
        for epoch in range(3):
            w -= 0.1 * x.T @ (x @ w)
        np.savez("out.npz", w=w, weights=weights)
    """
    result = run(program, cwd=tmp_path)
    assert (result.status, result.report["fault"], (tmp_path / "out.npz").exists()) == (0, None, True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_exception_in_any_check_changes_nothing(tmp_path, monkeypatch, capsys, forgiving):
    """This integration works in a trace function, which no other can see into, so its methods are replaced in turn."""
    parts = (HARMLESS[name] for name in ("guards", "metrics", "repaired", "a rejected client"))
    source = PROGRAM.format(textwrap.indent("".join(map(textwrap.dedent, parts)), " " * 4))
    monkeypatch.chdir(tmp_path)

    def printed():
        # Under a new name, as a line that has warned is left alone for a while.
        (path := tmp_path / f"train{len(list(tmp_path.iterdir()))}.py").write_text(source)
        exec(compile(source, path, "exec"), {})
        return capsys.readouterr().out.split()[0]

    def fail(*args, **kwargs):
        raised.append(True)
        raise ZeroDivisionError

    expected, raised, admitted = printed(), [], 0
    assert outcome(printed)[0] == expected
    modules = [module for name, module in sys.modules.items() if name.startswith("firstfault._integrations.numpy.")]
    classes = [(module, kind) for module in modules for kind in vars(module).values() if inspect.isclass(kind)]
    for owner in (kind for module, kind in classes if kind.__module__ == module.__name__):
        for name in (name for name, member in list(vars(owner).items()) if inspect.isfunction(member)):
            if owner.__name__ == "WarningMonitor" and name in ("on_warning", "on_event"):  # these hold the guard
                continue
            with monkeypatch.context() as patch:
                patch.setattr(owner, name, fail)
                raised.clear()
                result, report = outcome(printed)
            assert (result, report["fault"]) == (expected, None), (owner, name)
            assert bool(report["coverage"]["unwatched"]) == bool(raised), (owner, name)
            admitted += bool(raised)
    assert admitted > 20
