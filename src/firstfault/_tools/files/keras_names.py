"""Names the variables that Keras 3 saves by number, as `layers/dense/vars/0`, where their meaning is certain."""

import re
from collections import defaultdict
from typing import Any

WEIGHTED_LAYER = re.compile(r"(dense|einsum_dense|embedding|cell|\w*conv\dd\w*|\w+_dense)(_\d+)?")
BATCH_NORM = re.compile(r"batch_normalization(_\d+)?")
FIRST_SLOT = 2  # after the iteration count and the learning rate


def labels(root: Any, paths: list[str], optimizer: object) -> dict[str, str]:
    """Return a name for each path that can be named. `optimizer` is its entry in the model's config.json."""
    groups = defaultdict(set)
    for path in paths:
        group, _, number = path.rpartition("/")
        if group.endswith("/vars"):
            groups[group].add(number)
    found = {}
    for group, numbers in groups.items():
        if numbers == {str(number) for number in range(len(numbers))}:
            shapes = [root[f"{group}/{number}"].shape or () for number in range(len(numbers))]
            names = _names(group.split("/")[-2], str(root[group].attrs.get("name")), shapes, optimizer)
            found.update({f"{group}/{number}": name for number, name in enumerate(names) if name})
    return found


def _names(owner: str, own_name: str, shapes: list[tuple[int, ...]], optimizer: object) -> list[str]:
    if owner == "optimizer":
        slots = shapes[FIRST_SLOT:]
        if _is_plain_adam(optimizer) and _is_interleaved(slots):
            return [""] * FIRST_SLOT + ["Adam momentum", "Adam velocity"] * (len(slots) // 2)
    elif BATCH_NORM.fullmatch(owner) or BATCH_NORM.fullmatch(own_name):
        if 2 <= len(shapes) <= 4 and len(set(shapes)) == 1:
            learned = ["gamma", "beta"] if len(shapes) == 4 else ["weight"] * (len(shapes) - 2)
            return [*learned, "moving_mean", "moving_variance"]
    elif WEIGHTED_LAYER.fullmatch(owner) and len(shapes) <= 3:
        return ["weight" if len(shape) > 1 else "bias" for shape in shapes]
    return []


def _is_plain_adam(optimizer: object) -> bool:
    match optimizer:
        case {"module": str(module), "class_name": "Adam" | "AdamW", "config": dict(settings)}:
            extras = ("amsgrad", "use_ema", "gradient_accumulation_steps")
            return module.startswith("keras.") and not any(map(settings.get, extras))
    return False


def _is_interleaved(shapes: list[tuple[int, ...]]) -> bool:
    """Return whether the shapes allow no order of Adam's slots but pairs. The format does not fix the order."""
    half = len(shapes) // 2
    return shapes[::2] == shapes[1::2] and (half == 1 or shapes[:half] != shapes[half:])
