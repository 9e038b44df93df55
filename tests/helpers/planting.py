"""Makes each function of ours that a healthy program enters raise, in turn. The program must not notice."""

import os
import sys
from unittest import mock

from verdicts import outcome

import firstfault

OURS = os.path.dirname(firstfault.__file__)


class Planted(Exception):
    pass


def _traced(program, on_entry):
    def trace(frame, event, argument):
        if frame.f_code.co_filename.startswith(OURS):
            on_entry(frame.f_code)

    def traced():
        sys.settrace(trace)
        try:
            return program()
        finally:
            sys.settrace(None)

    return outcome(traced)


@mock.patch.dict(os.environ, FIRSTFAULT_DEBUG="0")
def survives_our_failures(program, conduits, at_least, within=("",)):
    """The program returns something that `==` compares, and enters `at_least` so many functions.

    `conduits` name those that only make the program's own call, or guard a check: what they raise is the program's.
    `within` are parts of the paths of the files to try.
    """
    expected, entered, harmed, admitted = program(), {}, {}, 0
    _traced(program, lambda code: None)  # what is done once in a process
    assert _traced(program, entered.setdefault)[0] == expected
    targets = [code for code in entered if code.co_name not in conduits.split()]
    targets = [code for code in targets if not code.co_filename.endswith(("_runtime/guard.py", "_base/debug.py"))]
    targets = [code for code in targets if any(part in code.co_filename.removeprefix(OURS) for part in within)]
    assert len(targets) >= at_least, len(targets)
    for target in targets:

        def fail(code, target=target):
            if code is target:
                raise Planted

        name = f"{os.path.relpath(target.co_filename, OURS)}:{target.co_firstlineno}:{target.co_name}"
        try:
            result, report = _traced(program, fail)
        except Exception as error:
            harmed[name] = f"raised {type(error).__name__}"
            continue
        if result != expected or report["fault"]:
            harmed[name] = "changed"
        admitted += any("Planted" in gap for gap in report["coverage"]["unwatched"])
    assert not harmed, "\n".join(f"{name} {how}" for name, how in harmed.items())
    # The rest only collect details, such as the names of samples, and the checks go on without them.
    assert admitted > len(targets) / 2, (admitted, len(targets))
