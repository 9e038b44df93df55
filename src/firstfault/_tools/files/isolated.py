"""Runs a reader in a child process. On some damaged files, a native library crashes or loops for ever."""

import os
import signal
from collections.abc import Callable
from typing import NoReturn

from firstfault._base.child_process import ChildProcess, send
from firstfault._tools.files.job import Job
from firstfault._tools.files.region import Region
from firstfault._tools.files.results import Unreadable, describe

STALL_SECONDS = 30.0  # of processor time without a read, so that a slow disk is not taken for a loop


def run(job: Job, file: Region, check: Callable[[Region], None]) -> None:
    """Call `check` in a forked child, and copy its results into the job."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        _in_child(job, file, check, writer)
    child = ChildProcess(pid)
    try:
        os.close(writer)
        answers = list(child.listen(reader))
    finally:
        os.close(reader)
        status = child.end() or 0
    if status == -signal.SIGPROF:
        raise Unreadable("damaged: its format's library loops for ever on it")
    if not answers:
        ending = signal.strsignal(-status) if status < 0 else f"status {status}"
        raise Unreadable(f"it may be damaged: its format's library ended on it ({ending})")
    result, history = answers[0]
    vars(job.result).update(vars(result))
    job.history.update(history)


def _in_child(job: Job, file: Region, check: Callable[[Region], None], writer: int) -> NoReturn:
    def restart_clock(bytes_read: int) -> None:
        file.on_read(bytes_read)
        signal.setitimer(signal.ITIMER_PROF, STALL_SECONDS)

    try:
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        restart_clock(0)
        try:
            check(file.observed(restart_clock))
        except Exception as error:
            job.result.errors.append(describe(error))
        send(writer, (job.result, job.history))
        os._exit(0)
    finally:
        os._exit(1)
