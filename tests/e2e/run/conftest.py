"""Gives a test's programs their helper."""

import shutil
from pathlib import Path

import pytest


@pytest.fixture
def cwd(tmp_path):
    """A folder whose programs can import `reporting`."""
    shutil.copy(Path(__file__).with_name("reporting.py"), tmp_path)
    return tmp_path
