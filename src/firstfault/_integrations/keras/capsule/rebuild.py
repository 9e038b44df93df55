"""Carries an edit of a layer's `__init__` over to the trained layer, where that edit only changes plain attributes."""

from __future__ import annotations

import inspect
from typing import Any

import keras

from firstfault._diagnosis.capsule.definitions import calls_of, constant_text, has_unpacking
from firstfault._diagnosis.capsule.edits import Key
from firstfault._diagnosis.capsule.literals import MARK
from firstfault._diagnosis.capsule.program import Program
from firstfault._diagnosis.capsule.replayer import Rebuilder
from firstfault._diagnosis.capsule.unpacking import Absent


class Rebuild(Rebuilder):
    """Applies the difference between two constructions to a trained layer or loss."""

    kinds = (keras.Layer, keras.losses.Loss)

    def _construct(self, program: Program, number: int) -> Any:
        return type(program.unpacker.shared(number))(**self._arguments(self._old.unpacker.shared(number)))

    def _apply(self, trained: Any, base: Any, edited: Any, changes: set[Key], ran: set[Key]) -> None:
        before, after, now = map(_attributes, (base, edited, trained))
        differing = [name for name in before | after if before.get(name) != after.get(name)]
        texts = {name: constant_text(vars(edited).get(name, edited)) for name in differing}
        is_plain = all(text and not MARK.search(text) for text in texts.values())
        if is_plain and all(now.get(name) in (before.get(name), Absent.__name__) for name in differing):
            vars(trained).update({name: vars(edited)[name] for name in differing})
            self.applied |= ran if differing else set()
        else:
            self.unapplied |= changes

    def _arguments(self, made: Any) -> dict[str, Any]:
        """Return the arguments that Keras kept, without those that no call gives, so an edited default counts."""
        parameters = list(inspect.signature(type(made).__init__).parameters.values())[1:]
        calls = [call for text in self._old.sources.values() for call in calls_of(text.tree, type(made))]
        given = {parameter.name for call in calls for parameter in parameters[: len(call.args)]}
        given |= {keyword.arg or "**" for call in calls for keyword in call.keywords}
        if calls and not given:
            return {}
        is_open = not calls or any(map(has_unpacking, calls))
        return {name: value for name, value in made._auto_config.config.items() if is_open or name in given}


def _attributes(made: Any) -> dict[str, object]:
    """Return the attributes in a form that is equal for two objects which were made in the same way."""
    return {name: _form(v) for name, v in vars(made).items() if name not in ("name", "_auto_config", "build")}


def _form(value: Any) -> object:
    if isinstance(value, keras.Layer):
        return type(value).__name__, _attributes(value)
    if isinstance(value, keras.Variable):
        return value.shape, value.dtype
    if isinstance(value, list | tuple):
        return list(map(_form, value))
    if isinstance(value, dict):
        return list(map(_form, value.values()))
    return constant_text(value) or type(value).__name__
