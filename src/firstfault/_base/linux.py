"""Holds all that the package asks of Linux beyond POSIX: /proc, control groups, prctl and the signals of pipes.

Process ids are those of our own PID namespace. Whatever cannot be read is None, 0 or empty.
"""

import contextlib
import os
import stat

from firstfault import _native
from firstfault._native import proc_folder

_PAGE = os.sysconf("SC_PAGE_SIZE")
_GROUPS = "/sys/fs/cgroup"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _number_after(text: str, name: str) -> int | None:
    words = text.split()
    return int(words[words.index(name) + 1]) if name in words[:-1] else None


def thread_names() -> list[str]:
    """Return the name of each of this process's threads, native ones included."""
    try:
        return [_read(f"/proc/self/task/{thread}/comm") for thread in os.listdir("/proc/self/task")]
    except OSError:
        return []


def vitals(pid: int) -> tuple[int, int] | None:
    """Return a living process's start time, which tells it from a later one with its id, and its resident bytes."""
    fields = _read(f"{proc_folder(pid)}/stat").rpartition(")")[2].split()
    return (int(fields[19]), int(fields[21]) * _PAGE) if fields and fields[0] not in "ZX" else None


def is_alive(pid: int, started: int | None) -> bool:
    """Return whether the process with this id and start time is still running."""
    return (vitals(pid) or (-1,))[0] == started


def descendants(pid: int) -> list[int]:
    """Return the ids of a process's children, their children, and so on."""
    return _native.descendants(pid)


def boot_id() -> str:
    """Return what tells this kernel from that of any other machine, and from itself before a restart."""
    return _read("/proc/sys/kernel/random/boot_id").strip()


def pid_namespace() -> int:
    """Return the number of our PID namespace. Once that has ended, the kernel gives its number to another."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0


def is_running(pid: int, thread: int) -> bool:
    """Return whether a thread is on a processor or waiting for one, and not asleep."""
    return _read(f"{proc_folder(pid, thread)}/stat").rpartition(")")[2].startswith(" R")


def bytes_written(pid: int) -> int:
    """Return how many bytes a process has written."""
    return _number_after(_read(f"{proc_folder(pid)}/io"), "wchar:") or 0


def processor_ticks(pid: int) -> int | None:
    """Return the processor time that a process has used, in clock ticks."""
    fields = _read(f"{proc_folder(pid)}/stat").rpartition(")")[2].split()
    return int(fields[11]) + int(fields[12]) if fields else None


def is_dumping_core(pid: int) -> bool:
    """Return whether a process has crashed and is writing its core file."""
    return _number_after(_read(f"{proc_folder(pid)}/status"), "CoreDumping:") == 1


def anonymous_bytes() -> int:
    """Return this process's resident memory that no file backs."""
    return 1024 * (_number_after(_read("/proc/self/status"), "RssAnon:") or 0)


def unshared_bytes() -> int:
    """Return the memory that this process has written to, and so does not share with a fork."""
    return 1024 * (_number_after(_read("/proc/self/smaps_rollup"), "Private_Dirty:") or 0)


def memory_usage(pid: int) -> tuple[int, int] | None:
    """Return the bytes of all the pages that a process has faulted in, and its resident bytes. None once it dies."""
    fields = _read(f"{proc_folder(pid)}/stat").rpartition(")")[2].split()
    return (int(fields[7]) * _PAGE, int(fields[21]) * _PAGE) if fields and int(fields[21]) else None


def volunteer_for_oom() -> None:
    """Ask the kernel to kill this process, and not the program, if memory runs out."""
    try:
        with open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")
    except OSError:
        pass


def signal_when_orphaned(number: int) -> None:
    """Have the kernel send this process a signal when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, number)


def die_when_closed(pipe: int) -> None:
    """Have the kernel kill this process when the writing end of this pipe is closed, or written to."""
    import fcntl
    import signal

    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent ends."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    import ctypes  # slow to import, and every watched process loads this module

    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def loaded_libraries() -> list[str]:
    """Return the paths of the shared libraries in this process."""
    rows = [line.split(maxsplit=5) for line in _read("/proc/self/maps").split("\n")]
    return sorted({row[5] for row in rows if len(row) == 6 and ".so" in row[5]})


def shared_memory() -> list[range]:
    """Return the addresses at which a write could be seen in a file or by another process."""
    rows = [line.split() for line in _read("/proc/self/maps").splitlines()]
    return [range(*(int(end, 16) for end in row[0].split("-"))) for row in rows if row[1][1::2] == "ws"]


def mapped_files() -> list[range]:
    """Return the addresses at which a file is mapped privately: its pages take no memory until they are read."""
    rows = [line.split() for line in _read("/proc/self/maps").splitlines()]
    return [range(*(int(end, 16) for end in row[0].split("-"))) for row in rows if row[1][3] == "p" and row[4] != "0"]


def devices_in_memory() -> set[str]:
    """Return the devices of the file systems that no disk holds, as MAJOR:MINOR."""
    mounts = _read("/proc/self/mountinfo").split("\n")
    return {line.split()[2] for line in mounts if line.partition(" - ")[2].startswith(("tmpfs ", "ramfs "))}


def files_being_read(pid: int) -> list[str]:
    """Return the regular files that a process has open for reading, in the order of their descriptors."""
    try:
        descriptors = sorted(map(int, os.listdir(f"{proc_folder(pid)}/fd")))
    except OSError:
        return []
    paths = []
    for descriptor in descriptors:
        link = f"{proc_folder(pid)}/fd/{descriptor}"
        try:
            if descriptor > 2 and os.lstat(link).st_mode & 0o400 and os.path.isfile(path := os.readlink(link)):
                paths.append(path)
        except OSError:
            continue
    return paths


def memory_groups(pid: int) -> list[str]:
    """Return the folders of a process's memory control group and of those above it, in cgroups 1 and 2."""
    folders = []
    for line in _read(f"{proc_folder(pid)}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            parts = path.strip("/").split("/")
            folders += [os.path.join(_GROUPS, controllers, *parts[:depth]) for depth in range(len(parts), -1, -1)]
    return folders


def _group_value(folder: str, *names: str) -> int | None:
    texts = (_read(os.path.join(folder, name)).strip() for name in names)
    return next((int(text) for text in texts if text.isdecimal() and int(text) < 1 << 60), None)


def oom_kills(group: str) -> int | None:
    """Return how many processes the kernel has killed in a control group for lack of memory."""
    texts = (_read(os.path.join(group, name)) for name in ("memory.events", "memory.oom_control"))
    return next((count for text in texts if (count := _number_after(text, "oom_kill")) is not None), None)


def group_memory(group: str) -> tuple[int, int] | None:
    """Return the bytes that a control group uses and cannot give back, and its limit. None if it has no limit."""
    if not (limit := _group_value(group, "memory.max", "memory.limit_in_bytes")):
        return None
    if (used := _group_value(group, "memory.current", "memory.usage_in_bytes")) is None:
        return None
    parts = _read(os.path.join(group, "memory.stat"))
    for cache in ("active_file", "inactive_file", "slab_reclaimable"):
        used -= _number_after(parts, f"total_{cache}") or _number_after(parts, cache) or 0
    return max(used, 0), limit


def machine_memory() -> tuple[int, int] | None:
    """Return the bytes that the machine uses and cannot give back, and all that it has."""
    text = _read("/proc/meminfo")
    total, available = _number_after(text, "MemTotal:"), _number_after(text, "MemAvailable:")
    return (1024 * (total - available), 1024 * total) if total and available is not None else None


def available_bytes() -> int:
    """Return how much more memory can be used, on this machine and within our control groups."""
    room = 1024 * (_number_after(_read("/proc/meminfo"), "MemAvailable:") or 0)
    for folder in memory_groups(os.getpid()):
        if limit := _group_value(folder, "memory.max", "memory.limit_in_bytes"):
            usage = _read(os.path.join(folder, "memory.stat"))  # the page cache can be given back
            room = min(room, limit - (_number_after(usage, "anon") or _number_after(usage, "total_rss") or 0))
    return room


def path_of_descriptor(pid: int, descriptor: int) -> str:
    """Return the path of a process's open file. Raises OSError if it is not open."""
    return os.readlink(f"{proc_folder(pid)}/fd/{descriptor}")


def files_being_written(pid: int) -> list[tuple[str, os.stat_result]]:
    """Return the files that a process has open for writing, other than for appending or as a standard stream."""
    files = []
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir(f"{proc_folder(pid)}/fd")):
            with contextlib.suppress(OSError), open(f"{proc_folder(pid)}/fdinfo/{descriptor}") as info:
                flags = int(info.read().partition("flags:")[2].split()[0], 8)
                status = os.stat(f"{proc_folder(pid)}/fd/{descriptor}")
                is_written = flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND and descriptor > 2
                if is_written and stat.S_ISREG(status.st_mode) and status.st_nlink:
                    files.append((path_of_descriptor(pid, descriptor), status))
    return files
