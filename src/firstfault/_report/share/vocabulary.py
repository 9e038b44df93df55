"""Sentences of ours that may be shared. A report's own text can hold values, so it is only ever used to pick one."""

from __future__ import annotations

import builtins
import re

FRAMEWORKS = ("flwr", "jax", "keras", "numpy", "nvflare", "openfl", "tensorflow", "tf_keras", "torch")
EXCEPTIONS = frozenset(
    [name for name, each in vars(builtins).items() if isinstance(each, type) and issubclass(each, BaseException)]
) | {"JSONDecodeError", "LinAlgError", "OutOfMemoryError", "ParserError", "ResourceExhaustedError", "UnpicklingError"}
HANG_AFTER = "--hang-after"
SETTINGS = (
    "the timeout of Strategy.start",
    "the timeout of send_and_receive",
    "the ttl of each Message",
    "round_timeout in ServerConfig",
    HANG_AFTER,
)
CRASHES = {
    **{
        words: words
        for words in (
            "integer division by zero",
            "integer overflow",
            "floating-point division by zero",
            "floating-point overflow",
            "floating-point underflow",
            "an invalid floating-point operation",
            "use of a wild pointer",
            "a call through a bad function pointer",
            "use of a null pointer",
            "stack overflow",
            "access to unmapped memory",
            "access to read-only or protected memory",
            "a misaligned access",
            "a hardware memory error",
            "a mapped file is cut short",
            "shared memory is full",
            "an illegal instruction",
            "abort() was called",
            "the process raised the signal itself",
        )
    },
    "the signal was sent by process": "another process sent the signal",
    "Assertion": "a native assertion failed",
}
_GAPS = {
    "firstfault failed": "firstfault itself failed there",
    "its adapter is for version": "a version that has no adapter",
    "cannot load this firstfault": "an interpreter could not load firstfault",
    "an ignored fault reached": "the steps after an ignored fault",
    "could not write its record": "a process that could not write its record",
    "folder was deleted": "what was lost when the run's folder was deleted",
    "could not be written": "what began while the run's folder could not be written",
    "crashes and hangs": "crashes and hangs",
    "a nested run": "a nested run",
    "another SuperLink": "a run on another SuperLink",
    "not plain NumPy arrays": "the values of updates that are not plain NumPy arrays",
    "jax.pmap": "what runs under jax.pmap",
    "span several hosts": "a step whose arrays span several hosts",
    "mutable arrays": "a step that takes mutable arrays",
    "in the way of --trap": "NaNs in native code",
    "cannot read": "a record that could not be read",
    "is damaged": "a record that could not be read",
}
_OTHER_GAP = "a part that only the full report names"
GAPS = frozenset(
    prefix + gap for gap in (*_GAPS.values(), _OTHER_GAP) for prefix in ("", *(f"{name}: " for name in FRAMEWORKS))
)


def crash_in(cause: str) -> str | None:
    reason = re.search(r" got SIG\w+: (.*)", cause)
    return next((words for start, words in CRASHES.items() if reason and reason[1].startswith(start)), None)


def exception_in(text: str | None) -> str | None:
    """Its type, if Python or a common library defines it."""
    return next((word for word in re.findall(r"\w+", (text or "").partition("\n")[0]) if word in EXCEPTIONS), None)


def gap_in(line: str) -> str:
    """For a line of `coverage.unwatched`."""
    first = line.partition(" ")[0]
    gap = next((words for sign, words in _GAPS.items() if sign in line), _OTHER_GAP)
    return f"{first}: {gap}" if first in FRAMEWORKS else gap
