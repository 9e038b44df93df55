"""Shows the progress of a long command on stderr."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from firstfault._base.terminal import is_screen


@contextmanager
def progress_bar(total: int | None, **options: Any) -> Iterator[Any]:
    """Yield a tqdm bar with these options, and erase it at the end. Yield None if stderr is not a terminal."""
    if not is_screen(sys.stderr) or os.environ.get("TERM") == "dumb":
        yield None
        return
    from tqdm import tqdm  # type: ignore[import-untyped]

    # The commands that show a bar also fork, so tqdm must start no thread and share no semaphore.
    tqdm.monitor_interval = 0
    tqdm.set_lock(threading.RLock())
    with tqdm(total=total, leave=False, dynamic_ncols=True, miniters=0, **options) as bar:
        yield bar
