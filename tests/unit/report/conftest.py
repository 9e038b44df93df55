"""Gives each test a key of its own, and stored runs."""

import tarfile

import pytest
from paths import STORED


@pytest.fixture(autouse=True)
def own_key(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    """Unpack the three folders of a deployment that the first release recorded, and work beside them."""
    with tarfile.open(STORED / "ledgers.tar.gz") as archive:
        archive.extractall(tmp_path, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    monkeypatch.chdir(tmp_path)
    return ["server", "site-0", "site-1"]
