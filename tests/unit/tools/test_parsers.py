"""A short seeded run of the Python parsers that `make fuzz` gives to libFuzzer."""

import os
import random

import pytest
from parsers import PARSERS


def mutated(sound, chance):
    data, at, length = bytearray(sound), chance.randrange(len(sound)), chance.choice((1, 1, 2, 8))
    start = chance.randrange(len(sound))
    data[at : at + length] = chance.choice(
        (b"", b"\xff" * length, b"9" * length, chance.randbytes(length), sound[start : start + length])
    )
    return data


@pytest.mark.parametrize("name", PARSERS)
@pytest.mark.slow
def test_any_bytes_are_read_or_refused(tmp_path, name):
    parser = PARSERS[name]
    parser.write(path := tmp_path / parser.file)
    sound, were_read = path.read_bytes(), set()
    assert parser.check(path)
    for seed in range(10 * int(os.environ.get("MUTATIONS", 30))):
        path.write_bytes(mutated(sound, random.Random(seed)))
        were_read.add(parser.check(path))
    assert were_read == {True, False}
