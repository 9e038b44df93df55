"""Lists the only sentences that a shared report may hold. Stored reports have them, so none may be reworded."""

import builtins
import re

from firstfault._base import import_hook

FRAMEWORKS = (*import_hook.FRAMEWORKS, "tf_keras", "nvflare", "openfl")  # no import starts the last three
EXCEPTIONS = frozenset(
    [name for name, kind in vars(builtins).items() if isinstance(kind, type) and issubclass(kind, BaseException)]
) | {"JSONDecodeError", "LinAlgError", "OutOfMemoryError", "ParserError", "ResourceExhaustedError", "UnpicklingError"}
# Those with which common libraries refuse a sample.
EXCEPTIONS |= {"AcceleratorError", "ArrowInvalid", "ArrowTypeError", "AxisError", "BadGzipFile", "BadZipFile"}
EXCEPTIONS |= {"DataLossError", "DecompressionBombError", "EmptyDataError", "InvalidArgumentError", "JaxRuntimeError"}
EXCEPTIONS |= {"LibsndfileError", "NotFoundError", "SafetensorError", "UnidentifiedImageError", "UnknownError"}
HANG_AFTER = "--hang-after"
SETTINGS = (
    "the timeout of Strategy.start",
    "the timeout of send_and_receive",
    "the ttl of each Message",
    "round_timeout in ServerConfig",
    HANG_AFTER,
)
# By the engine's code for the reason of a crash.
CRASHES = {
    "integer-division": "integer division by zero",
    "integer-overflow": "integer overflow",
    "float-division": "floating-point division by zero",
    "float-overflow": "floating-point overflow",
    "float-underflow": "floating-point underflow",
    "float-invalid": "an invalid floating-point operation",
    "wild-pointer": "use of a wild pointer",
    "bad-function-pointer": "a call through a bad function pointer",
    "null-pointer": "use of a null pointer",
    "stack-overflow": "stack overflow",
    "unmapped": "access to unmapped memory",
    "protected": "access to read-only or protected memory",
    "misaligned": "a misaligned access",
    "hardware": "a hardware memory error",
    "file-cut-short": "a mapped file is cut short",
    "shared-memory-full": "shared memory is full",
    "illegal-instruction": "an illegal instruction",
    "abort": "abort() was called",
    "raised": "the process raised the signal itself",
    "sent": "another process sent the signal",
    "assertion": "a native assertion failed",
}
# By the reason for which something was not watched.
_GAPS = {
    "own-failure": "firstfault itself failed there",
    "old-version": "a version that has no adapter",
    "missing-hook": "calls of a function that the installed version lacks",
    "cannot-load": "an interpreter could not load firstfault",
    "ignored-fault": "the steps after an ignored fault",
    "no-event-log": "a process that could not write its record",
    "folder-deleted": "what was lost when the run's folder was deleted",
    "folder-unwritable": "what began while the run's folder could not be written",
    "crashes": "crashes and hangs",
    "nested-run": "a nested run",
    "other-superlink": "a run on another SuperLink",
    "opaque-updates": "the values of updates that are not plain NumPy arrays",
    "pmap": "what runs under jax.pmap",
    "multi-host": "a step whose arrays span several hosts",
    "mutable-arrays": "a step that takes mutable arrays",
    "trap": "NaNs in native code",
    "unreadable": "a record that could not be read",
    "other": "a part that only the full report names",
}


def describe_gap(reason: str | None, framework: str | None) -> str:
    """Return the sentence for something that was not watched. It never holds an unknown reason or framework."""
    sentence = _GAPS.get(reason or "other", _GAPS["other"])
    return f"{framework}: {sentence}" if framework in FRAMEWORKS else sentence


GAPS = frozenset(describe_gap(reason, framework) for reason in _GAPS for framework in (None, *FRAMEWORKS))


def exception_in(text: str | None) -> str | None:
    """Return the type that a program's error message names, if Python or a common library defines it."""
    return next((word for word in re.findall(r"\w+", (text or "").partition("\n")[0]) if word in EXCEPTIONS), None)
