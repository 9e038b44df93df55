"""Chooses the reader for a file. Its first bytes outrank its name."""

import codecs
import importlib
import os
import re
from collections.abc import Callable

from firstfault._tools.files.job import Job
from firstfault._tools.files.region import Region
from firstfault._tools.files.results import Unreadable


def _text(*suffixes: str) -> tuple[str, ...]:
    return (*suffixes, *(suffix + ".gz" for suffix in suffixes))


# The module and function of each reader, which is imported when first needed, and the suffixes of its files.
FORMATS = {
    "safetensors": ("safetensors.check", (".safetensors",)),
    "pytorch": ("pytorch.check", (".pt", ".pth", ".ckpt", ".bin", ".pt.tar", ".pth.tar")),
    "distcp": ("distributed.check", (".distcp",)),
    "pickle": ("pytorch.check_pickle", (".pkl", ".pickle")),
    "npy": ("npy.check", (".npy",)),
    "npz": ("npy.check_npz", (".npz",)),
    "hdf5": ("hdf5.check", (".h5", ".hdf5", ".hdf")),
    "keras": ("keras.check", (".keras",)),
    "index": ("shards.check", (".safetensors.index.json", ".bin.index.json")),
    "parquet": ("parquet.check", (".parquet", ".pq")),
    "csv": ("delimited.check", _text(".csv")),
    "tsv": ("delimited.check", _text(".tsv", ".tab")),
    "json": ("json.check", _text(".json")),
    "jsonl": ("json.check", _text(".jsonl", ".ndjson")),
}
OF_TENSORS = ("safetensors", "pytorch", "distcp", "pickle", "npy", "npz", "hdf5", "keras")  # these can be checkpoints
TORCH_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
METADATA = re.compile(r"(__\d+)?\.metadata")  # of a distributed checkpoint
START_BYTES = 1024
_LEAST_ASCII, _SHORTEST_TEXT = 0.85, 32
_PICKLE = re.compile(rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80[\x02\x03]([}\]]q\0|\(?c[\w.]+\n)", re.DOTALL)
_CONTROL = re.compile(rb"[\0-\x07\x0e-\x1a\x1c-\x1f]")
_FLOATS_AS_TEXT = re.compile(rb"(?i)(#.*\n)*(\s*[-+]?(\d+\.\d+(e[-+]\d+)?|nan|inf)[\s,;]){8}")


def named(path: str) -> str | None:
    """Return the format that a file's name suggests."""
    name = os.path.basename(path).lower()
    if METADATA.fullmatch(name):
        return "distcp"
    return next((key for key, (_, suffixes) in FORMATS.items() if name.endswith(suffixes)), None)


def by_content(start: bytes) -> str | None:
    """Return the binary format that starts with these bytes."""
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start.startswith(b"\x89HDF\r\n\x1a\n"):
        return "hdf5"
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    if start.startswith(b"\x80") and TORCH_LEGACY_MAGIC in start[:32]:
        return "pytorch"
    if start[4:10] == b'\0\0\0\0{"':
        return "safetensors"
    if start.startswith(b"PK\x03\x04"):
        member = start[30 : 30 + int.from_bytes(start[26:28], "little")]
        if member.endswith(b"/data.pkl"):
            return "pytorch"
        if member.endswith(b".npy"):
            return "npz"
    return "pickle" if _PICKLE.match(start) else None


def is_prose(start: bytes) -> bool:
    """Return whether a file that starts with these bytes is text, other than rows of floats."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:  # any bytes decode in these, so most of the text must be ASCII
        is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = start.decode("utf-16" if is_wide else "latin-1", "replace")
        if len(start := text.encode("ascii", "ignore")) < _LEAST_ASCII * max(len(text), _SHORTEST_TEXT):
            return False
    return not _CONTROL.search(start) and not _FLOATS_AS_TEXT.match(start)


def identify(path: str, file: Region) -> str:
    """Return a file's format, or raise `Unreadable` with what the file is instead."""
    start = file.head(START_BYTES)
    if not start:
        raise Unreadable("it is empty")
    if start.startswith(b"version https://git-lfs"):
        raise Unreadable("it is a Git LFS pointer, not the file itself: run `git lfs pull`")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise Unreadable("it is a web page, as a failed download leaves")
    name = "distcp" if named(path) == "distcp" else by_content(start) or named(path)
    if name is None:
        raise Unreadable("neither its name nor its first bytes are those of a format that scan reads")
    if name != "hdf5" and len(start) >= 16 and not any(start):  # HDF5 may reserve its first bytes
        raise Unreadable("damaged: it starts with zero bytes, as a crash or a full disk leaves")
    if name in ("csv", "tsv") and start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise Unreadable("it is a workbook or an archive, not text: export it as CSV")
    return name


def reader(name: str) -> Callable[[Job], None]:
    """Import and return the function that checks this format."""
    module, function = FORMATS[name][0].split(".")
    check: Callable[[Job], None] = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    return check
