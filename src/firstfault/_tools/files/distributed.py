"""Checks what torch.distributed.checkpoint writes, without PyTorch.

The pickle `.metadata` says where each chunk of each tensor lies in the `.distcp` files beside it. A chunk is an archive
of `torch.save`. Ranks that save without collectives each write a `__RANK.metadata` for their own chunks.
"""

import io
import math
import os
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from firstfault._base.terminal import counted
from firstfault._tools.files import formats, pickles, pytorch, safetensors, stored
from firstfault._tools.files.job import Job, Measured
from firstfault._tools.files.pickles import Node
from firstfault._tools.files.region import Region, opened
from firstfault._tools.files.results import Unreadable, describe

SUFFIX = ".distcp"
_NOT_METADATA = "damaged: it is not the metadata of a distributed checkpoint"


@dataclass
class _Entry:
    """Describes one tensor, or one other value, which has no shape."""

    shape: tuple[int, ...] | None
    chunks: dict[tuple[int, ...], tuple[int, ...]] = field(default_factory=dict)  # their sizes, by where they start
    measured: Measured | None = None
    was_read: bool = False


@dataclass
class _Place:
    """Locates one chunk in a shard."""

    name: str
    start: tuple[int, ...]
    offset: int
    length: int
    transforms: list[Any]


def metadata_among(names: list[str]) -> list[str]:
    """Return the files that describe a folder's checkpoint. As in PyTorch, `.metadata` outranks those of ranks."""
    return [".metadata"] if ".metadata" in names else sorted(filter(formats.METADATA.fullmatch, names))


def shard_paths(folder: str) -> list[str]:
    """Return the paths of the .distcp files in a folder."""
    return [os.path.join(folder, name) for name in sorted(os.listdir(folder or ".")) if name.endswith(SUFFIX)]


def check(job: Job) -> None:
    """Check a whole checkpoint, given its metadata, or one shard, with the names that the metadata beside it gives."""
    job.count_tensor(0)
    folder, own = os.path.split(job.result.path)
    is_whole = not own.endswith(SUFFIX)
    if not (metadata := metadata_among(os.listdir(folder or "."))):
        job.error("its folder has no .metadata, which is written last, so the save did not finish")
        pytorch.check(job)
        return
    entries: dict[str, _Entry] = {}
    shards: dict[str, list[_Place]] = defaultdict(list)
    for name in metadata:
        try:
            with opened(os.path.join(folder, name)) as file:
                _read_metadata(file, entries, shards)
        except Unreadable as error:
            raise Unreadable(str(error) if name == own else f"{name}: {error}") from error
    for shard in sorted(shards) if is_whole else [own]:
        _check_shard(job, os.path.join(folder, shard), shards[shard], entries)
    for name, entry in entries.items():
        job.count_tensor(entry.was_read)
        if entry.measured:
            job.check_tensor(name, entry.shape or (), entry.measured)
    if is_whole:
        _check_complete(job, entries, shards, by_rank=metadata != [".metadata"])


def _check_shard(job: Job, path: str, places: list[_Place], entries: dict[str, _Entry]) -> None:
    shard = os.path.basename(path)
    if not places:
        raise Unreadable("not checked: the metadata does not list it, so an earlier save may have left it")
    places.sort(key=lambda place: place.offset)
    try:
        with opened(path, job.file.on_read) as file:
            for place in places:
                if place.offset + place.length > file.size:
                    raise Unreadable(f"truncated: it ends at {place.name}, after {file.size:,} bytes")
                try:
                    _check_chunk(job, file, place, entries[place.name])
                except Unreadable as error:
                    job.error(f"{place.name} in shard {shard}: {error}")
    except FileNotFoundError:
        job.error(f"shard {shard} is missing, with {counted(len(places), 'chunk')} from {places[0].name} on")
    except (OSError, Unreadable) as error:
        job.error(f"shard {shard}: {describe(error)}")


def _check_chunk(job: Job, file: Region, place: _Place, entry: _Entry) -> None:
    if place.transforms:
        raise Unreadable(f"not checked: it was saved through {place.transforms[0]}, which scan does not undo")
    if entry.shape is None:
        pytorch.check(job.inside(place.name, file.part(place.offset, place.length)))
        return
    rest = file.part(place.offset)
    if formats.by_content(rest.head(16)) == "safetensors":  # then all of a shard's tensors have its offset
        stored_as = next((other for other in safetensors.read_header(rest) if other.name == place.name), None)
        if stored_as is None:
            raise Unreadable("damaged: the shard lacks it")
        shape, measured = stored_as.shape, safetensors.measure(rest, stored_as)
    else:
        shape, measured = pytorch.measure_only_tensor(job, rest.part(0, place.length))
    if tuple(shape) != entry.chunks.get(place.start):
        raise Unreadable(f"damaged: its chunk at {list(place.start)} has shape {shape}, unlike in the metadata")
    entry.measured, entry.was_read = measured and measured.joined(entry.measured, place.start), True


def _check_complete(job: Job, entries: dict[str, _Entry], shards: dict[str, list[_Place]], *, by_rank: bool) -> None:
    starts = defaultdict(set)
    for place in (place for places in shards.values() for place in places):
        starts[place.name].add(place.start)
    for name, entry in entries.items():
        saved = sum(math.prod(sizes) for start, sizes in entry.chunks.items() if start in starts[name])
        if entry.shape is None and not starts[name]:
            job.error(f"{name}: no shard holds it")
        elif entry.shape is not None and saved < math.prod(entry.shape):
            job.error(f"{name}: the shards hold only {saved:,} of its {math.prod(entry.shape):,} values")
    for path in shard_paths(os.path.dirname(job.result.path)):
        if (shard := os.path.basename(path)) in shards or not os.path.getsize(path):
            continue
        if by_rank:
            job.error(f"no metadata lists shard {shard}, so its rank did not finish the save")
        else:
            job.note(f"{shard} was not read: the metadata does not list it, so it is no part of this checkpoint")


def _read_metadata(file: Region, entries: dict[str, _Entry], shards: dict[str, list[_Place]]) -> None:
    """Add a metadata file's tensors to `entries`, and the places of their chunks to `shards`."""
    match _fields(pickles.parse(io.BufferedReader(file))):
        case {"state_dict_metadata": Node(pairs=described), "storage_data": Node(pairs=places)}:
            pass
        case _:
            raise Unreadable(_NOT_METADATA)
    for name, description in described:
        fields = _fields(description)
        entry = entries.setdefault(str(name), _Entry(_sizes(fields["size"]) if "size" in fields else None))
        for chunk in map(_fields, chunks.items if isinstance(chunks := fields.get("chunks"), Node) else ()):
            entry.chunks[_sizes(chunk.get("offsets"))] = _sizes(chunk.get("sizes"))
    for index, info in ((_fields(index), _fields(info)) for index, info in places):
        match index, info:
            case {"fqn": str(name)}, {"relative_path": str(shard), "offset": int(offset), "length": int(length)}:
                if name not in entries or min(offset, length) < 0:
                    raise Unreadable(_NOT_METADATA)
                if not shard.isprintable() or os.path.isabs(shard) or ".." in shard.split("/"):
                    raise Unreadable(f"damaged: it puts {name} in {shard!r}, which is no file of its folder")
                start = () if index.get("offset") is None else _sizes(index["offset"])
                transforms = getattr(info.get("transform_descriptors"), "items", [])
                shards[shard].append(_Place(name, start, offset, length, transforms))
            case _:
                raise Unreadable(_NOT_METADATA)


def _fields(value: Any) -> dict[str, Any]:
    """Return the attributes of a pickled object."""
    match value:
        case Node(state=Node(pairs=pairs)):
            return {key: item for key, item in pairs if isinstance(key, str)}
    return {}


def _sizes(value: Any) -> tuple[int, ...]:
    match value:
        case Node("torch.Size", arguments=(sizes,)) | Node("", items=sizes) | sizes if stored.is_sizes(sizes):
            return tuple(sizes)
    raise Unreadable(_NOT_METADATA)
