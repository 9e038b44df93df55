"""`scan` never says "ok" of values that it did not read."""

from math import inf, nan

import h5py
import numpy as np
import pandas as pd
import pytest
from scanning import bad_cells, bad_tensors, damage, scan, scan_file

from firstfault._tools.files import text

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


def test_hdf5_values_that_are_elsewhere_raw_or_never_written(tmp_path):
    with h5py.File(other := tmp_path / "other.h5", "w") as file:
        file["x"] = [nan, 1.0]
    layout = h5py.VirtualLayout((2,), float)
    layout[:] = h5py.VirtualSource(other, "x", (2,))
    with h5py.File(path := tmp_path / "main.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file["group/link"] = h5py.ExternalLink("other.h5", "x")
        file["raw"] = np.void(b"\xc0\x7f")
        file.create_dataset("blank", (2,), float, fillvalue=nan)
    assert {line.partition(":")[0] for line in damage(path).splitlines()} == {"virtual", "group/link", "raw", "blank"}


@pytest.mark.parametrize("name", ["flax_model.msgpack", "model.onnx", "variables.data-00000-of-00001", "__0_0.distcp"])
def test_a_checkpoint_whose_weights_were_not_read_is_not_the_last_good_one(tmp_path, name):
    for step in (1, 2):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        np.save(folder / "rng.npy", [1.0])
        (folder / name).write_bytes(b"weights")
    result = scan(tmp_path)
    assert (result["status"], result["series"][0]["last_good"]) == ("unreadable", None)
