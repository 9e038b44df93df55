"""The parsers that are written in Python, each with a sound input and with what must hold for any other.

As a program, it runs the one that is named under libFuzzer: parsers.py NAME CORPUS [libFuzzer's options]
"""

import json
import pickle
import sys
import tempfile
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from paths import STORED
from safetensors.numpy import save_file

TEXT = ("x.csv", "x.json", "x.jsonl")
VALUES = np.float32([[1.0, np.nan], [0.0, -1.0]])


class Parser(NamedTuple):
    file: str
    write: Callable[[Path], object]
    check: Callable[[Path], bool]  # whether it was read, and not refused


def _checkpoint(**options):
    def write(path):
        import torch

        weights = torch.tensor(VALUES)
        torch.save({"model": {"w": weights, "view": weights.T[1:]}, "steps": [1, 2.5, None]}, path, **options)

    return write


def _safetensors(path):
    save_file({"w": VALUES, "steps": np.arange(2)}, path, {"format": "pt"})


def _index(path):
    _safetensors(path.with_name("part.safetensors"))
    path.write_text(json.dumps({"weight_map": dict.fromkeys(("w", "steps"), "part.safetensors")}))


def _objects(path):
    records = np.zeros(2, [("id", "i2"), ("position", "f4", 2)])
    values = [np.float32(1), np.ma.array(VALUES), records, np.array([0.5, "a"], object), pickle.dumps(VALUES)]
    path.write_bytes(pickle.dumps(values))


def _distributed(path):
    import torch
    import torch.distributed.checkpoint

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is only one process
        torch.distributed.checkpoint.save({"w": torch.tensor(VALUES), "step": 1}, checkpoint_id=path.parent)


def _scans(path):
    import scanning

    files = scanning.scan(path)["files"]
    errors = [error for file in files for error in file["errors"]]
    assert not any("(MemoryError" in error or "(RecursionError" in error for error in errors), errors
    assert not any("may be damaged (" in error for error in errors if path.name in TEXT), errors  # our own exception
    assert scanning.output(path)[1].replace("\n", "").isprintable()
    return not errors


def _lists(path):
    from firstfault._base.errors import UsageError
    from firstfault._diagnosis.quarantine import listing

    try:
        first = listing.read(path)
    except UsageError:
        return False
    listing.write(str(path), first)
    again = listing.read(path)
    assert (again.left_out, again.checked, again.entries.keys()) == (
        first.left_out,
        first.checked,
        first.entries.keys(),
    )
    return True


def _quarantine(path):
    path.write_bytes((STORED / "quarantine.txt").read_bytes())


PARSERS = {
    "safetensors": Parser("x.safetensors", _safetensors, _scans),
    "index": Parser("x.safetensors.index.json", _index, _scans),
    "pytorch": Parser("x.pt", _checkpoint(), _scans),
    "pickle": Parser("x.pt", _checkpoint(_use_new_zipfile_serialization=False), _scans),
    "objects": Parser("x.pkl", _objects, _scans),
    "distributed": Parser(".metadata", _distributed, _scans),
    "npy": Parser("x.npy", lambda path: np.save(path, VALUES), _scans),
    "npz": Parser("x.npz", lambda path: np.savez(path, w=VALUES), _scans),
    "csv": Parser("x.csv", lambda path: path.write_text('Title\n\na,b\n1,"[2, nan]"\n"x\ny",\nTotal,3\n'), _scans),
    "json": Parser("x.json", lambda path: path.write_text('[{"a": [[1, NaN]],\n"b": "\\"1"}, null]'), _scans),
    "jsonl": Parser("x.jsonl", lambda path: path.write_text('{"a": [1e9], "b": "2"}\n{"a": [null]}\n'), _scans),
    "quarantine": Parser("quarantine.txt", _quarantine, _lists),
}


def fuzz(name, corpus, *options):
    import atheris

    from firstfault._native import find_instances

    parser = PARSERS[name]
    with tempfile.TemporaryDirectory() as folder:
        parser.write(path := Path(folder, parser.file))
        Path(corpus).mkdir(parents=True, exist_ok=True)
        Path(corpus, "sound").write_bytes(path.read_bytes())
        parser.check(path)  # which imports all that it needs
        for function in find_instances(types.FunctionType):
            if str(function.__module__).startswith(("firstfault._tools.files", "firstfault._tools.sweep")):
                atheris.instrument_func(function)

        def check(data):
            path.write_bytes(data)
            parser.check(path)

        atheris.Setup([sys.argv[0], corpus, *options], check)
        atheris.Fuzz()


if __name__ == "__main__":
    fuzz(*sys.argv[1:]) if sys.argv[1:] else print(*PARSERS)
