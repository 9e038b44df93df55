"""Loads the report of stored run folders, and checks each file against the model as it does so.

A file that passes can be rendered, so any later exception is a bug of ours and is never blamed on the file.
"""

from __future__ import annotations

import functools
import os
from typing import Any, TypedDict

import msgspec

from firstfault._base.errors import UsageError
from firstfault._report import migration, model, paths, report
from firstfault._store import event_log, ledger, runs


def load(folder: str) -> model.Report:
    """Return the report of a run folder or an attempt, as it stands. Raise UsageError if any file is damaged."""
    loaded, damage = salvage(folder)
    if damage:
        raise UsageError(damage[0])
    return loaded


def salvage(*folders: str) -> tuple[model.Report, list[str]]:
    """Return one report of all the files that can be read in these folders, and an error for each other file."""
    parts, damage = [], list[str]()
    for attempt in {os.path.realpath(found): found for found in map(runs.find_attempt, folders)}.values():
        info = _read_info(attempt)
        if info.get("private"):
            return _load_private(attempt, info, alone=len(folders) == 1), []
        logs, damaged = event_log.load_all(attempt, check_log)
        parts.append(report.Part(attempt, info, logs))
        damage += damaged
    old_parts = [part for part in parts if "gaps" not in part.info]
    for part in old_parts:
        migration.add_gap_reasons(part)
    loaded = report.assemble(parts, damage, _read_ledger)
    if old_parts:
        migration.add_fault_fields(loaded)
    for part, run in zip(parts, loaded["hosts"] or [loaded["run"]], strict=True):
        run["folder"] = _address(part.attempt)
    return loaded, damage


def check(value: object, kind: Any, path: str, within: str = "") -> None:
    """Raise UsageError, naming the file and the field, unless the value has this type. Unknown fields pass."""
    try:
        msgspec.convert(value, kind)
        msgspec.convert({"value": value}, _JSON)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"{path} is damaged{within}: {error!s:.300}") from None


def check_log(log: event_log.Log) -> None:
    """Fill in the fields that the log's events lack, and raise UsageError if any has the wrong type."""
    for event in log.events:
        _check_event(event, _LOG_EVENTS, log.path or "the event log in memory")


def _read_ledger(path: str) -> tuple[int | None, list[dict[str, Any]]]:
    pid, events = ledger.read(path)
    check(pid, model.Int | None, path, " in its pid")
    for event in events:
        _check_event(event, _LEDGER_EVENTS, path)
    return pid, events


def _check_event(event: dict[str, Any], types: dict[str, Any], path: str) -> None:
    sort = event.get("type")
    if (kind := types.get(sort) if isinstance(sort, str) else None) is None:
        return check(event, _ANY_EVENT, path, " in an event")
    migration.add_defaults(event, kind.__annotations__)
    check(event, kind, path, f" in a `{sort}` event")


def _read_info(attempt: str) -> dict[str, Any]:
    alive = runs.has_owner(attempt)  # first, or a run that ends just now would seem killed
    info = runs.read_info(attempt)
    check(info, model.RunInfo, os.path.join(attempt, "run.json"))
    if info["exit"] is None and not alive:
        info["exit"] = {"killed": True}
    return info


def _load_private(attempt: str, info: dict[str, Any], *, alone: bool) -> model.Report:
    from firstfault._report.share import explaining, private

    if not alone:
        raise UsageError(f"{runs.address(attempt)} is a private run, which keeps no event logs to join with others")
    return explaining.as_report(private.shared_report(attempt), info, _address(attempt))


def _address(attempt: str) -> str:
    """Return the attempt's folder as seen from here, as the reader may be in another directory than the run was."""
    return paths.shorten(runs.address(attempt), os.path.realpath("."))


def _mapping(**fields: Any) -> Any:
    """Make a type of mapping with these fields. msgspec prepares such a type once, and a bare union at every call."""
    return TypedDict("Mapping", fields)  # type: ignore[operator]


_ANY_EVENT = _mapping(type=str, time=model.Int)
_LOG_EVENTS = {sort: _mapping(**fields) for sort, fields in model.LOG_EVENTS.items()}
_LEDGER_EVENTS = {sort: _mapping(time=model.Int, **fields) for sort, fields in model.LEDGER_EVENTS.items()}
# Fields that we do not know are written out again with the report, so they too must be shallow and free of NaN.
_SCALAR: Any = model.Finite | int | str | bool | None
_JSON = _mapping(value=functools.reduce(lambda inner, _: _SCALAR | list[inner] | dict[str, inner], range(7), _SCALAR))  # type: ignore[valid-type]
