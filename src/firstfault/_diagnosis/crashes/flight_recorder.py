"""Reads the dumps of PyTorch's flight recorder, which lists the latest collectives that a rank has called."""

from __future__ import annotations

import io
import math
import os
import pickle
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from firstfault._base.errors import UsageError
from firstfault._store.runs import read_stored

Summary = dict[str, Any]
_MOST_BYTES = 256 << 20
_MOST_GROUPS = 12
_MOST_RECENT = 4
_LONGEST_NAME = 60
_OF_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")


class _DataUnpickler(pickle.Unpickler):
    """Loads only containers, numbers and text, so that a file can run no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"a dump names no class or function, and this names {module}.{name}")


def file_prefixes(environment: Mapping[str, str]) -> list[str]:
    """Return what NCCL's watchdog may put before a rank's number to name its dump. The default varies by version."""
    if given := environment.get("TORCH_FR_DUMP_TEMP_FILE") or environment.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE"):
        return [os.path.abspath(given)]
    caches = filter(None, (environment.get("XDG_CACHE_HOME"), f"{environment.get('HOME', '/tmp')}/.cache"))
    names = ("comm_lib_trace_rank_", "nccl_trace_rank_")
    return [*(f"{cache}/torch/{name}" for cache in caches for name in names), "/tmp/nccl_trace_rank_"]


def read_file(prefixes: Iterable[str], rank: int, written_after: float, began: float) -> Summary | None:
    """Summarize the dump that this user's rank wrote after a time, if there is one that can be read."""
    for path in (f"{prefix}{rank}" for prefix in prefixes):
        try:
            if (status := os.stat(path)).st_mtime >= written_after and status.st_uid == os.getuid():
                return summarize([read_stored(path, _MOST_BYTES)], began)
        except (OSError, UsageError):
            continue
    return None


def summarize(dumps: Iterable[bytes], began: float) -> Summary | None:
    """Return how far a rank has come in each process group, counting what it called after the time `began`.

    None means that the recorder is off or has nothing, or that a dump is damaged.
    """
    groups: dict[str, dict[str, Any]] = {}
    is_unfinished = False
    try:
        for dump in (_DataUnpickler(io.BytesIO(data)).load() for data in dumps):
            members = {name: zlib.crc32(str(it["ranks"]).encode()) for name, it in dump.get("pg_config", {}).items()}
            for entry in dump.get("entries", ()):
                if entry["time_created_ns"] < began * 1e9:
                    continue
                # NCCL's watchdog retires a collective once it has completed, and gloo also when it has failed.
                is_open = not entry["retired"] and entry["state"] != "completed"
                is_unfinished |= is_open
                if not entry.get("is_p2p"):
                    _add(groups, entry, members, is_open)
    except Exception:  # whatever a damaged pickle raises
        return None
    return {"groups": dict([*groups.items()][-_MOST_GROUPS:]), "unfinished": is_unfinished} if groups else None


def _add(groups: dict[str, dict[str, Any]], entry: dict[str, Any], members: dict[str, int], is_open: bool) -> None:
    (name, description), number = entry["process_group"], int(entry["collective_seq_id"])
    backend, _, op = str(entry["profiling_name"])[:_LONGEST_NAME].rpartition(":")
    if op in _OF_EQUAL_SIZES:
        op += f" of size {sum(map(math.prod, entry['input_sizes'])):,}"
    # Each backend counts for itself, and the groups that were split from one may share a name.
    key = f"{backend} {str(name)[:_LONGEST_NAME]} {members.get(name, 0)}"
    shown = "" if description == "default_pg" else str(name)[:_LONGEST_NAME]
    group = groups[key] = groups.pop(key, {"name": shown, "unfinished": None, "recent": []})
    is_new, group["last"] = group.get("last") != number, number  # coalesced operations share a number
    if is_new and group["unfinished"] is None:  # NCCL lets a rank call many more behind the one that is stuck
        group["recent"] = [*group["recent"][1 - _MOST_RECENT :], [number, op]]
    if is_open and group["unfinished"] is None:
        group["unfinished"] = number
