"""The compiled part of firstfault: the engine and the tape."""

def judge_state(name: str, stats: Stats, before: str = "unknown") -> Explanation | None:
    """Why a stored tensor is invalid. `before` is what it held when last seen valid: unknown, finite or infinite."""
