"""Renders the result of a sweep, as text or as JSON."""

from __future__ import annotations

import json
import shlex
from typing import Any

from firstfault._base.terminal import counted, printable
from firstfault._diagnosis.quarantine import ranges
from firstfault._diagnosis.quarantine.identity import FILES, ROWS, STREAM
from firstfault._diagnosis.quarantine.listing import Entry, Key, Listing, Record
from firstfault._tools.sweep.causes import EARLIER, NOTE

SCHEMA = 1
_SHOWN = 5


def as_text(listing: Listing, path: str, program: list[str], is_filtered: bool) -> str:
    """List the first samples of each cause, and say what to do next."""
    source = listing.identity.source
    noun = "file" if listing.identity.name == FILES else {STREAM: "record", ROWS: "row"}.get(source, "sample")
    lines = []
    for (kind, cause), keys in listing.groups().items():
        lines.append(f"{kind}: {cause or 'added by hand'}  ({counted(len(keys), noun)})")
        width = max(len(str(key)) for key in keys[:_SHOWN])
        lines += [f"  {key!s:<{width}}  {listing.entries[key].note}".rstrip() for key in keys[:_SHOWN]]
        lines += [f"  and {len(keys) - _SHOWN:,} more", ""] if len(keys) > _SHOWN else [""]
    failed = sum(entry.kind != "manual" for entry in listing.entries.values())
    whole = listing.identity.folder or listing.identity.name
    lines.append(f"Swept {counted(_checked(listing), noun)} of {whole}: {failed or 'none'} failed.")
    lines += [f"Not read, and so not checked: {part}." for part in listing.unread]
    if any(entry.cause == EARLIER for entry in listing.entries.values()):
        lines.append(f"Others like a listed {noun} that passed these checks would pass too. Add a rule with --check.")
    kept = [entry for entry in listing.entries.values() if not entry.left_out]
    if alike := sum(entry.kind == "alike" for entry in kept):
        lines.append(f"{alike:,} of them only resemble the listed {noun}, and so many will not be left out on a guess.")
    doubted = len(kept) - alike
    if doubted and source == STREAM:
        lines.append(f"{doubted:,} of them cannot be left out: the stream fails before it gives the record.")
    elif doubted:
        advice = f"look for the cause in the code, not in the {noun}"
        lines.append(f"{doubted:,} of them passed every retry alone, and will not be left out: {advice}.")
    if listing.unchecked:
        lines.append(f"Wrote the shard {path}. Join the shards with: firstfault sweep --merge FILE...")
    elif listing.left_out and is_filtered:
        command = shlex.join(["firstfault", "run", "--quarantine", path, *(program or ["..."])])
        lines.append(f"To train without them: {command}")
    elif listing.left_out:
        lines.append(f"To train without them, pass the data through firstfault.quarantined(data, {path!r}).")
    return "".join(f"{printable(line)}\n" for line in lines)


def as_json(listing: Listing, path: str) -> str:
    """List every sample that failed, by cause."""
    causes = [
        {"kind": kind, "cause": cause, "records": [_sample(key, listing.entries[key]) for key in keys]}
        for (kind, cause), keys in listing.groups().items()
    ]
    identity = listing.identity
    about: dict[str, Any] = {
        "dataset": identity.name,
        "folder": identity.folder or None,
        "records": identity.length or None,
    }
    about |= {"unread": listing.unread} if identity.source == STREAM else {}
    result = {"schema": SCHEMA, **about, "checked": _checked(listing), "quarantine": path, "causes": causes}
    return json.dumps(result, indent=2) + "\n"


def _checked(listing: Listing) -> int:
    return listing.read or ranges.size(listing.checked)


def _sample(key: Key, entry: Entry) -> dict[str, Any]:
    note = NOTE.fullmatch(entry.note)
    return {
        **({"record": key.position, "worker": key.worker} if isinstance(key, Record) else {"record": key}),
        "left_out": entry.left_out,
        "frequency": note and note[1],
        "failures": note and int(note[2]),
        "tries": note and int(note[3]),
        "detail": (note[4] if note else entry.note) or None,
    }
