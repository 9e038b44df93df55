"""Runs the command line, for `python -m firstfault`."""

import contextlib
import os
import sys

# `python -m` searches the working directory first, where a project's own json.py would take the place of Python's.
with contextlib.suppress(OSError):
    if sys.path[0] == os.getcwd() and not getattr(sys.flags, "safe_path", sys.flags.isolated):
        del sys.path[0]

from firstfault._cli.main import main

sys.exit(main())
