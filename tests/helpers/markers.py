"""Strings and numbers that stand for private data, and a search that finds them however they were written."""

import base64
import functools
import html
import json
import re
import struct
import urllib.parse
from pathlib import Path

# Each has a stem that survives any cleaning, and most have characters that encodings change.
TEXTS = {
    "label": "Qlabelx <é&>",
    "column": "Qcolumnx",
    "file": "Qfilex é",
    "folder": "Qfolderx",
    "client": "Qclientx St. Zoë's",
    "message": 'Qmessagex "é"',
    "assertion": "Qassertx",
    "argument": "Qargumentx é",
    "environment": "Qenvironx é",
    "user": "Quserx",
    "output": "Qoutputx",
}
NUMBERS = {"value": -7391.25, "patient": 48271936, "index": 6137594, "examples": 83471, "argued": 59182736}


def _spellings(data):
    """The bytes, their hex, and the part of their base64 that is the same whatever surrounds them."""
    found = {data, data.hex().encode(), data.hex().upper().encode()}
    for before in range(3):
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            whole = encode(bytes(before) + data)
            found.add(whole[(0, 2, 3)[before] : (before + len(data)) * 8 // 6])
    return {form for form in found if form == data or len(form) >= 7}


def _of_text(text):
    escaped = {text, json.dumps(text)[1:-1], ascii(text)[1:-1], html.escape(text), urllib.parse.quote(text)}
    escaped |= {urllib.parse.quote_plus(text), html.escape(text).encode("ascii", "xmlcharrefreplace").decode()}
    for pattern in ("\\u{:04x}", "&#{};", "&#x{:x};", "%{:02X}"):
        escaped.add("".join(pattern.format(ord(char)) for char in text))
    wide = {text.encode(encoding) for encoding in ("utf-16-le", "utf-16-be", "utf-32-le")}
    return {form for data in {spelling.encode() for spelling in escaped} | wide for form in _spellings(data)}


def _of_number(number):
    size = abs(number)
    texts = {str(size), f"{size:,}", f"{size:g}", f"{size:.2e}", f"{size:.3e}"}
    texts |= {f"{size:x}"} if isinstance(size, int) else {str(int(size)) + "."}
    types = "fdiq" if isinstance(number, int) else "fd"
    raw = {struct.pack(order + kind, number) for order in "<>" for kind in types}
    return {form for text in texts for form in _of_text(text)} | {form for data in raw for form in _spellings(data)}


@functools.cache
def _forms():
    stems = {name: re.match(r"\w+", text)[0] for name, text in TEXTS.items()}
    forms = {
        name: _of_text(text) | _of_text(stems[name]) | _of_text(stems[name].lower()) for name, text in TEXTS.items()
    }
    return forms | {name: _of_number(number) for name, number in NUMBERS.items()}


def in_bytes(data):
    """The names of the markers that it holds."""
    data = data.encode() if isinstance(data, str) else data
    data = re.sub(rb"\0{32,}", bytes(16), data)  # event logs are mostly empty
    return {name for name, forms in _forms().items() if any(form in data for form in forms)}


def under(folder):
    """Those in any file's contents, name or link."""
    found = set()
    for path in Path(folder).rglob("*"):
        found |= in_bytes(str(path.relative_to(folder)))
        if path.is_symlink():
            found |= in_bytes(str(path.readlink()))
        elif path.is_file():
            found |= in_bytes(path.read_bytes())
    return found
