"""Works with sets of indices, kept as ordered lists of (first, one past the last)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

Ranges = list[tuple[int, int]]


def union(*sets: Iterable[Sequence[int]]) -> Ranges:
    """Return the indices that are in any of the sets."""
    joined: Ranges = []
    for begin, end in sorted((begin, end) for ranges in sets for begin, end in ranges if begin < end):
        if joined and begin <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((begin, end))
    return joined


def without(whole: Ranges, removed: Ranges) -> Ranges:
    """Return the indices of `whole` that are not in `removed`."""
    left = []
    for begin, end in whole:
        for start, stop in removed:
            if start < end and stop > begin:
                left.append((begin, start))
                begin = stop
        left.append((begin, end))
    return union(left)


def size(ranges: Ranges) -> int:
    """Count the indices."""
    return sum(end - begin for begin, end in ranges)


def first(ranges: Ranges, count: int) -> Ranges:
    """Return the lowest `count` indices."""
    taken = []
    for begin, end in ranges:
        taken.append((begin, min(end, begin + count)))
        count = max(count - (end - begin), 0)
    return union(taken)


def spell(ranges: Ranges) -> str:
    """Write the set as a quarantine file does: "3 7-9"."""
    return " ".join(str(begin) if end == begin + 1 else f"{begin}-{end - 1}" for begin, end in ranges)
