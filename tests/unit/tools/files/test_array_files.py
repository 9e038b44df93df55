"""NumPy, HDF5 and Keras files, written by those libraries."""

import os
import shutil
import signal
import sys
from math import inf, nan

import h5py
import numpy as np
import pytest
from scanning import bad_tensors, damage, scan, scan_file
from support import plain

from firstfault._tools.files import arrays, hdf5, isolated


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 256)


def poisoned(dtype="float32"):
    values = np.ones((20, 30), dtype)
    values[13, 4] = nan
    return values


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8", ">f8", "longdouble", "<c8", ">c16"])
def test_npy_of_every_float_type(dtype, order, tmp_path):
    np.save(tmp_path / "features.npy", np.asarray(poisoned(dtype), order=order))
    assert bad_tensors(tmp_path / "features.npy") == {"features": [13, 4]}


@pytest.mark.parametrize(
    "values",
    [np.arange(5), np.array(["nan"]), np.zeros((0, 3)), np.array(1.0), np.full(2, np.finfo("longdouble").max)],
    ids=["integers", "text", "empty", "scalar", "beyond float64"],
)
def test_healthy_npy(values, tmp_path):
    np.save(tmp_path / "x.npy", values)
    assert scan_file(tmp_path / "x.npy")["status"] == "ok"


def test_records_are_named_by_field(tmp_path):
    records = np.zeros(50, [("id", "i4"), ("position", "f4", 3), ("mass", "f8")])
    records["position"][41, 2] = nan
    np.save(tmp_path / "bodies.npy", records)
    assert bad_tensors(tmp_path / "bodies.npy") == {"bodies.position": [41, 2]}


def test_a_pickled_list_of_layers(tmp_path):
    np.save(tmp_path / "update.npy", np.array([np.ones(3), poisoned()], dtype=object))
    assert bad_tensors(tmp_path / "update.npy") == {"update.1": [13, 4]}


def test_a_file_name_that_is_not_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.npy")
    np.save(path, poisoned())
    assert list(bad_tensors(path).values()) == [[13, 4]]


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_npz(savez, tmp_path):
    savez(tmp_path / "update.npz", np.ones(3), poisoned(), running_var=-np.ones(2), mask=np.array([0, -inf]))
    assert bad_tensors(tmp_path / "update.npz") == {"arr_1": [13, 4], "running_var": None}


def test_a_cut_npy_says_how_much_is_left(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, poisoned())
    os.truncate(path, path.stat().st_size - 40)
    assert damage(path) == "truncated: it holds 590 of its 600 values"


@pytest.mark.parametrize("options", [{}, {"chunks": (3, 7)}, {"compression": "gzip", "shuffle": True}])
def test_hdf5(options, tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("train/x", data=poisoned(), **options)
        file["train/y"] = np.arange(20)
        file["scale"] = 2.0
        file["names"] = ["a", "nan"]
        file["loop"] = file["/"]
        file["dangling"] = h5py.SoftLink("/nowhere")
        file.create_dataset("ragged", (3,), h5py.vlen_dtype("f4"))[1] = [1, 2, nan]
    assert bad_tensors(tmp_path / "data.h5") == {"train/x": [13, 4], "ragged": [1, 2]}


def test_a_damaged_heap_does_not_hold_up_the_scan(tmp_path, monkeypatch):
    """HDF5 walks a heap by the sizes of its objects, and may never get past one of size 0."""
    monkeypatch.setattr(isolated, "STALL_SECONDS", 0.3)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["dense/vars/0"] = np.ones(3)
        file["dense/vars"].attrs["name"] = "dense"
    data = bytearray((tmp_path / "a.h5").read_bytes())
    data[data.index(b"GCOL") + 24] = 42
    (tmp_path / "a.h5").write_bytes(data)
    np.save(tmp_path / "b.npy", poisoned())
    damaged, other = scan(tmp_path)["files"]
    assert "damaged" in damaged["errors"][0]
    assert other["status"] == "invalid"


def test_a_library_that_dies_takes_only_its_file(tmp_path, monkeypatch):
    h5py.File(tmp_path / "data.h5", "w").close()
    monkeypatch.setattr(hdf5, "_check_root", lambda *_: signal.raise_signal(signal.SIGKILL))
    assert "library ended on it (Killed" in damage(tmp_path / "data.h5")


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    h5py.File(tmp_path / "data.h5", "w").close()
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert "needs h5py: pip install 'firstfault[files]'" in damage(tmp_path / "data.h5")


KERAS_PROGRAM = """
    import keras
    import numpy as np

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), keras.layers.BatchNormalization(name="norm")])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    model.save("good.keras")
    model.layers[0].kernel.assign(np.where(np.eye(4, 3, -3), np.nan, 1))
    model.layers[1].moving_variance.assign([1, -1, 1])
    velocity = next(variable for variable in model.optimizer.variables if variable.name.endswith("bias_velocity"))
    velocity.assign([0, -1, 0])
    model.save("bad.keras")
    model.save("legacy.h5")
    model.save_weights("bad.weights.h5")

    half = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, dtype="bfloat16")])
    half.layers[0].bias.assign([0, np.nan])
    half.save("half.keras")
"""


@pytest.fixture(scope="module")
def keras_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras")
    result = plain(KERAS_PROGRAM, cwd=folder, env={"KERAS_BACKEND": "torch", "KERAS_HOME": str(folder)})
    assert result.status == 0, result.stderr
    return folder


@pytest.mark.slow
def test_keras(keras_files, tmp_path):
    assert bad_tensors(keras_files / "good.keras") == {}
    weights = {"layers/dense/vars/0 (weight)": [3, 0], "layers/batch_normalization/vars/3 (moving_variance)": None}
    assert bad_tensors(keras_files / "bad.weights.h5") == weights
    assert bad_tensors(keras_files / "bad.keras") == {**weights, "optimizer/vars/5 (Adam velocity)": None}
    assert bad_tensors(keras_files / "half.keras") == {"layers/dense/vars/1 (bias)": [1]}
    leaves = sorted(name.rpartition("/")[2] for name in bad_tensors(keras_files / "legacy.h5"))
    assert leaves == ["kernel", "moving_variance", "sequential_dense_bias_velocity"]

    cut = shutil.copy(keras_files / "good.keras", tmp_path)
    os.truncate(cut, os.path.getsize(cut) // 2)
    assert "truncated" in damage(cut)
