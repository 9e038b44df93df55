import json

import pytest

from firstfault._cli import main


@pytest.fixture(autouse=True)
def own_key(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def command(capsys):
    """Runs firstfault in this process, and gives its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        return main.main(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.fixture
def compared(command):
    def compare(a, b):
        for form in ("text", "html", "json"):
            status, output, errors = command("compare", a, b, "--format", form)
            assert (status, errors) == (0, "")
        return json.loads(output)

    return compare
