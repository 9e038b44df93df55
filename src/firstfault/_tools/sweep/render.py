"""Renders the result of a sweep, as text or as JSON."""

from __future__ import annotations

import json
import shlex
from typing import Any

from firstfault._base.terminal import counted, printable
from firstfault._diagnosis.quarantine import ranges
from firstfault._diagnosis.quarantine.identity import FILES
from firstfault._diagnosis.quarantine.listing import Entry, Key, Listing
from firstfault._tools.sweep.causes import NOTE

SCHEMA = 1
_SHOWN = 5


def as_text(listing: Listing, path: str) -> str:
    """List the first samples of each cause, and say what to do next."""
    noun = "file" if listing.identity.name == FILES else "sample"
    lines = []
    for (kind, cause), keys in listing.groups().items():
        lines.append(f"{kind}: {cause or 'added by hand'}  ({counted(len(keys), noun)})")
        width = max(len(str(key)) for key in keys[:_SHOWN])
        lines += [f"  {key!s:<{width}}  {listing.entries[key].note}".rstrip() for key in keys[:_SHOWN]]
        lines += [f"  and {len(keys) - _SHOWN:,} more", ""] if len(keys) > _SHOWN else [""]
    failed = sum(entry.kind != "manual" for entry in listing.entries.values())
    whole = listing.identity.folder or listing.identity.name
    lines.append(f"Swept {counted(ranges.size(listing.checked), noun)} of {whole}: {failed or 'none'} failed.")
    if doubted := len(listing.entries) - len(listing.left_out):
        advice = f"look for the cause in the code, not in the {noun}"
        lines.append(f"{doubted:,} of them passed every retry alone, and will not be left out: {advice}.")
    if listing.unchecked:
        lines.append(f"Wrote the shard {path}. Join the shards with: firstfault sweep --merge FILE...")
    elif listing.left_out:
        lines.append(f"To train without them: firstfault run --quarantine {shlex.quote(path)} ...")
    return "".join(f"{printable(line)}\n" for line in lines)


def as_json(listing: Listing, path: str) -> str:
    """List every sample that failed, by cause."""
    causes = [
        {"kind": kind, "cause": cause, "records": [_sample(key, listing.entries[key]) for key in keys]}
        for (kind, cause), keys in listing.groups().items()
    ]
    identity = listing.identity
    about = {"dataset": identity.name, "folder": identity.folder or None, "records": identity.length}
    result = {"schema": SCHEMA, **about, "checked": ranges.size(listing.checked), "quarantine": path, "causes": causes}
    return json.dumps(result, indent=2) + "\n"


def _sample(key: Key, entry: Entry) -> dict[str, Any]:
    note = NOTE.fullmatch(entry.note)
    return {
        "record": key,
        "left_out": entry.left_out,
        "frequency": note and note[1],
        "failures": note and int(note[2]),
        "tries": note and int(note[3]),
        "detail": (note[4] if note else entry.note) or None,
    }
