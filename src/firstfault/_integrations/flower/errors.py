"""Reads the error in a reply, and writes the errors with which firstfault itself answers."""

from __future__ import annotations

import re
from typing import Any

from firstfault._integrations.flower import compat
from firstfault._store.rounds import Status

# An error's text is all that a client can send in place of a reply, so these are a protocol between hosts, which may
# run other versions. They say nothing of the client's data.
STOPPED = "firstfault stopped this client at fault "
CLOSED = "firstfault has stopped this process at another client's fault"
WITHHELD = "firstfault withheld this update: "
_HOLDS = " holds "

_LONGEST = 300
_LONGEST_ERROR = 2000


class ClientStopped(RuntimeError):
    """Takes the place of the exception that stops a client, which Flower would take for the death of its process."""


def meaning(error: Any, *, expired: bool) -> tuple[Status, str | None]:
    """Return a client's status and its reason. `expired` is whether the message has outlived its ttl."""
    if error.code in compat.EXPIRED and expired:
        return "late", None
    if error.code in compat.EXPIRED + compat.NODE_GONE:
        return "died", _own_words(error.reason or "")
    return meaning_of_text(error.reason or "")


def meaning_of_text(text: str) -> tuple[Status, str | None]:
    """Return the status and the reason that an error's text gives."""
    if stopped := re.search(re.escape(STOPPED) + r"(FF\d{4})", text):
        return "stopped", stopped[1]
    if CLOSED in text:
        return "lost", CLOSED
    if text.startswith(WITHHELD):
        from firstfault._numeric.aggregation.outcome import Reason

        brief = text.removeprefix(WITHHELD)[:_LONGEST]
        tensor, _, value = brief.rpartition(_HOLDS)
        return "rejected", Reason(brief, "inf" if value == "Inf" else "nan", tensor or None)
    return "raised", _own_words(text)


def withheld(tensor: str | None, kind: str) -> str:
    """Return the text of the error that takes the place of an update with NaN or Inf."""
    return f"{WITHHELD}{tensor}{_HOLDS}{'NaN' if kind == 'nan' else 'Inf'}"


def refusal(code: int, message: str) -> str | None:
    """Describe the status with which a client of the older API answers, unless it is that of success."""
    return shortened(f"it gave the status {code}, {message}") if code else None


def _own_words(text: str) -> str:
    """Return the client's own error, without the wrapping of Flower and Ray."""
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
