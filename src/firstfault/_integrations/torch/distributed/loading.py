"""Loads the last good weights that the ranks of a sharded model have saved, however the model is sharded now."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from firstfault._integrations.torch.distributed import flat
from firstfault._integrations.torch.distributed.layout import FORMAT, Layout, Part, parameters_in
from firstfault._integrations.torch.hooks.wrapping import untaped
from firstfault._integrations.torch.wrappers import is_flat, plain_name

Entry = dict[str, Any]
_MOST_NAMED = 8


def load_shards(*folders: str | os.PathLike[str], **targets: Module | Optimizer) -> None:
    """Load a sharded model's last good weights, from the folders that hold every rank's file.

    Pass models and optimizers under the names that the report prints. A model may be under FSDP1, FSDP2 or neither,
    on any number of ranks. Each rank calls this, and reads its own part, one tensor at a time and with no collective.
    Raises ValueError, before it changes anything, if a file is missing or a model does not match.
    """
    untaped()(_load)(folders, targets)


def _load(folders: tuple[str | os.PathLike[str], ...], targets: dict[str, Any]) -> None:
    files = _read(folders)
    models, optimizers = files[0]["models"], files[0]["optimizers"]
    kinds = {name: Module if name in models else Optimizer for name in (*models, *optimizers)}
    if not targets or not all(name in kinds and isinstance(target, kinds[name]) for name, target in targets.items()):
        raise ValueError(f"pass what is to be loaded as {', '.join(f'{name}={name}' for name in kinds)}")
    if not targets.keys().isdisjoint(optimizers) and not targets.keys() >= models.keys():
        raise ValueError(f"an optimizer can be loaded only together with {', '.join(models)}")
    layouts = {name: Layout(targets[name]) for name in models if name in targets}
    entries = {name: _model_entries(name, layout, files) for name, layout in layouts.items()}
    for name in targets.keys() & optimizers.keys():
        if (count := len(optimizers[name]["param_groups"])) != len(targets[name].param_groups):
            raise ValueError(f"{name} was saved with {count} parameter groups")
    with torch.no_grad():
        for name, layout in layouts.items():
            _load_model(layout, entries[name])
        for name in targets.keys() & optimizers.keys():
            _load_optimizer(targets[name], layouts, [file["optimizers"][name] for file in files])


def _read(folders: tuple[str | os.PathLike[str], ...]) -> list[dict[str, Any]]:
    """Map every rank's file into memory, and return this rank's own first."""
    by_rank: dict[int, dict[str, Any]] = {}
    where = ", ".join(map(str, folders))
    for path in (path for folder in folders for path in sorted(Path(folder).glob("rank-*.pt"))):
        try:
            file = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception as error:
            raise ValueError(f"cannot read {path}: {error}") from error
        if not isinstance(file, dict) or file.get("format") != FORMAT or "rank" not in file:
            raise ValueError(f"{path} does not hold shards that this version of firstfault can read")
        if file["save"] != next(iter(by_rank.values()), file)["save"]:
            raise ValueError(f"the files in {where} were not all saved at the same fault")
        by_rank[file["rank"]] = file
    if not by_rank:
        raise ValueError(f"there is no rank-N.pt in {where or 'no folder'}")
    world = next(iter(by_rank.values()))["world"]
    if missing := [f"rank-{rank}.pt" for rank in range(world) if rank not in by_rank]:
        raise ValueError(f"{where} lacks {_some(missing)}: copy the files of every host there")
    own = dist.get_rank() if dist.is_initialized() and dist.get_world_size() == world else 0
    return [by_rank[rank] for rank in sorted(by_rank, key=lambda rank: (rank != own, rank))]


def _model_entries(name: str, layout: Layout, files: list[dict[str, Any]]) -> dict[str, list[Entry]]:
    """Return the ranks' entries for each key that is to be loaded, or raise ValueError if they do not fit."""
    damaged = {key for file in files for model, key in file["damaged"] if model == name}
    entries: dict[str, list[Entry]] = {}
    for key, entry in (pair for file in files for pair in file["models"][name].items() if pair[0] not in damaged):
        entries.setdefault(key, []).append(entry)
    wanted = {**layout.others, **layout.shards}
    is_empty = {key for key, part in layout.shards.items() if not math.prod(part.shape)}
    if odd := sorted((wanted.keys() ^ entries.keys()) - damaged - is_empty):
        raise ValueError(f"{name} does not match what was saved: only one of them has {_some(odd)}")
    for key, found in entries.items():
        shape = getattr(wanted[key], "shape", None)
        if shape is not None and _shape_of(found) != tuple(shape):
            raise ValueError(f"{key} of {name} has the shape {list(shape)}, and was saved with {_shape_of(found)}")
        if not _is_whole(found):
            raise ValueError(f"the files hold only a part of {key} of {name}")
    return entries


def _load_model(layout: Layout, entries: dict[str, list[Entry]]) -> None:
    for wrapper in flat.with_parameters(layout.wrappers):
        flat.forget_gathered(wrapper)
    own = set(map(id, (*layout.model.parameters(), *layout.model.buffers())))
    extra = {}  # what the model makes for its `state_dict`, and must be given back
    for name, value in layout.state.items():
        if (found := entries.get(key := plain_name(name))) is None:
            continue
        if key in layout.shards or id(value) in own:
            part = layout.shards.get(key) or Part.of(value)
            _fill(part.values, part, found)
        else:
            extra[name] = found[0]["values"]
    if extra:
        with layout.without_fsdp1():
            layout.model.load_state_dict(extra, strict=False)


def _load_optimizer(optimizer: Optimizer, layouts: dict[str, Layout], saved: list[dict[str, Any]]) -> None:
    state = {}
    for number, (parameter, parts) in enumerate(parameters_in(optimizer, layouts)):
        found: dict[str, dict[str, list[Any]]] = {}  # by field, then by key
        for key in parts:
            for field, entry in (pair for rank in saved for pair in rank["state"].get(key, {}).items()):
                found.setdefault(field, {}).setdefault(key, []).append(entry)
        every = [entries for by_key in found.values() for entries in by_key.values()]
        is_idle = is_flat(parameter) and parameter.numel() == 0  # FSDP1 gives it no gradient on this rank
        # A parameter with no entry starts its state afresh.
        if found and not is_idle and all(None not in entries and _is_whole(entries) for entries in every):
            state[number] = {field: _state_value(parameter, parts, field, by_key) for field, by_key in found.items()}
    numbers = iter(range(sum(len(group["params"]) for group in optimizer.param_groups)))
    pairs = zip(saved[0]["param_groups"], optimizer.param_groups, strict=True)
    groups = [{**group, **settings, "params": [next(numbers) for _ in group["params"]]} for settings, group in pairs]
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _state_value(parameter: Tensor, parts: dict[str, Part], field: str, by_key: dict[str, list[Entry]]) -> Any:
    key, entries = next(iter(by_key.items()))
    first = entries[0]["values"]
    if field == "step" or _shape_of(entries) != parts[key].shape:
        return first.clone() if isinstance(first, Tensor) else first
    value = torch.zeros_like(parameter, dtype=first.dtype)
    for key, entries in by_key.items():
        _fill(parts[key].of_state(value), parts[key], entries)
    return value


def _fill(target: Tensor, part: Part, entries: list[Entry]) -> None:
    """Copy to `target` the values that belong in this part of a tensor."""
    if not target.numel():
        return
    whole = entries[0]["values"]
    if "shape" in entries[0]:
        pieces = [Part(**entry) for entry in entries]
        whole = _empty(part.shape, pieces[0].strides, whole.dtype)
        for piece in filter(part.may_overlap, pieces):
            piece.within(whole).copy_(piece.values)
    if part.strides is not None and whole.stride() != part.strides:
        whole = _empty(part.shape, part.strides, whole.dtype).copy_(whole)
    target.copy_(part.within(whole))


def _empty(shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: torch.dtype) -> Tensor:
    if strides is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _shape_of(entries: list[Entry]) -> tuple[int, ...] | None:
    shape = entries[0].get("shape", getattr(entries[0]["values"], "shape", None))
    return None if shape is None else tuple(shape)


def _is_whole(entries: list[Entry]) -> bool:
    first = entries[0]
    return "shape" not in first or sum(entry["values"].numel() for entry in entries) == math.prod(first["shape"])


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
