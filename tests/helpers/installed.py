"""Tells which version of a framework is installed, for tests whose program has to be written for that version."""

import re
from importlib import metadata


def is_before(package, *version):
    return tuple(map(int, re.findall(r"\d+", metadata.version(package))[: len(version)])) < version
