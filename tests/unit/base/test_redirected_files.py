"""Reading one file in place of another, by each way that Python has to open it."""

import pathlib

import pytest

from firstfault._base.opened_files import redirected


def with_open(path):
    with open(path, "rb") as file:
        return file.read()


@pytest.mark.parametrize("read", [with_open, pathlib.Path.read_bytes])
def test_a_read_gets_the_other_file_only_inside_the_block(read, tmp_path):
    (other := tmp_path / "other").write_bytes(b"other")
    with redirected(lambda path: other):
        assert read(tmp_path / "missing") == b"other"
    with pytest.raises(FileNotFoundError):
        read(tmp_path / "missing")


def test_a_write_is_not_redirected(tmp_path):
    with redirected(lambda path: tmp_path / "other"):
        (tmp_path / "own").write_text("text")
    assert [path.name for path in tmp_path.iterdir()] == ["own"]
