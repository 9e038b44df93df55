"""Folders, series of checkpoints, damage in every format, and what the terminal shows."""

import fcntl
import os
import pty
import random
import struct
import sys
import termios
from math import inf, nan
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from scanning import damage, output, scan, scan_file
from support import FIRSTFAULT, execute, firstfault


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def checkpoint(path, value=1.0, name="fc.weight"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (save_file if path.endswith(".safetensors") else torch.save)({name: torch.tensor([1.0, value])}, path)


def good_and_bad(*arguments):
    return [(series["last_good"], series["first_bad"]) for series in scan(*arguments)["series"]]


def test_a_folder_as_the_user_sees_it():
    checkpoint("run/epoch-9.pt")
    checkpoint("run/epoch-10.pt", nan)
    Path("run/empty.npy").touch()
    Path("run/notes.txt").touch()
    result = firstfault("scan", "run", cwd=".")
    assert (result.status, result.stderr) == (3, "")
    assert [line for line in result.stdout.splitlines() if not line.startswith("  fix: ")] == [
        "run/empty.npy: unreadable",
        "  error: it is empty",
        "run/epoch-9.pt: ok (pytorch, 1 tensor, 2 values)",
        "run/epoch-10.pt: invalid (pytorch, 1 tensor, 2 values)",
        "  fault[FF0603]: fc.weight was finite and now holds NaN in 1 of its 2 values. First bad index: [1].",
        "",
        "Series of 2 checkpoints, from run/epoch-9.pt to run/epoch-10.pt",
        "  last good: run/epoch-9.pt",
        "  first bad: run/epoch-10.pt",
        "",
        "3 files: 1 invalid, 1 unreadable, 1 ok; skipped 1 file of other formats",
    ]


def test_exit_statuses():
    checkpoint("good.pt")
    checkpoint("bad.pt", nan)
    os.mkdir("empty")
    os.mkfifo("pipe.csv")
    assert output("good.pt")[0] == 0
    assert output("absent.pt", "bad.pt")[0] == 3
    for unreadable in ("absent.pt", "empty", "pipe.csv"):
        assert output(unreadable, "good.pt")[0] == 2
    assert output()[0] == output("--delimiter", "ab", "good.pt")[0] == 2


def test_checkpoints_need_no_library():
    checkpoint("a.pt", nan)
    checkpoint("b.safetensors", nan)
    program = "import sys; sys.modules.update(dict.fromkeys(['torch', 'numpy', 'safetensors']))\n"
    program += "from firstfault._cli.main import main; sys.exit(main(['scan', '.']))"
    assert "2 files: 2 invalid" in execute([sys.executable, "-c", program], cwd=".").stdout


def test_names_stay_text():
    checkpoint("a\x1b[2J\n.pt", nan, name="b\x1b[31m\nok")
    text = output(".")[1]
    assert "\x1b" not in text
    assert r"a\x1b[2J\n.pt" in text and r"b\x1b[31m\nok" in text


def test_a_terminal_gets_a_progress_bar():
    checkpoint("a.pt")
    reader, writer = pty.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    result = execute([*FIRSTFAULT, "scan", "a.pt"], cwd=".", stderr=writer, env={"TERM": "xterm"})
    shown = os.read(reader, 4096).decode()
    os.close(reader)
    os.close(writer)
    assert "%|" in shown and "a.pt" in shown and shown.endswith("\r") and "\n" not in shown
    assert result.stdout.startswith("a.pt: ok")


def test_content_outranks_the_name_and_links_do_not_loop():
    checkpoint("run/model.pt", nan)
    os.rename("run/model.pt", "run/model.safetensors")
    os.symlink("..", "run/up")
    np.arange(100).tofile("run/tokens.bin")
    assert [(file["format"], file["status"]) for file in scan("run")["files"]] == [("pytorch", "invalid")]


@pytest.mark.parametrize(
    "pattern",
    [
        "run/ckpt_{}.pt",
        "run/{}.pth",
        "run/checkpoint-{}/model.safetensors",
        "run/resnet50-epoch=0-step={0}-loss=0.{0}.ckpt",
        "run/global_step{}/mp_rank_00_model_states.pt",
    ],
)
def test_the_last_good_checkpoint_is_found_by_number(pattern):
    for step, value in ((100, nan), (8, 1), (1000, nan), (90, 1)):
        checkpoint(pattern.format(step), value)
    good, bad = ("/".join(pattern.format(step).split("/")[:2]) for step in (90, 100))
    assert good_and_bad("run") == [(good, bad)]


def test_a_cut_or_unfinished_checkpoint_is_not_good():
    for step in (1, 2):
        checkpoint(f"checkpoint-{step}/model.safetensors")
    os.truncate("checkpoint-2/model.safetensors", 20)
    Path("checkpoint-1/metrics.csv").write_text("step,loss\n1,\n2,0.5\n")
    os.mkdir("checkpoint-3")
    Path("checkpoint-3/config.json").write_text("{}")
    assert good_and_bad(".") == [("checkpoint-1", "checkpoint-2")]


def test_clients_are_not_a_series_but_each_has_its_own():
    for client in (1, 2):
        checkpoint(f"final/client_{client}.pt")
        for number in (1, 2):
            checkpoint(f"updates/client_{client}_round_{number}.pt", nan if client == number == 2 else 1)
    assert good_and_bad("final") == []
    assert good_and_bad("updates") == [
        ("updates/client_1_round_2.pt", None),
        ("updates/client_2_round_1.pt", "updates/client_2_round_2.pt"),
    ]


def test_a_buffer_that_turns_infinite_in_a_series_is_invalid():
    checkpoint("early.pt", name="table")
    checkpoint("late.pt", -inf, name="table")
    assert scan("early.pt", "late.pt")["status"] == "ok"
    assert good_and_bad("--series", "early.pt", "late.pt") == [("early.pt", "late.pt")]


def write_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file["x"] = values


WRITERS = {
    "x.safetensors": lambda path, values: save_file({"x": torch.tensor(values)}, path),
    "x.pt": lambda path, values: torch.save({"x": torch.tensor(values)}, path),
    "legacy.pt": lambda path, values: torch.save(torch.tensor(values), path, _use_new_zipfile_serialization=False),
    "x.npy": np.save,
    "x.npz": np.savez_compressed,
    "x.h5": write_hdf5,
    "x.parquet": lambda path, values: pd.DataFrame({"x": values}).to_parquet(path),
    "x.json": lambda path, values: pd.DataFrame({"x": values}).to_json(path),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.slow
def test_a_file_cut_anywhere_is_called_cut(name):
    WRITERS[name](name, np.arange(40.0))
    assert scan_file(name)["status"] == "ok"
    size = os.path.getsize(name)
    for length in sorted({size - 1, *range(1, size, size // 40)}, reverse=True):
        os.truncate(name, length)
        message = damage(name)
        assert "truncated" in message or "cut short" in message, length


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "x.h5"])
def test_changed_bytes_never_stop_the_scan(name):
    WRITERS[name](name, np.arange(10.0))
    whole, chance = Path(name).read_bytes(), random.Random(0)
    for number in range(100):
        changed = bytearray(whole)
        changed[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        Path(f"{number}{name}").write_bytes(changed)
    files = scan(".")["files"]
    assert len(files) == 101
    assert {"ok", "unreadable"} <= {file["status"] for file in files}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        (bytes(4096), "zero bytes"),
    ],
    ids=["pointer", "page", "zeros"],
)
def test_files_that_never_arrived(content, message):
    Path("model.safetensors").write_bytes(content)
    assert message in damage("model.safetensors")
