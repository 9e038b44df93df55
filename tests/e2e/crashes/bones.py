"""Trains on files that native code reads. Its argument is JSON: `bad` maps samples to the letters in their files."""

import contextlib
import ctypes
import json
import os
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

OPTIONS = json.loads(sys.argv[1])
COUNT = 24
PID = os.getpid()
BALLAST = bytearray(b"x") * (64 << 20 if "rewrite_at" in OPTIONS else 0)
if OPTIONS.get("time_to_copy"):  # so that the speed of the machine does not decide whether a copy is made
    from firstfault._diagnosis.crashes import snapshot

    snapshot.FREE_SECONDS = snapshot._FREE_WEIGHING_SECONDS = 60


def copies():
    """Returns the living processes of firstfault's that work in this folder."""
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/comm") as name:
            if name.read() == "firstfault\n" and os.readlink(f"/proc/{pid}/cwd") == os.getcwd():
                found += [pid] * (int(pid) != os.getppid())
    return found


def outgrow_the_copy():
    """Writes to more pages than a copy of this process may hold, and waits until that has left."""
    BALLAST[::4096] = b"y" * (len(BALLAST) // 4096)
    while copies():
        time.sleep(0.01)


class Bones(Dataset):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        if index == OPTIONS.get("rewrite_at") and os.getpid() == PID:
            outgrow_the_copy()
        time.sleep(OPTIONS.get("pause", 0))
        reader = (ctypes.PyDLL if OPTIONS.get("keeps_gil") else ctypes.CDLL)(f"{self.folder}/libreader.so")
        size = reader.read_bone(f"{self.folder}/{index:02}.bone".encode(), OPTIONS.get("fatal_call", 0))
        return torch.tensor([size / 100]), index


class Shelves(Bones):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Dig(IterableDataset):
    def __init__(self, folder):
        self.bones = Bones(folder)

    def __iter__(self):
        return (self.bones[index] for index in range(COUNT))


def train(folder):
    shutil.copy(os.environ["READER"], f"{folder}/libreader.so")
    for index in range(COUNT):
        with open(f"{folder}/{index:02}.bone", "w") as file:
            file.write(OPTIONS.get("bad", {}).get(str(index), "b"))
    dataset = {"bones": Bones, "shelves": Shelves, "dig": Dig}[OPTIONS.get("dataset", "bones")](folder)
    if OPTIONS.get("reversed"):
        dataset = Subset(dataset, range(COUNT - 1, -1, -1))
    loader = DataLoader(dataset, batch_size=4, **OPTIONS.get("loader", {}))
    model = torch.nn.Linear(1, 1)
    for epoch in range(2):
        seen = []
        for sizes, indices in loader:
            model(sizes).sum().backward()
            with torch.no_grad():
                model.weight -= 0.01 * model.weight.grad
            seen += indices.tolist()
        print(epoch, seen, flush=True)


def stuck():
    signal.alarm(min(signal.alarm(0), 1))  # a timer that is set, as in a copy, goes off sooner
    threading.Event().wait()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if when := OPTIONS.get("stuck_hook"):
        os.register_at_fork(**{when: stuck})
    with tempfile.TemporaryDirectory() as scratch:
        train(scratch)
