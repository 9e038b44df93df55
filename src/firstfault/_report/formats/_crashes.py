"""Formats the lines that only a crash or a hang has."""

from __future__ import annotations

import itertools

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

    from firstfault._report.model import FaultEntry, NativeFrame

_MOST_FRAMES = 8
_MOST_PROCESSES = 8


def native_frame(frame: Mapping[str, Any]) -> str:
    """Format a native frame as its function and place."""
    return f"{frame.get('function') or '?'} {'at' if frame.get('line') else 'in'} {_native_place(frame)}"


def details(fault: FaultEntry) -> list[tuple[str, str]]:
    """Return the labelled lines on native code, worker, memory and processes. An empty label continues a line."""
    lines = _labelled("native", _native(fault["native_stack"]) or [fault["native_function"] or ""])
    if worker := fault["worker"]:
        lines.append(("worker", f"{worker['id']}, with seed {worker['seed']}"))
    if memory := fault["memory"]:
        history = [f"{size(use['bytes'])} ({_age(use['seconds_before'])})" for use in memory["history"]]
        limit = f"; the limit is {size(memory['limit'])}" if memory["limit"] else ""
        lines.append(("memory", (" -> ".join(history) or "not seen") + limit))
    others = fault["processes"][1 : _MOST_PROCESSES + 1]
    return lines + _labelled("others", [_heading(process) for process in others])


def all_stacks(processes: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the lines that show where each process stood."""
    lines = []
    for process in processes:
        lines.append(f"  {_heading(process)}")
        lines += [f"    {frame}" for frame in (*process["native_stack"], *process["python_stack"])]
    return lines


def joined(fault: FaultEntry) -> list[dict[str, Any]]:
    """Join the native and Python stacks, innermost first, and merge repeats. `own` marks the frames to look at."""
    native = list(fault["native_stack"])
    if any(not frame.get("runtime") and not _is_glue(frame) for frame in native):
        while _is_glue(native[-1]):  # how Python calls native code is the same every time
            native.pop()
    frames = [
        ("native", frame.get("function") or "?", _native_place(frame), not frame.get("runtime") and not _is_glue(frame))
        for frame in native
    ]
    frames += [
        ("Python", frame["function"], f"{frame['file']}:{frame['line']}", "-packages/" not in frame["file"])
        for frame in fault["stack"]
    ]
    return [
        {"language": language, "function": function, "place": place, "own": own, "times": len(list(same))}
        for (language, function, place, own), same in itertools.groupby(frames)
    ]


def _native_place(frame: Mapping[str, Any]) -> str:
    if frame.get("line"):
        return f"{frame.get('file')}:{frame['line']}"
    return f"{(frame.get('module') or '').rpartition('/')[2]}+{frame.get('offset', 0):#x}"


def _heading(process: Mapping[str, Any]) -> str:
    return f"{process['name']} is {process['state']}" + (f" at {process['location']}" if process["location"] else "")


def _labelled(label: str, texts: list[str]) -> list[tuple[str, str]]:
    return [("" if position else label, text) for position, text in enumerate(texts)]


def _native(stack: list[NativeFrame]) -> list[str]:
    """Format the frames from the runtime function that the faulty code called, out to where Python called in."""
    start = next((position for position, frame in enumerate(stack) if not frame.get("runtime")), 0)
    shown = stack[max(start - 1, 0) : start + 1]
    shown += itertools.takewhile(lambda frame: not _is_glue(frame), stack[start + 1 :])
    runs = [(text, len(list(same))) for text, same in itertools.groupby(map(native_frame, shown))]
    return [text if count == 1 else f"{text}, {count} times or more" for text, count in runs[:_MOST_FRAMES]]


def _is_glue(frame: NativeFrame) -> bool:
    return (frame.get("module") or "").rpartition("/")[2].startswith(("libffi", "_ctypes", "python", "libpython"))


def _age(seconds: float) -> str:
    return f"{seconds:g} s before" if seconds else "last seen"


def size(count: float) -> str:
    """Format a count of bytes."""
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
