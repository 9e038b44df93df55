from pathlib import Path

train_set = [1.0] * 37 + [-1.0] + [1.0] * 10


def read_scene(path):
    return float(Path(path).read_text())
