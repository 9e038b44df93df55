"""The compiled part of firstfault: the engine and the tape."""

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
