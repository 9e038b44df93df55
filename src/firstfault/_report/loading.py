"""Loads the report of stored run folders."""

import os

from firstfault._base.errors import UsageError
from firstfault._report import checking, migration, model, report
from firstfault._report.share import explaining, store
from firstfault._store import attempts, event_log, runs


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
        alive = attempts.is_going(attempt)  # first, or a run that ends just now would seem killed
        checking.check(info := runs.read_info(attempt), model.RunInfo, os.path.join(attempt, "run.json"))
        if info["exit"] is None and not alive:
            info["exit"] = {"killed": True}
        if info.get("private") and len(folders) > 1:
            raise UsageError(f"{runs.address(attempt)} is a private run, which keeps no event logs to join with others")
        if shared := store.of_private_run(attempt):
            return explaining.as_report(shared, info, _address(attempt)), []
        logs, damaged = event_log.load_all(attempt, checking.check_log)
        parts.append(report.Part(attempt, info, logs))
        damage += damaged
    old_parts = [part for part in parts if "gaps" not in part.info]
    for part in old_parts:
        migration.add_gap_reasons(part)
    loaded = report.assemble(parts, damage)
    if old_parts:
        migration.add_fault_fields(loaded)
    for part, run in zip(parts, loaded["hosts"] or [loaded["run"]], strict=True):
        run["folder"] = _address(part.attempt)
    return loaded, damage


def _address(attempt: str) -> str:
    """Return the attempt's folder as seen from here, as the reader may be in another directory than the run was."""
    return report.shorten(runs.address(attempt), os.path.realpath("."))
