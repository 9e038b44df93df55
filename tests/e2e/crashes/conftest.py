import os
import subprocess
from pathlib import Path

import pytest
from support import wait_until


@pytest.fixture(scope="session")
def reader(tmp_path_factory):
    library = tmp_path_factory.mktemp("reader") / "libreader.so"
    subprocess.run(["c++", "-g", "-shared", "-fPIC", Path(__file__).with_name("reader.cpp"), "-o", library], check=True)
    return str(library)


@pytest.fixture
def survivors(tmp_path):
    """Lists the processes that work in this test's folder."""

    def works_here(pid):
        try:
            return os.readlink(f"/proc/{pid}/cwd") == str(tmp_path)
        except OSError:
            return False

    def find():
        return [int(pid) for pid in os.listdir("/proc") if pid.isdecimal() and works_here(pid)]

    yield find
    wait_until(lambda: not find(), 10)
