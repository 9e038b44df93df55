"""Sets of indices, as ordered lists of (first, one past the last)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

Ranges = list[tuple[int, int]]


def union(*sets: Iterable[Sequence[int]]) -> Ranges:
    joined: Ranges = []
    for begin, end in sorted((begin, end) for each in sets for begin, end in each if begin < end):
        if joined and begin <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((begin, end))
    return joined


def without(whole: Ranges, removed: Ranges) -> Ranges:
    left = []
    for begin, end in whole:
        for start, stop in removed:
            if start < end and stop > begin:
                left.append((begin, start))
                begin = stop
        left.append((begin, end))
    return union(left)


def size(ranges: Ranges) -> int:
    return sum(end - begin for begin, end in ranges)


def first(ranges: Ranges, count: int) -> Ranges:
    taken = []
    for begin, end in ranges:
        taken.append((begin, min(end, begin + count)))
        count = max(count - (end - begin), 0)
    return union(taken)


def spell(ranges: Ranges) -> str:
    return " ".join(str(begin) if end == begin + 1 else f"{begin}-{end - 1}" for begin, end in ranges)
