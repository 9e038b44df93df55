"""`Integration`, `patch` and `guard`, through the example in docs/extending.md."""

import sys
import types
from pathlib import Path

import numpy as np
import pytest
from pages import blocks

import firstfault
from firstfault._base import import_hook
from firstfault._runtime import integration, process
from firstfault.extending import guard, patch


@pytest.fixture
def tiny(monkeypatch):
    """The imagined framework, with the one line that lists it."""
    framework = types.ModuleType("tiny")
    framework.__version__, framework.update = "1.4.0", lambda weights, gradients: weights - gradients
    package = types.ModuleType("firstfault._integrations.tiny")
    monkeypatch.setitem(sys.modules, "tiny", framework)
    monkeypatch.setitem(sys.modules, package.__name__, package)
    monkeypatch.setitem(import_hook.FRAMEWORKS, "tiny", ("tiny", ()))
    monkeypatch.setattr(integration, "_loaded", integration.loaded())
    exec(compile(blocks("docs/extending.md", "python")[0].content, firstfault.__file__, "exec"), vars(package))
    return framework


def train(tiny, out, *gradients, **options):
    with firstfault.watch(out=out, **options) as watch:
        results = [tiny.update(np.ones(3), gradient) for gradient in gradients]
    assert [result[0] for result in results] == [1 - gradient for gradient in gradients]
    return watch.report


def break_the_check(monkeypatch):
    monkeypatch.setattr(sys.modules["firstfault._integrations.tiny"], "scan", lambda weights: {}["secret value"])


def test_the_example_counts_steps_and_finds_a_fault(tiny, tmp_path):
    healthy = train(tiny, tmp_path, 1.0, 2.0)
    assert (healthy["verdict"], healthy["coverage"]["steps"]) == ("healthy", 2)
    assert np.isnan(tiny.update(np.ones(3), np.nan)).all()  # outside a block, calls pass through
    with pytest.raises(firstfault.Fault) as caught:
        train(tiny, tmp_path, 1.0, 2.0, np.nan)
    fault = caught.value.report["fault"]
    assert (fault["code"], fault["step"], Path(fault["location"]["file"]).name) == ("FF0403", 2, "test_integration.py")


@pytest.mark.parametrize(("version", "is_watched"), [("1.1.9", False), ("1.2.0rc1", True), ("1.10", True), ("", True)])
def test_a_version_below_the_minimum_is_listed_as_unwatched(tiny, tmp_path, version, is_watched):
    tiny.__version__ = version
    coverage = train(tiny, tmp_path, 1.0)["coverage"]
    assert coverage["steps"] == is_watched
    assert coverage["unwatched"] == ([] if is_watched else [f"tiny {version} (firstfault needs 1.2 or later)"])


def test_a_renamed_hook_is_reported(tiny, tmp_path, forgiving):
    del tiny.update
    assert train(tiny, tmp_path)["coverage"]["unwatched"] == [
        "calls of tiny.update (the installed version has no such function)"
    ]


def test_a_failure_to_install_is_listed_in_every_block(tiny, tmp_path, monkeypatch, forgiving):
    tiny.__version__ = "1.6.0"
    monkeypatch.delattr(sys.modules["firstfault._integrations.tiny"], "patch")
    for _ in range(2):
        (gap,) = train(tiny, tmp_path, 1.0)["coverage"]["unwatched"]
        assert gap.startswith("tiny 1.6.0, which is newer than any that was tested (firstfault failed: ")


def test_under_test_a_renamed_hook_raises_unless_it_is_optional(tiny):
    with pytest.raises(AttributeError, match=r"tiny\.step"):
        patch(tiny, "step", bool)
    patch(tiny, "step", bool, optional=True)()
    assert not hasattr(tiny, "step")


def test_a_patch_is_undone_unless_another_library_has_wrapped_it(tiny):
    original = tiny.update
    undo = patch(tiny, "update", lambda update: lambda *arguments: update(*arguments))
    assert tiny.update.__wrapped__ is original
    ours, tiny.update = tiny.update, print
    undo()
    assert tiny.update is print
    tiny.update = ours
    undo()
    assert tiny.update is original


def test_our_failure_spares_the_program_and_leaves_its_traceback(tiny, tmp_path, monkeypatch, forgiving):
    break_the_check(monkeypatch)
    report = train(tiny, tmp_path, 1.0, 2.0)
    assert report["verdict"] == "unwatched"
    assert report["coverage"]["unwatched"] == ["tiny (firstfault failed: KeyError: 'secret value')"]
    (log,) = tmp_path.glob("attempt-1/internal-errors-*.log")
    assert log.read_text().count("Traceback") == 1 and ", in _check" in log.read_text()


def test_a_private_run_keeps_no_traceback(tiny, tmp_path, monkeypatch, forgiving):
    break_the_check(monkeypatch)
    with firstfault.watch(out=tmp_path, private=True):
        tiny.update(np.ones(3), 1.0)
        assert list(process.current().folder.glob("internal-errors-*")) == []
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert stored and not any(b"secret value" in content for content in stored)


def test_under_test_our_failure_is_raised(tiny, tmp_path, monkeypatch):
    break_the_check(monkeypatch)
    with pytest.raises(KeyError, match="secret value"):
        train(tiny, tmp_path, 1.0)


@pytest.mark.parametrize("error", [firstfault.Fault("stop"), SystemExit(3), KeyboardInterrupt()])
def test_a_guard_lets_a_stop_through(error, forgiving):
    with pytest.raises(type(error)), guard("anything"):
        raise error


@pytest.mark.parametrize("switch", ["0", "1"])
def test_the_debug_switch_prints_what_is_hooked_and_what_fails(tiny, tmp_path, monkeypatch, capsys, switch):
    monkeypatch.setenv("FIRSTFAULT_DEBUG", switch)
    break_the_check(monkeypatch)
    train(tiny, tmp_path, 1.0)
    printed = capsys.readouterr().err
    expected = ("watching tiny 1.4.0, tested up to 1.5", "patched tiny.update", "Traceback")
    assert [words in printed for words in expected] == [switch == "1"] * 3
