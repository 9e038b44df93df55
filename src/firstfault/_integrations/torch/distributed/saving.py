"""Saves the last good weights of sharded models. Each rank writes what it holds, and nothing is gathered.

The ranks agree through the store, and the files are offered only if together they hold every value.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from firstfault._base import namespaces
from firstfault._base.catalogue import Message
from firstfault._integrations.torch import tensors
from firstfault._integrations.torch.checks.checkpoint import is_sharded, variable_for
from firstfault._integrations.torch.checks.gradients import parameters_of
from firstfault._integrations.torch.distributed.layout import FORMAT, Layout, Part, local, parameters_in
from firstfault._integrations.torch.names import Names
from firstfault._integrations.torch.wrappers import is_shard, unwrap
from firstfault._native import check_state, find_instances

if TYPE_CHECKING:
    from firstfault._integrations.torch.checks.diagnoser import Diagnoser
    from firstfault._integrations.torch.distributed.channel import StoreChannel

_SLOWEST_DISK = 10  # how many times as long as its own write a rank waits for the others'
_MOST_NAMED = 3
_OPAQUE = object()  # stands for a value that is not saved


class _NotSaved(Exception):
    """Raised on every rank when the files would not hold the whole model."""

    def __init__(self, key: str, /, **parameters: Any) -> None:
        super().__init__(Message(f"ranks.{key}", **parameters).cause)


def save_shards(diagnoser: Diagnoser, rank: int, channel: StoreChannel | None) -> None:
    """Save this rank's shards, if it trains any. `channel` reaches all ranks, or is None if some are not here."""
    progresses = [progress for progress in (*diagnoser.optimizers.values(), diagnoser.by_hand) if progress.steps]
    trained = [p for progress in progresses for p in progress.parameters() if p is not None]
    try:
        if any(map(is_shard, trained)):
            _save(diagnoser, set(map(id, trained)), rank, channel)
    except (_NotSaved, OSError) as error:
        warning = Message("runtime.weights_not_saved", error=str(error))
        diagnoser.session.warn(warning.code, warning.cause)
    finally:
        if channel is not None:
            with contextlib.suppress(RuntimeError):
                channel.close()


def _save(diagnoser: Diagnoser, trained: set[int], rank: int, channel: StoreChannel | None) -> None:
    if channel is None:
        raise _NotSaved("shards_absent")
    session, step = diagnoser.session, diagnoser.context.steps
    here = {"folder": os.path.abspath(session.folder), "host": namespaces.host(), "step": step}
    here["launcher"] = namespaces.launchers or here["host"]  # hosts that share a launcher share its folder too
    ranks = _exchange(channel, rank, here | {"tag": namespaces.own_tag(), "save": os.urandom(8).hex()})
    if any(other["step"] != step for other in ranks):
        raise _NotSaved("shards_apart")
    name = f"last-good-{ranks[0]['tag']}"
    path = Path(os.path.abspath(session.folder), name, f"rank-{rank}.pt")
    draft, began = path.with_suffix(".part"), time.monotonic()
    try:
        try:
            checkpoint = _RankCheckpoint(diagnoser, trained, rank)
            path.parent.mkdir(exist_ok=True)
            about = {"format": FORMAT, "save": ranks[0]["save"], "rank": rank, "world": len(ranks), "step": step}
            torch.save(about | checkpoint.contents, draft)
            summary = checkpoint.summary()
        except Exception as error:
            summary = {"error": str(error)[:200]}
        channel.patience += _SLOWEST_DISK * (time.monotonic() - began)
        summaries = _exchange(channel, rank, summary)
        _check_whole(summaries)
        session.fact({"type": "unsaved", "path": str(path.parent)})  # an earlier fault's files are being replaced
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink(missing_ok=True)
            path.parent.rmdir()
    _exchange(channel, rank, {})
    # The lowest rank of each run folder lists the weights in its report.
    if not any(other["folder"] == here["folder"] and other["launcher"] == here["launcher"] for other in ranks[:rank]):
        session.saved("checkpoint", path.parent, _lines(name, ranks, summaries))


def _exchange(channel: StoreChannel, rank: int, value: dict[str, Any]) -> list[dict[str, Any]]:
    """Return every rank's value, in the order of the ranks."""
    if (values := channel.vote([rank, value])) is None:
        raise _NotSaved("shards_absent")
    return [value for _, value in sorted(values, key=lambda pair: pair[0])]


def _check_whole(summaries: list[dict[str, Any]]) -> None:
    for rank, summary in enumerate(summaries):
        if "error" in summary:
            raise _NotSaved("shards_failed", rank=rank, error=summary["error"])
    first, written = summaries[0], sum(summary["written"] for summary in summaries)
    if any(summary["keys"] != first["keys"] for summary in summaries) or not 0 < written == first["values"]:
        raise _NotSaved("shards_incomplete")


def _lines(name: str, ranks: list[dict[str, Any]], summaries: list[dict[str, Any]]) -> list[str]:
    """Return the lines of Python that load the files."""
    folders = dict.fromkeys(os.path.join(other["folder"], name) for other in ranks)
    arguments = [repr(folder.removeprefix(os.path.join(os.getcwd(), ""))) for folder in folders]
    arguments += [f"{variable}={variable}" for variable in summaries[0]["names"]]
    lines = ["import firstfault", f"firstfault.load_shards({', '.join(arguments)})  # on every rank"]
    if damaged := list(dict.fromkeys(key for summary in summaries for key in summary["damaged"])):
        lines[-1] += f"; without the damaged {', '.join(damaged[:_MOST_NAMED])}{', ...' * (len(damaged) > _MOST_NAMED)}"
    if (hosts := len({other["launcher"] for other in ranks})) > 1:
        lines.append(f"# {hosts} hosts wrote the files: if they share no disk, first copy each one's to the others")
    return lines


class _RankCheckpoint:
    """Collects what one rank holds of the sharded models that have been trained, and of their optimizers."""

    def __init__(self, diagnoser: Diagnoser, trained: set[int], rank: int) -> None:
        self.contents: dict[str, Any] = {"models": {}, "optimizers": {}, "damaged": []}
        self._rank, self._layouts = rank, dict[str, Layout]()
        self._earlier = {tensors.address(now): then for checks in diagnoser.buffers for now, then in checks.earlier()}
        called = [id(unwrap(model)) for model in diagnoser.models.values()]

        def first_called(model: Module) -> int:  # the same on every rank
            parts = set(map(id, model.modules()))
            return next((position for position, key in enumerate(called) if key in parts), len(called))

        for model in sorted(filter(is_sharded, Names().models), key=first_called):
            if not trained.isdisjoint((layout := Layout(model)).parameters):
                wrapped = [
                    module for module in find_instances(Module) if module is not model and unwrap(module) is model
                ]
                self._layouts[name := self._name([*wrapped, model], "model")] = layout
                self.contents["models"][name] = self._model(name, layout)
        for optimizer in list(diagnoser.optimizers):
            if any(map(is_shard, parameters_of(optimizer))):
                self.contents["optimizers"][self._name([optimizer], "optimizer")] = self._optimizer(optimizer)

    def summary(self) -> dict[str, Any]:
        """Return what the ranks compare, to see that their files make up the same, whole models."""
        shards = [(key, part) for layout in self._layouts.values() for key, part in layout.shards.items()]
        names = [*self.contents["models"], *self.contents["optimizers"]]
        return {
            "names": names,
            "keys": zlib.crc32(repr([names, sorted((key, part.shape) for key, part in shards)]).encode()),
            "values": sum(math.prod(part.shape) for _, part in shards),
            "written": sum(part.values.numel() for _, part in shards if part.is_first),
            "damaged": [key for _, key in self.contents["damaged"][: _MOST_NAMED + 1]],
        }

    def _name(self, objects: list[Any], default: str) -> str:
        name = next(filter(None, map(variable_for, objects)), default)
        while name in self.contents["models"] or name in self.contents["optimizers"]:
            name += "_"
        return name

    def _model(self, name: str, layout: Layout) -> dict[str, Any]:
        entries = {key: part.encode(part.values) for key, part in layout.shards.items() if _is_written(part)}
        for key, value in layout.others.items():
            is_frozen = isinstance(value, torch.nn.Parameter) and not value.requires_grad
            if isinstance(value, Tensor):
                earlier = self._earlier.get(tensors.address(value))
                value = (earlier if earlier is not None and earlier.shape == value.shape else value).detach()
            elif (value := _plain(value)) is _OPAQUE:
                self.contents["damaged"].append((name, key))
                continue
            if self._rank == 0 or not is_frozen:  # the rest may differ between ranks, as BatchNorm's statistics do
                entries[key] = {"values": value}
        for key, entry in list(entries.items()):
            if isinstance(entry["values"], Tensor) and check_state(key, tensors.stats_of(entry["values"])) is not None:
                if key in layout.shards or isinstance(layout.others[key], torch.nn.Parameter):
                    raise _NotSaved("shards_damaged", name=key)
                self.contents["damaged"].append((name, key))
                del entries[key]
        return entries

    def _optimizer(self, optimizer: Optimizer) -> dict[str, Any]:
        groups = [_plain_items({**group, "params": _OPAQUE}) for group in optimizer.param_groups]
        state: dict[str, dict[str, Any]] = {}
        for parameter, parts in parameters_in(optimizer, self._layouts):
            for key, part in parts.items():
                own = optimizer.state.get(parameter, {}) if _is_written(part) else {}
                state[key] = {field: _state_entry(parameter, part, field, value) for field, value in own.items()}
        return {"param_groups": groups, "state": state}


def _plain(value: Any) -> Any:
    """Return a value that `torch.load` accepts with `weights_only`, or `_OPAQUE`. One other would spoil the file."""
    if value is None or type(value) in (bool, int, float, str, bytes, Tensor, torch.dtype):
        return value
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, Mapping):
        items = _plain_items(value)
        return items if len(items) == len(value) else _OPAQUE
    if isinstance(value, Sequence) and not isinstance(value, str):
        parts = [_plain(part) for part in value]
        return (
            _OPAQUE if any(part is _OPAQUE for part in parts) else tuple(parts) if isinstance(value, tuple) else parts
        )
    return _OPAQUE


def _plain_items(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    items = ((key, _plain(value)) for key, value in mapping.items() if type(key) in (str, int))
    return {key: value for key, value in items if value is not _OPAQUE}


def _is_written(part: Part) -> bool:
    return part.is_first and part.values.numel() > 0


def _state_entry(parameter: Tensor, part: Part, field: str, value: Any) -> dict[str, Any] | None:
    """Return the entry for one value of an optimizer's state, or None if it is damaged or cannot be placed."""
    if not isinstance(value, Tensor):
        return None if (value := _plain(value)) is _OPAQUE else {"values": value}
    if not is_shard(parameter) or field == "step" or value.ndim == 0 < parameter.ndim:
        entry = {"values": local(value)}
    elif value.shape == parameter.shape and part.of_state(value).shape == part.values.shape:
        entry = part.encode(part.of_state(value))
    else:
        return None
    return None if tensors.any_bad([entry["values"]]) else entry
