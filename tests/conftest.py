"""Settings for every test."""

import gc
import os

import pytest

os.environ.setdefault("FIRSTFAULT_DEBUG", "raise")
gc.set_threshold(50_000)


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
