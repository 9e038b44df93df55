"""The lines that only a crash or a hang has."""

from __future__ import annotations

import itertools

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_FRAMES = 8
_MOST_PROCESSES = 8


def native_frame(frame: dict[str, Any]) -> str:
    return f"{frame['function'] or '?'} {'at' if frame.get('line') else 'in'} {_native_place(frame)}"


def details(fault: dict[str, Any]) -> list[tuple[str, str]]:
    """A line with no label continues the one before it."""
    lines = _labelled("native", _native(fault["native_stack"]) or [fault["native_function"] or ""])
    if worker := fault.get("worker"):
        lines.append(("worker", f"{worker['id']}, with seed {worker['seed']}"))
    if memory := fault.get("memory"):
        history = [f"{_size(each['bytes'])} ({each['seconds_before']:g} s before)" for each in memory["history"]]
        limit = f"; the limit is {_size(memory['limit'])}" if memory["limit"] else ""
        lines.append(("memory", (" -> ".join(history).replace("(0 s before)", "(last seen)") or "not seen") + limit))
    others = (fault.get("processes") or [])[1 : _MOST_PROCESSES + 1]
    return lines + _labelled("others", [_heading(process) for process in others])


def all_stacks(processes: list[dict[str, Any]]) -> list[str]:
    lines = []
    for process in processes:
        lines.append(f"  {_heading(process)}")
        lines += [f"    {frame}" for frame in (*process["native_stack"], *process["python_stack"])]
    return lines


def joined(fault: dict[str, Any]) -> list[dict[str, Any]]:
    """One stack, innermost first, with a run of equal frames as one. `own` marks those to look at."""
    native = list(fault["native_stack"])
    if any(not frame.get("runtime") and not _is_glue(frame) for frame in native):
        while _is_glue(native[-1]):  # how Python calls native code is the same every time
            native.pop()
    frames = [
        ("native", frame["function"] or "?", _native_place(frame), not frame.get("runtime") and not _is_glue(frame))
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


def _native_place(frame: dict[str, Any]) -> str:
    if frame.get("line"):
        return f"{frame['file']}:{frame['line']}"
    return f"{(frame.get('module') or '').rpartition('/')[2]}+{frame.get('offset', 0):#x}"


def _heading(process: dict[str, Any]) -> str:
    return f"{process['name']} is {process['state']}" + (f" at {process['location']}" if process["location"] else "")


def _labelled(label: str, texts: list[str]) -> list[tuple[str, str]]:
    return [("" if position else label, text) for position, text in enumerate(texts)]


def _native(stack: list[dict[str, Any]]) -> list[str]:
    """From the runtime function that the culprit called, to where Python called in."""
    start = next((position for position, frame in enumerate(stack) if not frame.get("runtime")), 0)
    shown = stack[max(start - 1, 0) : start + 1]
    shown += itertools.takewhile(lambda frame: not _is_glue(frame), stack[start + 1 :])
    runs = [(text, len(list(same))) for text, same in itertools.groupby(map(native_frame, shown))]
    return [text if count == 1 else f"{text}, {count} times or more" for text, count in runs[:_MOST_FRAMES]]


def _is_glue(frame: dict[str, Any]) -> bool:
    return (frame.get("module") or "").rpartition("/")[2].startswith(("libffi", "_ctypes", "python", "libpython"))


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
