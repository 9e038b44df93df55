"""The compiled part of firstfault: the engine and the tape."""

import enum
from typing import NoReturn

class Lane(enum.Enum):
    FAULT = 0
    FACT = 1
    WARNING = 2
    SKIP = 3

class Record:
    steps: int
    calls: int
    ignored: int
    def __init__(self, path: bytes, skip_bytes: int = 0) -> None: ...
    def append(self, lane: Lane, payload: bytes, /) -> bool: ...
    def detach(self) -> None: ...

class RecordError(Exception): ...

class RecordContents:
    @property
    def pid(self) -> int: ...
    @property
    def steps(self) -> int: ...
    @property
    def calls(self) -> int: ...
    @property
    def ignored(self) -> int: ...
    @property
    def events(self) -> list[tuple[Lane, int, bytes]]: ...
    def dropped(self, lane: Lane, /) -> int: ...

def read_record(path: bytes, /) -> RecordContents: ...
def lane_bytes(path: bytes, lane: Lane, /) -> int: ...

class Supervisor:
    def __init__(self, command: list[bytes], environment: list[bytes], /) -> None: ...
    def wait(self, milliseconds: int, /) -> int | None:
        """The exit status, minus the number of the signal that ended the program, or None if it is still running."""
    def signal_all(self, signal: int, /) -> None: ...
    def bytes_written(self) -> int: ...

def die_by(signal: int, /) -> NoReturn: ...
def judge_state(name: str, stats: Stats, before: str = "unknown") -> Explanation | None:
    """Why a stored tensor is invalid. `before` is what it held when last seen valid: unknown, finite or infinite."""

class Stats:
    def __init__(
        self,
        count: int = 0,
        nan: int = 0,
        inf: int = 0,
        negative_inf: int = 0,
        first_bad: int | None = None,
        min: float = ...,
        max: float = ...,
        norm: float = 0.0,
    ) -> None: ...
    @property
    def count(self) -> int: ...
    @property
    def nan(self) -> int: ...
    @property
    def inf(self) -> int: ...
    @property
    def negative_inf(self) -> int: ...
    @property
    def first_bad(self) -> int | None: ...
    @property
    def min(self) -> float: ...
    @property
    def max(self) -> float: ...
    @property
    def norm(self) -> float: ...
    @property
    def bad(self) -> bool: ...
    def merged(self, later: Stats) -> Stats: ...

def scan(array: object, threads: int = 1) -> Stats:
    """Raises TypeError for an array that the engine cannot read in place."""

def scan_buffer(buffer: object, dtype_name: str, threads: int = 1) -> Stats:
    """Scan contiguous little-endian bytes as values of a type such as "bfloat16"."""

def is_viewable(tensor: object) -> bool:
    """Whether this is a PyTorch tensor that the engine can read in place."""

def force_tensor_fallback(forced: bool) -> None: ...
def active_isa() -> str: ...
def force_isa(name: str) -> None: ...
def supported_isas() -> list[str]: ...

class Operand:
    """An argument or a result of a kernel. `value` is a host array, a number or a list of numbers."""

    def __init__(self, name: str, value: object, mask: bool = False, made_at: str = "") -> None: ...

class Call:
    def __init__(self, op: str, kernel: str, inputs: list[Operand], outputs: list[Operand]) -> None: ...

class Explanation:
    def __init__(self, code: str, cause: str, fix: str) -> None: ...
    @property
    def code(self) -> str: ...
    @property
    def cause(self) -> str: ...
    @property
    def fix(self) -> str: ...

def explain(
    *,
    phase: str,
    call: Call,
    source: str = "operation",
    tensor: str = "",
    forward: Call | None = None,
    hidden_by: str = "",
    hidden_at: str = "",
    optimizer: str = "",
    settings: dict[str, float] = ...,
) -> Explanation:
    """The cause and the fix of the bad value that `call` made. The arguments are the engine's `Evidence`."""

def explain_clip(norm: float, dtype: str, tensors: list[tuple[str, float]], zeroed: bool) -> Explanation:
    """A clip's norm overflowed. `tensors` has each gradient's name and norm; the dominant ones are named."""

def explain_frozen(parameter: str, state: str, largest_gradient: float, dtype: str) -> Explanation: ...
def explain_skipping(count: int, scale: float, gradient: Explanation | None = None) -> Explanation: ...
