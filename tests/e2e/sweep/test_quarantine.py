"""Leaving the listed samples out: `firstfault.quarantined` and `run --quarantine`."""

import os
import random
import re
import runpy

import numpy as np
import pytest
from support import firstfault, run, script

from firstfault import quarantined

DATA = """
    import os, random
    import numpy as np

    class Scenes:
        def __init__(self, count=40, order=1, noise=0.0, scale=1.0):
            self.ids, self.noise, self.scale = list(range(count))[::order], noise, scale
            self.loaded = 0
        def __len__(self):
            return len(self.ids)
        def __getitem__(self, index):
            self.loaded += 1
            scene = self.ids[index]
            if scene in (0, 7, 8, 39):
                os.abort()
            return np.full(2, scene * self.scale + self.noise * random.random(), np.float64), scene
"""
GOOD = sorted(set(range(40)) - {0, 7, 8, 39})


@pytest.fixture
def swept(tmp_path):
    script(DATA, tmp_path, "data.py")
    assert firstfault("sweep", "data:Scenes", "--retries", "0", cwd=tmp_path).status == 3
    return runpy.run_path(str(tmp_path / "data.py"))["Scenes"], tmp_path / "quarantine.txt"


def test_the_wrapper_leaves_out_the_samples_and_touches_nothing(swept):
    scenes, file = swept
    before = random.getstate(), np.random.get_state()[1].tolist()
    kept = quarantined(dataset := scenes(), file)
    assert (dataset.loaded, random.getstate(), np.random.get_state()[1].tolist()) == (0, *before)
    assert (len(kept), [label for _, label in kept]) == (36, GOOD)
    assert (kept[-1][1], kept.indices[np.int64(6)], kept.indices[5:7], kept.dataset) == (38, 9, [6, 9], dataset)


def test_the_wrapper_accepts_augmentation_and_rounding_but_no_other_dataset(swept):
    scenes, file = swept
    assert len(quarantined(scenes(noise=0.5), file)) == len(quarantined(scenes(scale=1 + 1e-7), file)) == 36
    others = {
        "this is Scenes with 41 samples": scenes(count=41),
        "sample 3 differs": scenes(order=-1, noise=0.5),
        "or preprocessing": scenes(scale=2),
        "this is list with 40": list(range(40)),
        "no numbered samples": iter([]),
    }
    for message, other in others.items():
        with pytest.raises(ValueError, match=f"is for a different dataset.*{message}"):
            quarantined(other, file)


def test_a_list_of_files_goes_by_name(tmp_path, monkeypatch):
    for folder in ("scenes", "others"):
        (tmp_path / folder).mkdir()
        for name, content in zip("abcd", ["1", "nan", "3", "4"], strict=True):
            (tmp_path / folder / f"{folder[0]}{name}").write_text(content)
    script("def load(path): return float(open(path).read())", tmp_path, "data.py")
    assert firstfault("sweep", "data:load", "--files", "scenes", cwd=tmp_path).status == 3
    monkeypatch.chdir(tmp_path)
    with open("quarantine.txt", "a") as file:
        file.write("scenes/sd\n")
    assert quarantined(["scenes/sd", "scenes/sc", tmp_path / "scenes/sb"], "quarantine.txt") == ["scenes/sc"]
    with pytest.raises(ValueError, match="these are 4 files in"):
        quarantined([f"others/o{name}" for name in "abcd"], "quarantine.txt")

    class Folder:
        def __init__(self):
            self.labels, self.samples = list("wxyz"), [(f"moved/s{name}", 0) for name in "dcba"]

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.samples[index][0]

    os.rename("scenes", "moved")
    assert list(quarantined(Folder(), "quarantine.txt")) == ["moved/sc", "moved/sa"]


LOADERS = """
    import torch
    from torch.utils.data import *
    from data import Scenes
    from firstfault import quarantined

    GOOD = sorted(set(range(40)) - {0, 7, 8, 39})

    def labels(dataset, *, exact=True, **options):
        loader = DataLoader(dataset, **options)
        batches = [torch.as_tensor(batch[1]).reshape(-1).tolist() for batch in loader]
        assert not exact or len(loader) == len(batches)
        return [label for batch in batches for label in batch]

    scenes = Scenes()
    other = TensorDataset(torch.zeros(40), torch.arange(40))
    assert labels(other) == list(range(40))
    assert labels(scenes, batch_size=None) == GOOD
    assert sorted(labels(scenes, batch_size=5, shuffle=True, num_workers=2)) == GOOD
    assert len(labels(scenes, batch_size=5, drop_last=True)) == 35
    assert sorted(labels(scenes, sampler=SubsetRandomSampler([6, 7, 9]))) == [6, 9]
    assert labels(scenes, batch_sampler=[[6, 7], [8, 0], [9]], exact=False) == [6, 9]
    assert labels(Subset(Subset(scenes, range(5, 12)), torch.tensor([4, 3, 1]))) == [9, 6]
    assert labels(ConcatDataset([other, scenes, Scenes()])) == [*range(40), *GOOD, *GOOD]
    assert labels(quarantined(scenes, "quarantine.txt"), batch_size=7) == GOOD
    class Wrapper(Dataset):
        def __init__(self, part, step):
            self.part, self.step = part, step
        def __len__(self):
            return len(self.part)
        def __getitem__(self, index):
            return self.part[index * self.step]
    assert labels(Wrapper(Subset(scenes, [5, 7, 9, 10]), 1)) == [5, 9, 10]
    assert labels(Wrapper(Subset(scenes, [5, 7, 9, 10]), 0)) == [5] * 4
    ranks = [labels(scenes, batch_size=4, sampler=DistributedSampler(scenes, 4, rank, False)) for rank in range(4)]
    assert [len(seen) for seen in ranks] == [10] * 4
    assert sorted({label for seen in ranks for label in seen}) == GOOD
    print("done")
"""


def test_run_leaves_them_out_of_every_loader_of_that_dataset(swept, tmp_path):
    result = run(LOADERS, "--quarantine", "quarantine.txt", cwd=tmp_path)
    assert (result.status, result.stdout) == (0, "done\n"), result.stderr
    assert len(re.findall(r"leaving out 4 \w+ that quarantine.txt lists", result.stderr)) == 1
    assert "warning" not in result.stderr


def test_run_refuses_a_list_for_another_dataset_before_training(swept, tmp_path):
    source = """
        from torch.utils.data import DataLoader
        from data import Scenes
        for batch in DataLoader(Scenes(order=-1)):
            print("trained")
    """
    result = run(source, "--quarantine", "quarantine.txt", cwd=tmp_path)
    assert (result.status, result.stdout) == (2, "")
    assert "error: quarantine.txt is for a different dataset" in result.stderr
    assert "Traceback" not in result.stderr


def test_run_says_so_when_the_list_was_never_used(swept, tmp_path):
    result = run("print('no loader')", "--quarantine", "quarantine.txt", cwd=tmp_path)
    assert (result.status, "nothing in quarantine.txt was left out" in result.stderr) == (0, True)
