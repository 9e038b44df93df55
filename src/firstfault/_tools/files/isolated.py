"""Runs a reader in a child process. On some damaged files, a native library crashes or loops for ever."""

import os
import pickle
import signal
from collections.abc import Callable
from typing import NoReturn

from firstfault._tools.files.job import Job
from firstfault._tools.files.region import Region
from firstfault._tools.files.results import Unreadable, describe

STALL_SECONDS = 30.0  # of processor time without a read, so that a slow disk is not taken for a loop


def run(job: Job, file: Region, check: Callable[[Region], None]) -> None:
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        _in_child(job, file, check, writer)
    try:
        os.close(writer)
        with open(reader, "rb") as pipe:
            answer = pipe.read()
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == -signal.SIGPROF:
        raise Unreadable("damaged: its format's library goes round in circles on it")
    if status != 0:
        ending = signal.strsignal(-status) if status < 0 else f"status {status}"
        raise Unreadable(f"it may be damaged: its format's library ended on it ({ending})")
    result, history = pickle.loads(answer)
    vars(job.result).update(vars(result))
    job.history.update(history)


def _in_child(job: Job, file: Region, check: Callable[[Region], None], writer: int) -> NoReturn:
    def restart_clock() -> None:
        signal.setitimer(signal.ITIMER_PROF, STALL_SECONDS)

    try:
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        restart_clock()
        try:
            check(file.observed(restart_clock))
        except Exception as error:
            job.result.errors.append(describe(error))
        with open(writer, "wb") as pipe:
            pickle.dump((job.result, job.history), pipe)
        os._exit(0)
    finally:
        os._exit(1)
