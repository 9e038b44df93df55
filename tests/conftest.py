"""Settings for every test."""

import gc
import os

import pytest
from paths import ROOT

os.environ.setdefault("FIRSTFAULT_DEBUG", "raise")
gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test as unit, integration or e2e, by its folder. Unit tests are quick unless they are marked slow."""
    for item in items:
        item.add_marker(level := item.path.relative_to(ROOT / "tests").parts[0])
        if level == "unit" and not item.get_closest_marker("slow"):
            item.add_marker("quick")


def _forbid_skip(report):
    """In CI, a test may be skipped only for lack of a GPU."""
    if os.environ.get("CI") == "true" and report.skipped and "needs CUDA" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"CI must have what a test needs: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))


def pytest_unconfigure():
    gc.freeze()  # or Python spends seconds on collecting the frameworks as it exits


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """Hide the frameworks' millions of objects from each diagnosis, which searches the heap for models."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def forgiving(monkeypatch):
    """Catch firstfault's own failures as a user's run does. Other tests have them raised."""
    monkeypatch.delenv("FIRSTFAULT_DEBUG")


@pytest.fixture(autouse=True)
def _no_notes(monkeypatch):
    """Keep what one test gives `firstfault.note` from the next."""
    monkeypatch.setattr("firstfault._base.notes.current", {})
