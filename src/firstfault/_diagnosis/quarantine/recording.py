"""Writes a fault's samples into the run's quarantine file, and words the commands that use it."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import itertools
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from firstfault._base import source
from firstfault._base.errors import UsageError
from firstfault._base.findings import Blamed, Finding
from firstfault._diagnosis.quarantine import applied, limits, listing
from firstfault._diagnosis.quarantine.blamed import Description
from firstfault._diagnosis.quarantine.identity import STREAM, Identity
from firstfault._diagnosis.quarantine.listing import Entry, Key, Listing, Record
from firstfault._report.report import shorten
from firstfault._store import runs

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

_SKIPPABLE = ("input", "forward", "backward", "clip")
_SKIPS = 1000  # the row comes again in every epoch
_MOST_LINES = 2
_KEY = re.compile(r"""\[(['"])(.*?)\1\]""")
_VARIABLE = re.compile(r"[^\W\d]\w*(\[('\w+'|\d+)\])?")


def record(session: Session, finding: Finding, blamed: Blamed) -> None:
    """Add the blamed samples to the lists that the run began with, write them all, and set `finding.commands`."""
    if (found := blamed.description) is None or not session.settings.run_folder:
        return
    if not session.capsule_limit:  # as in a private run: the list has indices and the names of fields
        return
    new = _listing(finding, blamed, found)
    try:
        info = runs.read_info(str(session.folder))
        paths, own = _store(session, new, counts_dropped=finding.rank is not None)
    except (OSError, UsageError) as error:
        finding.notes = [*finding.notes, f"no quarantine file was written: {getattr(error, 'strerror', error)}"]
        return
    paths = [shorten(path, info["directory"]) for path in paths]
    program = info["command"] if info["command"] != ["-"] else []
    ways = {"Train past it": _past(session, finding, blamed, paths, own, program)}
    if program and (found.is_filtered or found.is_generator or (_arrays(blamed) and new.lines)):
        timeout = (
            [f"--timeout={session.settings.hang_after:g}"]
            if finding.kind == "hang" and session.settings.hang_after
            else []
        )
        ways["Find others"] = shlex.join(["firstfault", "sweep", *timeout, "--like", paths[own], *program])
    finding.commands = [{"title": title, "command": command} for title, command in ways.items() if command]


def record_unloadable(session: Session, finding: Finding, identity: Identity) -> None:
    """Do the same for the sample of a crash or a hang, of which there is no copy."""
    record(session, finding, Blamed(identity.name, [finding.sample], "dataset", description=Description(identity)))


def _past(session: Session, finding: Finding, blamed: Blamed, paths: list[str], own: int, program: list[str]) -> str:
    """Return the command that trains without the sample, or else a line of Python, or else nothing."""
    found, options = blamed.description, list(session.settings.options)
    if program and found.is_filtered:
        return shlex.join(["firstfault", "run", *options, *_each("--quarantine", paths), *program])
    can_skip = finding.kind in ("nan", "inf", "silent") and finding.phase in _SKIPPABLE and not finding.ended_by_program
    if program and can_skip and not found.is_filtered:
        options = [option for option in options if not option.startswith(("--on-fault=", "--max-skips="))]
        options += ["--on-fault=skip", f"--max-skips={max(_SKIPS, 2 * session.max_skips)}"]
        return shlex.join(["firstfault", "run", *options, *_each("--quarantine", session.quarantine), *program])
    if names := _arrays(blamed):
        listed, start = ", ".join(names), f"import firstfault; {', '.join(names)} = "
        if len(names) == 1:
            return f"{start}firstfault.quarantined({listed}, {paths[own]!r})  # and each array that goes with it"
        return f"{start}(firstfault.quarantined(rows, {paths[own]!r}) for rows in ({listed}))  # once they are made"
    if not program and not found.identity.source:
        return f"dataset = firstfault.quarantined(dataset, {paths[own]!r})  # for the {found.identity}"
    return ""


def _each(option: str, paths: list[str]) -> list[str]:
    return [word for path in paths for word in (option, path)]


def _arrays(blamed: Blamed) -> list[str]:
    """Return the variables that hold a blamed row: the keys of its sample, or else its source.

    An attribute will not do, as it may be a replay buffer, which is filled in training.
    """
    keys = dict.fromkeys(key[2] for field in blamed.content or () if (key := _KEY.match(field.path)))
    names = list(keys) if blamed.source in keys and len(keys) > 1 else [blamed.source]
    return names if blamed.description.is_array and all(map(_VARIABLE.fullmatch, names)) else []


def _lines(finding: Finding) -> list[str]:
    """Return the user's lines at which the data is ready. A finding's own may be the earlier one that made a NaN."""
    stack = (
        finding.stack
        if finding.kind == "exception"
        else [*filter(None, [source.Place.here().location])] or finding.stack
    )
    frames = [frame for frame in stack if source.is_users(frame.file)]
    return [f"{os.path.basename(frame.file)}:{frame.line}" for frame in frames[:_MOST_LINES]]


def _listing(finding: Finding, blamed: Blamed, found: Description) -> Listing:
    """Return the list of this one fault."""
    identity = found.identity
    listed = Listing(identity, "", [(0, identity.length)], is_strict=False, column=found.column)
    fields = (blamed.content or []) if found.exact else []
    if arrays := _arrays(blamed):
        listed.arrays = arrays
        if arrays == [blamed.source]:  # a sweep gives the rows by their arrays' names, even if there is one
            fields = [dataclasses.replace(field, path=f"[{blamed.source!r}]{field.path}") for field in fields]
    if arrays or found.is_generator:
        listed.lines = _lines(finding)
    listed.limits = limits.shown_by(finding.bad_values, fields) + (limits.not_finite(fields) if arrays else [])
    if found.is_finite and not listed.limits and finding.code != "FF1303":
        listed.guesses = limits.guessed_from(fields)
    kind = {"exception": "raise" if finding.code != "FF1303" else "collate"}.get(finding.kind, finding.kind)
    where = f" at {os.path.basename(finding.location.file)}:{finding.location.line}" if finding.location else ""
    cause = f"{finding.exception_type or finding.signal or finding.code}{where}"
    note = finding.code + ("" if finding.step is None else f" at step {finding.step}")
    # Only a sample that is bad in itself is known by its outline: many a good one has the outline of any other.
    held = {field.path: field.value for field in fields}
    is_plainly_bad = not found.is_finite and finding.phase == "input" and finding.kind != "exception"
    is_plainly_bad |= any(limits.shows_in_outline(limit, held[limit.field]) for limit in listed.limits)
    digest = found.outline if is_plainly_bad and not found.is_steady else found.exact
    entry = Entry(kind if kind in listing.KINDS else "nonfinite", cause, note)
    keys = blamed.keys or [0]
    for index in keys:
        its_digest = digest if index == keys[0] else ""
        if identity.source == STREAM and index != keys[0]:
            if not is_plainly_bad:  # its position alone may be a good record's in the next pass
                continue
            its_digest = found.outline
        key: Key = Record(blamed.worker or 0, index, its_digest) if identity.source == STREAM else index
        listed.entries[key] = dataclasses.replace(entry, digest=its_digest)
    return listed


def _store(session: Session, new: Listing, counts_dropped: bool) -> tuple[list[str], int]:
    """Write one file for each dataset into the run folder. Return their paths, and the position of this list's."""
    folder, run_folder = str(session.folder), session.settings.run_folder

    def kept(position: int) -> str:
        return os.path.join(folder, runs.BLAMED, _name(position))

    with contextlib.suppress(FileExistsError):
        os.mkdir(os.path.join(folder, runs.BLAMED), runs.PRIVATE)
    with open(os.path.join(folder, runs.BLAMED, "lock"), "a") as lock:
        with contextlib.suppress(OSError):  # some file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        written = list(_read_all(kept))
        started = list(_read_all(lambda position: applied.copy_in(folder, position)))
        lists = written or started
        alike = [old for old in lists if not old.identity.difference(new.identity, {*old.entries, *new.entries})]
        own = alike[0] if alike else new
        if new.identity.source == STREAM and not counts_dropped:  # among ranks, a neighbour takes a record's place
            new.entries = {_in_whole_stream(key, started): entry for key, entry in new.entries.items()}
        for other in [*alike[1:], new] if alike else ():
            own.add(other)
        others = [old for old in lists if not any(old is one for one in alike)]
        lists = [own, *others] if not written else written if alike else [*written, own]
        paths = [os.path.join(run_folder, _name(position)) for position in range(len(lists))]
        for position, (listed, path) in enumerate(zip(lists, paths, strict=True)):
            if position >= len(written) and os.path.isfile(path):  # an earlier attempt's, or the user's
                shutil.copyfile(path, f"{path}.old")
            listing.write(kept(position), listed)
            listing.write(path, listed)
    return paths, next(position for position, listed in enumerate(lists) if listed is own)


def _in_whole_stream(key: Key, started: list[Listing]) -> Key:
    """Return a record's position with those counted that the run left out."""
    if not isinstance(key, Record):
        return key
    position = key.position
    for dropped in sorted({old for listed in started for old in listed.left_out if isinstance(old, Record)}):
        position += dropped.worker == key.worker and dropped.position <= position
    return key._replace(position=position)


def _name(position: int) -> str:
    return f"quarantine-{position + 1}.txt" if position else "quarantine.txt"


def _read_all(path_of: Callable[[int], str]) -> Iterator[Listing]:
    return map(listing.read, itertools.takewhile(os.path.exists, map(path_of, itertools.count())))
