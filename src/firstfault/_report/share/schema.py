"""Declares the allow-list: every field of share.json. Whatever is not declared here stays with the owner."""

import signal
from typing import get_args

from firstfault._base.findings import Confidence, Kind, Phase
from firstfault._base.settings import POLICIES
from firstfault._report.share import pseudonyms, vocabulary
from firstfault._report.share.fields import Choice, Field, Flag, Group, Limit, Many, Named, Seconds, Size, Token, Whole
from firstfault._store.rounds import Stage, Status

FORMAT = "firstfault-share"
VERSION = 1
MOST_FINDINGS = 20
MOST_ROUNDS = 400
MOST_TURNS = 4000

_NAME = r"[\w./:+<>-]{1,200}(\[\.\.\.\])?"
_FILE = r"[^/].{0,299}"
_RELEASE = r"\d[\w.+-]{0,39}"
_SIGNALS = frozenset(number.name for number in signal.Signals)

_CODE = Token("Fault code", r"FF\d{4}", required=True)
_DTYPE = Token("Type", r"(b?float|u?int|complex)\d{1,3}(_e\dm\d\w{0,8})?|bool|object|str|string")
_STEP = Whole("Step", sensitive=True)
_CLIENT = Token("Client's pseudonym", pseudonyms.PATTERN)
_EXCEPTION = Choice("Type of exception", vocabulary.EXCEPTIONS)
_VALUES = Size("Number of values")
_LIMIT = Limit("Time limit, in seconds")
_SETTING = Choice("What sets the limit", vocabulary.SETTINGS)
_ASKED = Seconds("Seconds since it was asked")
_RAN = Seconds("Seconds that it ran")

FRAME: dict[str, Field] = {
    "file": Token("File", _FILE, required=True),
    "line": Whole("Line", required=True),
    "function": Token("Function", _NAME),
}
_NATIVE_FRAME: dict[str, Field] = {
    "function": Token("Function", r".{1,1000}"),
    "file": Token("File", _FILE),
    "line": Whole("Line"),
    "module": Token("Library", r"[\w.+-]{1,200}"),
    "offset": Whole("Offset in the library"),
    "runtime": Flag("Part of the C or C++ runtime"),
}
_OPERAND: dict[str, Field] = {"dtype": _DTYPE, "dimensions": Whole("Dimensions"), "values": _VALUES}
_FAULT: dict[str, Field] = {
    "code": _CODE,
    "kind": Choice("Kind", get_args(Kind), required=True),
    "confidence": Choice("How it is known", get_args(Confidence)),
    "step": _STEP,
    "round": Whole("Round"),
    "client": _CLIENT,
    "phase": Choice("Phase", get_args(Phase)),
    "op": Token("Operation", _NAME),
    "module": Token("Module", _NAME, sensitive=True),
    "tensor": Token("Tensor", _NAME, sensitive=True),
    "path": Many("From origin to symptom", Token("Name", _NAME), 40, sensitive=True),
    "location": Group("Place in the code", FRAME),
    "stack": Many("Calls, innermost first", Group("Call", FRAME), 40),
    "operands": Many("Operands", Group("Operand", _OPERAND), 8),
    "record_blamed": Flag("A test blames one sample"),
    "record_cleared": Flag("A test clears the sample that was being read"),
    "weights_intact": Flag("Caught before the weights changed"),
    "ended_by_program": Flag("The program ended by itself there"),
    "signal": Choice("Signal", _SIGNALS),
    "crash": Choice("Sort of crash", frozenset(vocabulary.CRASHES.values())),
    "in_worker": Flag("In a data-loading worker"),
    "out_of_memory": Flag("The kernel ran out of memory"),
    "native_function": _NATIVE_FRAME["function"],
    "native_stack": Many("Native calls, innermost first", Group("Call", _NATIVE_FRAME), 40),
    "waiting": Many("Where the other processes stood", Group("Place", FRAME), 8),
    "exception": _EXCEPTION,
    "own_exception": Token("Type of exception, as the program's source names it", r"[A-Za-z_]\w{0,99}"),
    "seconds": _ASKED,
    "ran": _RAN,
    "limit": _LIMIT,
    "setting": _SETTING,
}
_TURN: dict[str, Field] = {
    "client": Token(_CLIENT.label, pseudonyms.PATTERN, required=True),
    "status": Choice("What became of it", get_args(Status), required=True),
    "seconds": _ASKED,
    "ran": _RAN,
    "examples": Size("Number of examples"),
    "odd_inputs": Flag("Its model was given inputs of another shape or type than all the other clients'"),
    "exception": _EXCEPTION,
}
_ROUND: dict[str, Field] = {
    "round": Whole("Round", required=True),
    "stage": Choice("Stage", get_args(Stage), required=True),
    "asked": Whole("Clients asked", required=True),
    "answered": Whole("Clients that answered", required=True),
    "limit": _LIMIT,
    "setting": _SETTING,
    "slowest": Seconds("Seconds of the slowest"),
    "outcome": Choice("Outcome", ("aggregated", "nothing", "invalid")),
    "clients": Many("Clients", Group("Client", _TURN), MOST_TURNS),
}
_FEDERATION: dict[str, Field] = {
    "server": Choice("Server", ("running", "finished", "failed")),
    "messages": Whole("Messages that clients handled"),
    "rounds_left_out": Whole("Rounds left out for room"),
    "rounds": Many("Rounds", Group("Round", _ROUND), MOST_ROUNDS),
}
_COVERAGE: dict[str, Field] = {
    "processes": Whole("Processes", required=True),
    "steps": Size("Steps"),
    "model_calls": Size("Calls of a model"),
    "frameworks": Many("Frameworks", Choice("Framework", vocabulary.FRAMEWORKS), len(vocabulary.FRAMEWORKS)),
    "unwatched": Many("Not watched", Choice("Part", vocabulary.GAPS), 20),
}
_RUN: dict[str, Field] = {
    "state": Choice("State", ("running", "succeeded", "failed", "interrupted", "killed"), required=True),
    "signal": Choice("Ended by the signal", _SIGNALS),
    "exception": _EXCEPTION,
    "policy": Choice("What to do at a fault", POLICIES),
}
_INPUT: dict[str, Field] = {"dtype": _DTYPE, "shape": Many("Shape", Size("Dimension", ("?", *Size.choices)), 16)}
_MODEL: dict[str, Field] = {"tensors": Whole("Tensors"), "values": _VALUES, "dtypes": Many("Types", _DTYPE, 8)}
_DATASET: dict[str, Field] = {"kind": Token("Class", _NAME), "size": Size("Number of samples", required=True)}
_FACTS: dict[str, Field] = {
    "versions": Named("Versions", Token("Package", r"\w{1,40}"), Token("Version", rf"{_RELEASE}|linux-\w{{1,20}}"), 60),
    "code": Named("Source files", Token("File", _FILE), Token("Checksum", r"[0-9a-f]{4}"), 300, sensitive=True),
    "inputs": Many("The model's inputs", Group("Input", _INPUT), 8),
    "models": Many("Models", Group("Model", _MODEL), 4),
    "datasets": Many("Datasets", Group("Dataset", _DATASET), 32),
    "timings": Group("Timings", {"seconds": Seconds("Seconds in all"), "step_seconds": Seconds("Seconds for a step")}),
}
_WARNING: dict[str, Field] = {"code": _CODE, "step": _STEP, "location": Group("Place in the code", FRAME)}

SHARE = Group(
    "Shared report",
    {
        "format": Choice("Format", (FORMAT,), required=True),
        "schema": Whole("Version of the format", required=True),
        "version": Token("Version of firstfault", _RELEASE),
        "strict": Flag("Made with --strict"),
        "verdict": Choice("Verdict", ("healthy", "suspect", "fault", "error", "unwatched")),
        "stopped": Flag("A fault ended the run"),
        "skips": Size("Faults skipped"),
        "ignored": Size("Faults ignored"),
        "fault": Group("The first fault", _FAULT),
        "stopped_by": Group("The later fault that ended the run", _FAULT),
        "findings": Many("Findings", Group("A finding, which did not stop the run", _FAULT), MOST_FINDINGS),
        "warnings": Many("Warnings", Group("Warning", _WARNING), 50),
        "run": Group("The run", _RUN, required=True),
        "coverage": Group("What was watched", _COVERAGE, required=True),
        "facts": Group("The software, and sizes", _FACTS),
        "federation": Group("The federation", _FEDERATION),
    },
)
