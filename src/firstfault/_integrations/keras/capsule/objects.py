"""Stores Keras's objects attribute by attribute. Its own saving would need a `get_config` for each custom layer."""

from __future__ import annotations

import collections
import importlib
import sys
import types
from collections.abc import Collection
from typing import Any

import keras
import numpy as np

from firstfault._diagnosis.capsule.selection import Selection
from firstfault._integrations.keras.compat import BaseOptimizer, KerasSaveable, Node, tracking

SHARED = (KerasSaveable, keras.Operation, keras.Variable, keras.KerasTensor, Node, keras.random.SeedGenerator)
_CONTAINERS = {
    "TrackedList": list,
    "TrackedDict": dict,
    "TrackedSet": set,
    "TrackedOrderedDict": collections.OrderedDict,
}
_WRAPPERS = {"ListWrapper": list, "_DictWrapper": dict}
_REMADE = ("train_function", "test_function", "predict_function", "history", "_jax_state", "_eval_epoch_iterator")
# A step reads its model's own list of nodes. These would chain every layer to the next, too deeply for pickle.
_LINKS = ("_inbound_nodes", "_outbound_nodes")
# PyTorch's compiled code, and what TensorFlow makes on demand for its checkpoints.
_BOOKKEEPING = (
    *("_compiled_call_impl", "_self_name_based_restores", "_self_saveable_object_factories", "_self_update_uid"),
    *("_self_unconditional_checkpoint_dependencies", "_self_unconditional_deferred_dependencies"),
    *("_self_unconditional_dependency_names", "_self_tracked_trackables"),
)

backend: Any = importlib.import_module(f"{__package__}.on_{keras.backend.backend()}")


def facts() -> dict[str, Any]:
    """Return the manifest's fields for Keras and its backend."""
    config = {name: getattr(keras.config, name)() for name in ("floatx", "epsilon", "image_data_format")}
    versions = {name: str(sys.modules[name].__version__) for name in ("keras", keras.backend.backend())}
    return {**getattr(backend, "facts", dict)(), **versions, "config": config, "replayed_by": "keras"}


def configure(manifest: dict[str, Any]) -> None:
    """Apply the run's settings. This must come before any array is made."""
    if hasattr(backend, "configure"):
        backend.configure(manifest)
    for name, value in manifest["config"].items():
        getattr(keras.config, f"set_{name}")(value)


def untracked(value: Any, kind: type) -> tuple[str, Any] | None:
    """Return the persistent id for one of Keras's containers, which cannot be unpickled."""
    is_tracked = kind.__name__ in _CONTAINERS and kind.__module__ == tracking.__name__
    return ("plain", _CONTAINERS[kind.__name__](value)) if is_tracked else None


def plain(value: Any) -> Any:
    """Return Python's own container for one that Keras or TensorFlow has wrapped."""
    kind = type(value)
    if kind.__name__ in _WRAPPERS and kind.__module__.startswith("tensorflow."):
        return _WRAPPERS[kind.__name__](value)
    return found[1] if (found := untracked(value, kind)) else value


def selected(selection: Selection, value: Any, *left_out: str) -> dict[str, Any]:
    """Return what to store of the attributes of a Keras object. Its layers and variables are always stored."""
    state = {name: part for name, part in vars(value).items() if name not in (*_BOOKKEEPING, *left_out)}
    state |= dict.fromkeys(state.keys() & _REMADE) | {name: [] for name in state.keys() & _LINKS}
    state |= selection.attributes(value, {name: part for name, part in state.items() if not _holds_parts(part)})
    if (recorded := state.get("_auto_config")) is not None:  # the arguments of its constructor
        state["_auto_config"] = type(recorded)(**selection.constructor_keywords(recorded.config))
    return state


class Packer(backend.Packer):  # type: ignore[misc]
    """Adds Keras's objects to a capsule. `earlier` has the values to store for variables."""

    plain = staticmethod(plain)

    def __init__(self, ran: Collection[types.CodeType], earlier: Collection[tuple[Any, np.ndarray]] = ()) -> None:
        super().__init__(ran)
        self._held = {id(variable): self.standing_for(variable._value, values) for variable, values in earlier}
        self.names = {id(self._held[id(variable)]): variable.path for variable, _ in earlier}

    def _reference(self, value: Any, kind: type) -> Any:
        if issubclass(kind, SHARED):
            return self._share(value, self._keras)
        if issubclass(kind, keras.utils.PyDataset | keras.callbacks.Callback):
            return ("absent", f"a {kind.__name__}")
        return untracked(value, kind) or super()._reference(value, kind)

    def _keras(self, value: Any) -> dict[str, Any]:
        state = selected(self.selection, value)
        entry: dict[str, Any] = {"sort": "object", "class": self.pack(type(value))}
        if isinstance(value, keras.Variable):
            state["_value"] = self._held.get(id(value), value._value)
        elif isinstance(value, BaseOptimizer):
            entry["keys"] = list(map(value._var_key, value._trainable_variables))
        is_users = not type(value).__module__.startswith("keras.")
        doubtful = [name for name, part in state.items() if is_users and name[0] != "_" and _may_be_data(part)]
        return {**entry, **self._lean_state(state, doubtful)}


class Unpacker(backend.Unpacker):  # type: ignore[misc]
    """Makes Keras's objects again."""

    def reconnect(self) -> None:
        """Update the trackers and optimizers, which know their variables by identities that have changed."""
        for number, made in self.made.items():
            if not isinstance(made, SHARED):
                continue
            if isinstance(tracker := vars(made).get("_tracker"), tracking.Tracker):
                tracker.stored_ids = {name: set(map(id, store)) for name, (_, store) in tracker.config.items()}
            if old := self._shared[number].get("keys"):
                keys = dict(zip(old, map(made._var_key, made._trainable_variables), strict=True))
                for name, table in list(vars(made).items()):
                    if isinstance(table, dict) and table and table.keys() <= keys.keys():
                        vars(made)[name] = {keys[key]: value for key, value in table.items()}
                    elif isinstance(table, set):
                        vars(made)[name] = {keys.get(key, key) for key in table}


def _holds_parts(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_parts, value.values() if isinstance(value, dict) else value))
    return isinstance(value, SHARED)


def _may_be_data(value: Any) -> bool:
    return not any(isinstance(leaf, SHARED) or callable(leaf) for leaf in keras.tree.flatten(value))
