"""What an error in a reply means, and the errors with which firstfault itself answers."""

from __future__ import annotations

import re
from typing import Any

from firstfault._store.rounds import Status

# These go to the server, so they say nothing of the client's data.
STOPPED = "firstfault stopped this client at fault "
CLOSED = "firstfault has stopped this process at another client's fault"
WITHHELD = "firstfault withheld this update: "

_EXPIRED, _GONE = (3, 4), (5, 8)  # Flower's ErrorCode
_LONGEST = 300
_LONGEST_ERROR = 2000


class ClientStopped(RuntimeError):
    """Takes the place of the exception that stops a client, which Flower would take for the death of its process."""


def meaning(error: Any, *, expired: bool) -> tuple[Status, str | None]:
    """`expired` is whether the message has outlived its ttl."""
    if error.code in _EXPIRED and expired:
        return "late", None
    if error.code in _EXPIRED + _GONE:
        return "died", gist(error.reason or "")
    return meaning_of_text(error.reason or "")


def meaning_of_text(text: str) -> tuple[Status, str | None]:
    if stopped := re.search(re.escape(STOPPED) + r"(FF\d{4})", text):
        return "stopped", stopped[1]
    if CLOSED in text:
        return "lost", CLOSED
    if text.startswith(WITHHELD):
        return "rejected", text.removeprefix(WITHHELD)[:_LONGEST]
    return "raised", gist(text)


def gist(text: str) -> str:
    """The client's own words, without the wrapping of Flower and Ray."""
    text = re.sub(r"\x1b\[[\d;]*m", "", text)
    kind = ""
    if wrapped := re.fullmatch(r"<class '([^']*)'>:<'(.*)'>", text, re.DOTALL):
        kind, text = wrapped[1].rpartition(".")[2], wrapped[2]
    before, found, after = text.rpartition("ClientAppException occurred. Message: ")
    if found:
        said = f":\\s*{re.escape(after.strip())}" if after.strip() else ""
        cause = re.search(rf"^([\w.]+){said}\s+The above exception", before, re.MULTILINE)
        kind, text = cause[1].rpartition(".")[2] if cause else "", after
    return shortened(": ".join(filter(None, (kind, text.strip()))))


def shortened(error: str) -> str:
    """Keep both ends of a very long error: its first line says what failed, and its last often says why."""
    half = _LONGEST_ERROR // 2
    return error if len(error) <= _LONGEST_ERROR else f"{error[:half]} [...] {error[-half:]}"
