"""Tells the tensors that are learned from those that are measured or counted."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from firstfault import _native
from firstfault._native import TensorRole
from firstfault._numeric.aggregation import trees

_WORDS = {
    "parameter": TensorRole.parameter,
    "statistic": TensorRole.statistic,
    "variance": TensorRole.variance,
    "counter": TensorRole.statistic,
}
# Positions, and the names that libraries make up from them.
_UNNAMED = re.compile(r"((arr|array|tensor|layer|param)_?)?\d+(/\d+)*")


def is_statistic(name: str) -> bool:
    """Return whether a PyTorch, Keras or Flax name is that of a running statistic or a counter."""
    return _from_name(name) in (TensorRole.statistic, TensorRole.variance)


@functools.lru_cache(maxsize=4096)
def _from_name(name: str) -> TensorRole:
    return TensorRole.unknown if _UNNAMED.fullmatch(name) else _native.role_from_name(name)


def _from_model(model: Any) -> list[tuple[str, TensorRole]]:
    if trees.is_module(model):
        learned = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        entries = [(name, name in learned) for name, _ in trees.named_leaves(model.state_dict())]
    else:
        entries = [(variable.path, variable.trainable) for variable in model.weights]

    def role(name: str, is_learned: bool) -> TensorRole:
        if is_learned:
            return TensorRole.parameter
        return TensorRole.variance if _from_name(name) == TensorRole.variance else TensorRole.statistic

    return [(name, role(name, is_learned)) for name, is_learned in entries]


class Roles:
    """Holds what the caller said about the tensors: by `roles`, and by passing a model as `like`."""

    def __init__(self, roles: Any, like: Any, deltas: bool = False) -> None:
        self.deltas = deltas  # the change of a variance may be negative
        self._by_name: dict[str, TensorRole] = {}
        self._listed: list[tuple[str | None, TensorRole]] = [*_from_model(like)] if trees.is_model(like) else []
        self._required = False
        if trees.is_model(roles):
            self._listed, self._required = list(_from_model(roles)), True
        elif isinstance(roles, Mapping):
            for name, word in roles.items():
                if not isinstance(word, str) or word not in _WORDS:
                    raise ValueError(f"the role of {name!r} must be one of {', '.join(_WORDS)}, not {word!r}")
                self._by_name[str(name)] = _WORDS[word]
        elif isinstance(roles, Sequence) and not isinstance(roles, str) and all(isinstance(r, str) for r in roles):
            self._listed = [(None, _WORDS[text]) if text in _WORDS else (text, _from_name(text)) for text in roles]
            self._required = True
        elif roles is not None:
            raise TypeError("roles must be a model, a mapping of names to roles, or a list of names or of roles")

    def assign(self, keys: list[str]) -> list[tuple[str, TensorRole]]:
        """Return the name and the role of each tensor. Raise ValueError if the caller spoke of other tensors."""
        known = {name: role for name, role in self._listed if name is not None}
        positions = [str(position) for position in range(len(self._listed))]
        if self._listed and set(keys) == set(positions):
            listed = dict(zip(positions, self._listed, strict=True))
            entries = [(listed[key][0] or key, listed[key][1]) for key in keys]
        elif self._required and not known.keys() & keys:
            raise ValueError(
                f"roles lists {len(self._listed)} tensors, which match the updates' {len(keys)} "
                "neither by name nor by position"
            )
        else:
            entries = [(key, known.get(key, _from_name(key))) for key in keys]
        if strangers := self._by_name.keys() - keys - {name for name, _ in entries}:
            raise ValueError(f"roles names {min(strangers)!r}, which is not a tensor of the updates")
        given = self._by_name
        return [(name, given.get(key, given.get(name, role))) for key, (name, role) in zip(keys, entries, strict=True)]

    def guess(self, keys: list[str]) -> list[tuple[str, TensorRole]]:
        """Do as `assign` does, but fall back on the names, for an update that may be the odd one."""
        try:
            return self.assign(keys)
        except ValueError:
            return [(key, _from_name(key)) for key in keys]
