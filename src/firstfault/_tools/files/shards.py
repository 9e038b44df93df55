"""Checks that a checkpoint in several files is complete, by its index or by names such as model-00002-of-00005.bin."""

import os
import re
from collections import defaultdict

from firstfault._base.terminal import counted
from firstfault._tools.files import safetensors
from firstfault._tools.files.job import Job, parsed_json
from firstfault._tools.files.region import Region, opened
from firstfault._tools.files.results import Unreadable

MAX_INDEX_BYTES = 100_000_000
MAX_SHARDS = 10_000
NUMBERED = re.compile(r"-(\d{5,6})-of-(\d{5,6})(?=\.(?:safetensors|bin)$)")


def _read_index(file: Region) -> dict[str, list[str]]:
    """Return the names of the tensors in each shard."""
    if file.size > MAX_INDEX_BYTES:
        raise Unreadable(f"the index has {file.size:,} bytes, and the limit is {MAX_INDEX_BYTES:,}")
    index = parsed_json(file.head(file.size), "truncated or damaged: the index")
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict) or not places:
        raise Unreadable("damaged: the index has no weight_map")
    shards = defaultdict(list)
    for tensor, shard in places.items():
        if not isinstance(shard, str) or not shard.isprintable() or os.path.isabs(shard) or ".." in shard.split("/"):
            raise Unreadable(f"damaged: the index puts {tensor} in {shard!r}, which is no file of its folder")
        shards[shard].append(tensor)
    return shards


def listed(index: str) -> list[str]:
    """Return the index's shards that exist. What is wrong with the index is reported when it is checked."""
    try:
        with opened(index) as file:
            paths = [os.path.join(os.path.dirname(index), shard) for shard in _read_index(file)]
    except (OSError, Unreadable):
        return []
    return sorted(filter(os.path.exists, paths))


def absent(names: list[str]) -> list[str]:
    """Return the shards that a folder with no index lacks. The index is written last, so a killed save has none."""
    sets = {
        (name[: found.start()], found[2], name[found.end() :]) for name in names if (found := NUMBERED.search(name))
    }
    present = set(names)
    missing = []
    for stem, total, suffix in sorted(sets):
        if f"{stem}{suffix}.index.json" not in present and int(total) <= MAX_SHARDS:
            wanted = [f"{stem}-{number:0{len(total)}}-of-{total}{suffix}" for number in range(int(total) + 1)]
            missing += [name for name in (wanted[:-1] if wanted[0] in present else wanted[1:]) if name not in present]
    return missing


def check(job: Job) -> None:
    """Check that every shard of an index exists, and holds the tensors that the index puts there."""
    for shard, tensors in sorted(_read_index(job.file).items()):
        path = os.path.join(os.path.dirname(job.result.path), shard)
        if not os.path.exists(path):
            job.error(f"shard {shard} is missing, with {counted(len(tensors), 'tensor')} from {tensors[0]} on")
        elif lost := _lost(path, tensors):
            job.error(f"shard {shard} lacks {counted(len(lost), 'tensor')} that the index puts there, first {lost[0]}")


def _lost(shard: str, tensors: list[str]) -> list[str]:
    if not shard.endswith(".safetensors"):
        return []
    try:
        with opened(shard) as file:
            held = {entry.name for entry in safetensors.read_header(file)}
    except (OSError, Unreadable):
        return []  # reported under the shard's own name
    return [tensor for tensor in tensors if tensor not in held]
