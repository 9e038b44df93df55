"""Settings for every test."""

import os

import pytest

os.environ.setdefault("FIRSTFAULT_DEBUG", "raise")


@pytest.fixture
def forgiving(monkeypatch):
    """Catch firstfault's own failures as a user's run does. Other tests have them raised."""
    monkeypatch.delenv("FIRSTFAULT_DEBUG")
