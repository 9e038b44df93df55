"""For test programs that play an integration's part, so that the runner is tested without the cost of importing one."""

import sys

from firstfault._base.findings import Finding, Frame
from firstfault._runtime import process


def session():
    return process.current() or process.join_run()


def train(steps=1):
    if log := session().record("torch"):
        log.steps += steps
        log.calls += steps


def finding(**fields):
    """A fault on the caller's line."""
    caller = sys._getframe(1)
    here = Frame(caller.f_code.co_name, caller.f_code.co_filename, caller.f_lineno)
    usual = {"code": "FF0201", "kind": "nan", "cause": "why", "fix": "how", "confidence": "observed", "op": "log"}
    return Finding(**{**usual, "step": 0, "phase": "forward", "location": here, "stack": [here], **fields})
