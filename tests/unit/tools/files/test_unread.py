"""`scan` never says "ok" of values that it did not read."""

import array
import io
import os
import pickle
import zipfile
from math import inf, nan

import cloudpickle
import h5py
import joblib
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import torch
from scanning import bad_cells, bad_tensors, damage, scan, scan_file
from support import plain

from firstfault._tools.files import text
from firstfault._tools.files.scanner import scan_paths

LISTS = {
    "list": list,
    "tuple": tuple,
    "array": np.array,
    "nested": lambda values: np.array([values]),
    "scalars": lambda values: [np.float32(value) for value in values],
    "tensor": lambda values: f"tensor({values}, dtype=torch.float16)",
    "json": lambda values: str(values).replace("nan", "NaN").replace("inf", "Infinity"),
}


@pytest.mark.parametrize("form", LISTS)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_list_inside_a_csv_cell(tmp_path, form, delimiter):
    rows = [[0.5] * 300, [0.25] * 299 + [nan], [-inf, 1.0, inf], [1.0, 2.0]]
    remarks = ["[nan] is a bread", "(inf)ormal", "['nan', 'inf']", "tan(inf)"]
    frame = pd.DataFrame({"id": range(4), "embedding": list(map(LISTS[form], rows)), "remark": remarks})
    frame.to_csv(tmp_path / "t.csv", sep=delimiter, index=False)
    assert bad_cells(tmp_path / "t.csv") == [("FF0801", "embedding", 3, 1)]


def test_a_list_that_is_read_in_pieces_and_has_a_gap(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", 7)
    (tmp_path / "t.csv").write_text("id,values\n" + '1,"[1.5, 2.5]"\n' * 200 + '2,"[1.5, None]"\n')
    assert bad_cells(tmp_path / "t.csv") == [("FF0802", "values", 1, 200)]
    assert scan_file(tmp_path / "t.csv")["values"] == 201 * 3


def test_every_array_that_was_saved_to_one_npy_file(tmp_path):
    with open(path := tmp_path / "log.npy", "wb") as file:
        for values in ([1.0], [2.0], [3.0, nan]):
            np.save(file, values)
    assert bad_tensors(path) == {"log (array 3)": [1]}
    np.save(path, [1.0])
    path.write_bytes(path.read_bytes() + np.array([nan]).tobytes())
    assert "not checked" in damage(path)


@pytest.fixture
def linked(tmp_path):
    """An HDF5 file whose values are all in other files of its folder."""
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["x"] = [1.0, nan]
        file["layer/kernel"] = [[nan]]
        file["layer/back"] = h5py.ExternalLink("main.h5", "/")
    np.float64([0, 1, 2, nan]).tofile(tmp_path / "values.raw")
    layout = h5py.VirtualLayout((2, 2), float)
    layout[1] = h5py.VirtualSource("other.h5", "x", (2,))
    with h5py.File(tmp_path / "main.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout, fillvalue=0)
        file["group/link"] = h5py.ExternalLink("other.h5", "x")
        file["layer"] = h5py.ExternalLink("other.h5", "layer")
        file.create_dataset("raw", (3,), float, external=[("values.raw", 8, 24)])
    return tmp_path / "main.h5"


def test_hdf5_values_in_other_files(linked):
    assert bad_tensors(linked) == {"virtual": [1, 1], "group/link": [1], "layer/kernel": [0, 0], "raw": [2]}


@pytest.mark.parametrize(("spoil", "word"), [(os.unlink, "missing"), (lambda path: os.truncate(path, 20), "truncated")])
def test_hdf5_values_in_files_that_are_not_whole(linked, spoil, word):
    spoil(linked.with_name("other.h5"))
    spoil(linked.with_name("values.raw"))
    lines = damage(linked).splitlines()
    assert {line.partition(":")[0] for line in lines if word in line} == {"virtual", "group/link", "layer", "raw"}


def test_hdf5_fill_values(tmp_path):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file.create_dataset("blank", (2,), float, fillvalue=nan)
        file.create_dataset("begun", (9,), float, fillvalue=nan, chunks=(2,))[:4] = 1
        file.create_dataset("complex", (2,), complex, fillvalue=complex(0, nan))
        file.create_dataset("records", (2,), kind := np.dtype("i4,f4"), fillvalue=np.array((1, nan), kind))
        file.create_dataset("zeros", (10**7, 10**7), float, chunks=(10, 10))
        file.create_dataset("done", data=[1.0], fillvalue=nan).attrs["_FillValue"] = nan
    assert bad_tensors(path) == {"blank": [0], "begun": [4], "complex": [0], "records.f1": [0]}


def test_hdf5_types_that_hold_floats(tmp_path):
    ragged, pair = h5py.vlen_dtype("f4"), np.dtype([("id", "i4"), ("mass", "f4")])
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file.create_dataset("array", (4,), ("f4", (2, 3)))[2] = [[0, 0, 0], [0, nan, 0]]
        tracks = np.array([(1.0, np.float32([1])), (2.0, np.float32([1, 2, nan]))], [("t", "f8"), ("hits", ragged)])
        file["tracks"] = tracks
        file.create_dataset("waves", (2,), h5py.vlen_dtype("c8"))[1] = np.complex64([1, complex(1, nan), 1])
        events = file.create_dataset("events", (3,), h5py.vlen_dtype(pair))
        for row, mass in enumerate((1, 2, nan)):
            events[row] = np.array([(1, 1), (2, mass)], pair)
        file.create_dataset("lone", (), ragged)[()] = np.float32([1, nan])
        file["saved"] = np.void(pickle.dumps({"w": np.float32([nan])}))
        file["nothing"] = h5py.Empty("f4")
    expected = {"array": [2, 1, 1], "tracks.hits": [1, 2], "waves": [1, 1], "events.mass": [2, 1], "lone": [1]}
    assert bad_tensors(path) == {**expected, "saved.w": [0]}


def test_hdf5_attributes(tmp_path):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file.attrs.update(scale=nan, name="nan", best_loss=inf, empty=h5py.Empty("f4"), sizes=[1, 2])
        file.create_group("norm").attrs["mean"] = [[0.0, nan]]
        file.create_dataset("ids", data=[1]).attrs["offset"] = np.float16([nan])
    assert bad_tensors(path) == {"@scale": None, "norm@mean": [0, 1], "ids@offset": [0]}


def test_raw_bytes_are_not_ok(tmp_path):
    records = np.zeros(2, [("id", "i4"), ("half", "V2")])
    np.save(tmp_path / "x.npy", records)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.update(raw=np.void(b"\xc0\x7f"), records=records)
    assert damage(tmp_path / "x.npy").startswith("x.half: not checked")
    assert [line.partition(": not")[0] for line in damage(tmp_path / "x.h5").splitlines()] == ["raw", "records.half"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([[1.0, "a"], [None, nan]], object, order="F"), {"x": [1, 1]}),
        (np.array([[1.0], [2, 3.0, nan]], object), {"x.1": [2]}),
        (np.array([np.float32(1), np.float32(nan)], object), {"x.1": None}),
        ({"w": [[0.5, nan]], "b": nan, "best_loss": inf}, {"x.w.0": [1], "x.b": None}),
        ({"w": torch.tensor([[0, nan]]).T}, {"x.w": [1, 0]}),
        (np.array([("a", 1.0), ("b", nan)], "O,f8"), {"x.1": [1]}),
        (np.array(["a", 1.5, None], object), {}),
    ],
    ids=["floats", "ragged", "scalars", "dict", "tensor", "records", "healthy"],
)
def test_an_npy_of_objects(tmp_path, values, expected):
    np.save(tmp_path / "x.npy", values)
    assert bad_tensors(tmp_path / "x.npy") == expected


def as_bytes(save, value):
    save(value, stream := io.BytesIO())
    return stream.getvalue()


def with_attribute(value):
    tensor = torch.ones(1)
    tensor.scale = value
    return tensor


PICKLED = {
    "scalar": (np.float32, "w", None),
    "complex scalar": (np.complex128, "w", None),
    "bfloat16": (lambda bad: np.array([1, bad], ml_dtypes.bfloat16), "w", [1]),
    "float8": (lambda bad: np.array([1, bad], ml_dtypes.float8_e4m3fnuz), "w", [1]),
    "records": (lambda bad: np.array([(1, [0, 0]), (2, [0, bad])], "i2,(2,)>f4"), "w.f1", [1, 1]),
    "masked": (lambda bad: np.ma.array([nan, 1, bad], mask=[1, 0, 0]), "w", [2]),
    "transposed": (lambda bad: np.array([[[0, 0, bad], [0, 0, 0]]] * 2).transpose(1, 2, 0), "w", [0, 2, 0]),
    "array module": (lambda bad: array.array("f", [1, bad]), "w", [1]),
    "key": (lambda bad: {torch.tensor([bad]): 1}, "w.0 (key)", [0]),
    "attribute": (lambda bad: with_attribute(torch.tensor([bad])), "w.scale", [0]),
    "saved in bytes": (lambda bad: as_bytes(torch.save, {"amax": torch.tensor([bad])}), "w.amax", [0]),
    "pickled in bytes": (lambda bad: bytearray(pickle.dumps([np.array([bad])])), "w.0", [0]),
}
SAVERS = {
    "x.pt": torch.save,
    "x.pth": lambda value, file: torch.save(value, file, _use_new_zipfile_serialization=False),
    "x.pkl": lambda value, file: pickle.dump(value, file, 5),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("kind", PICKLED)
def test_numbers_in_pickled_objects(tmp_path, name, kind):
    make, tensor, index = PICKLED[kind]
    for value, expected in ((1.0, {}), (nan, {tensor: index})):
        (tmp_path / name).write_bytes(as_bytes(SAVERS[name], {"w": make(value)}))
        assert bad_tensors(tmp_path / name) == expected


@pytest.mark.slow
def test_a_pickled_jax_array(tmp_path):
    source = "import pickle, jax.numpy as jnp; pickle.dump({'w': jnp.array([1, jnp.nan])}, open('x.pkl', 'wb'))"
    assert plain(source, cwd=tmp_path).status == 0
    assert bad_tensors(tmp_path / "x.pkl") == {"w": [1]}


class Booster:
    def __init__(self):
        self.trees = np.float32([nan] * 100).tobytes()


def test_pickled_objects_whose_values_cannot_be_read(tmp_path):
    torch.save({"model": Booster(), "lazy": torch.ones(2, device="meta")}, path := tmp_path / "x.pt")
    assert damage(path).splitlines() == [
        "model.trees: not checked: it holds 400 bytes in no format that scan reads",
        "lazy: it has no values: it was saved from the meta device",
    ]
    joblib.dump({"w": np.float32([nan])}, path := tmp_path / "x.pkl")
    assert "joblib" in damage(path)


def test_bytes_that_are_no_values_are_ok(tmp_path):
    def schedule(step, rates=(0.1, 0.2)):
        return [rate * min(step, 100) / 100 if step < 1000 else rate * 0.5 ** (step // 1000) for rate in rates] * step

    state = {"digest": os.urandom(64), "vocabulary": b'{"a": 1}' * 50, "rng": np.random.default_rng(0), "f": schedule}
    (tmp_path / "x.pkl").write_bytes(cloudpickle.dumps(state))
    assert bad_tensors(tmp_path / "x.pkl") == {}


@pytest.mark.parametrize(
    ("name", "save", "expected"),
    [
        ("x.pt", torch.save, "(save 2).w"),
        ("x.npz", lambda value, file: np.savez(file, **value), "(save 2).w"),
        ("x.pkl", pickle.dump, "(object 2).w"),
    ],
)
def test_every_save_to_one_file(tmp_path, name, save, expected):
    saves = [as_bytes(save, {"w": torch.tensor([1, value])}) for value in (1, nan, 1)]
    (tmp_path / name).write_bytes(b"".join(saves))
    assert bad_tensors(tmp_path / name) == {expected: [1]}


@pytest.mark.parametrize("name", [*SAVERS, "x.npz"])
def test_bytes_after_the_end_are_not_ok(tmp_path, name):
    saved = as_bytes(SAVERS.get(name, lambda value, file: np.savez(file, value)), torch.ones(2))
    (tmp_path / name).write_bytes(saved + np.float32([nan] * 10).tobytes())
    assert damage(tmp_path / name)


@pytest.mark.parametrize("name", ["x.pt", "x.npz"])
def test_other_members_of_an_archive(tmp_path, name):
    (tmp_path / name).write_bytes(as_bytes(SAVERS.get(name, lambda value, file: np.savez(file, value)), torch.ones(2)))
    with zipfile.ZipFile(tmp_path / name, "a") as archive:
        archive.writestr("readme", "a model")
        archive.writestr("ema", as_bytes(torch.save, {"w": torch.tensor([nan])}))
        archive.writestr("blob", np.float32([nan]).tobytes())
    result = scan_file(tmp_path / name)
    assert [problem["tensor"] for problem in result["problems"]] == ["ema.w"]
    assert [error.partition(": ")[0] for error in result["errors"]] == ["blob"]


def test_parquet_files_joined_end_to_end_and_a_column_of_bytes(tmp_path):
    parts = [pd.DataFrame({"x": [value], "image": [b"png"]}).to_parquet(compression=None) for value in (1.0, inf)]
    (path := tmp_path / "x.parquet").write_bytes(parts[0])
    assert scan_file(path)["notes"] == ["column 'image' holds raw bytes, which were not read"]
    path.write_bytes(b"".join(parts))
    assert "joined end to end" in damage(path)


def two_checkpoints(folder, pattern="checkpoint-{}"):
    for step in (1, 2):
        (newest := folder / pattern.format(step)).mkdir()
        torch.save(torch.ones(1), newest / "rng.pt")
        (newest / "merges.txt").write_text("a b")
        (newest / "tokenizer.model").write_bytes(bytes(range(256)))
    return newest


@pytest.mark.parametrize("pattern", ["checkpoint-{}", "{}"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, b"weights") for name in ("flax_model.msgpack", "model.onnx", "variables.data-00000-of-00001")),
        *((name, np.float32([nan] * 9).tobytes()) for name in ("model.weights", "model.bin", "params/0", "x.pt.gz")),
        ("weights.txt", b"0.5 nan 1.0e-03\n" * 5),
        ("model", as_bytes(torch.save, torch.tensor(nan))),
        ("model.pkl", pickle.dumps(np.float32([nan]))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_checkpoint_with_weights_in_any_other_file_is_not_the_last_good_one(tmp_path, pattern, name, content):
    newest = two_checkpoints(tmp_path, pattern)
    assert scan(tmp_path)["series"][0]["last_good"] == str(newest)
    (newest / name).parent.mkdir(exist_ok=True)
    (newest / name).write_bytes(content)
    result = scan(tmp_path)
    assert result["series"][0]["last_good"] == str(tmp_path / pattern.format(1))
    assert [file["path"] for file in result["files"] if file["status"] != "ok"] == [str(newest / name)]


def test_unknown_files_with_numbers_are_no_series_of_their_own(tmp_path):
    newest = two_checkpoints(tmp_path, "{}")
    for name in ("model_0.weights", "model_1.weights"):
        (newest / name).write_bytes(bytes(9))
    assert [series["last_good"] for series in scan(tmp_path)["series"]] == [str(tmp_path / "1")]


def test_an_unknown_file_in_a_lone_checkpoint(tmp_path):
    (two_checkpoints(tmp_path) / "model.weights").write_bytes(bytes(9))
    result = scan(tmp_path / "checkpoint-2")
    assert (result["status"], result["skipped"]) == ("unreadable", 2)


def test_a_damaged_shard_that_only_its_index_names(tmp_path):
    (tmp_path / "part.bin").write_bytes(bytes(100))
    (tmp_path / "model.bin.index.json").write_text('{"weight_map": {"w": "part.bin"}}')
    assert [file["status"] for file in scan(tmp_path)["files"]] == ["ok", "unreadable"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_notes_in_another_encoding_do_not_spoil_a_checkpoint(tmp_path, encoding):
    for step in (1, 2):
        (folder := tmp_path / f"step-{step}").mkdir()
        np.save(folder / "weights.npy", np.ones(3))
        (folder / "notes.txt").write_text("Entraîné à 20 °C, with the larger batch\n", encoding)
    assert scan_paths([str(tmp_path)]).series[0].last_good == str(folder)
    np.float32([1.1, nan] * 9).tofile(folder / "notes.txt")
    assert scan_paths([str(tmp_path)]).series[0].first_bad == str(folder)


def test_the_shards_of_keras_weights_are_one_checkpoint(tmp_path):
    def save(epoch, values):
        (tmp_path / f"epoch-{epoch}.weights.json").write_text('{"weight_map": {}}')
        for shard, value in enumerate(values):
            with h5py.File(tmp_path / f"epoch-{epoch}_{shard:05}.weights.h5", "w") as file:
                file[f"layers/dense_{shard}/vars/0"] = [value]
        return [(run.last_good, run.first_bad) for run in scan_paths([str(tmp_path)]).series]

    assert save(1, [1.0, 1.0]) == []
    assert save(2, [nan, 1.0]) == [tuple(str(tmp_path / f"epoch-{epoch}.weights.json") for epoch in (1, 2))]
