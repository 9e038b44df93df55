"""Keeps the arguments of the modules' constructors too."""

from __future__ import annotations

import ast
import contextlib
import inspect
import os
import types
from collections.abc import Iterable
from typing import Any

from torch.nn import Module

from firstfault._diagnosis.capsule import collector
from firstfault._diagnosis.capsule.collector import SPARE_BYTES
from firstfault._diagnosis.capsule.packing import Packer
from firstfault._integrations.torch.capsule.constructors import Construction, construction_of


class Survey(collector.Survey):
    def __init__(
        self,
        packer: Packer,
        started: float,
        ran: dict[types.CodeType, dict[str, Any]],
        library: Iterable[types.CodeType],
    ) -> None:
        super().__init__(packer, started, ran, library)
        self.constructors: dict[int, bytes] = {}  # by the module's number

    def objects(self) -> dict[str, Any]:
        return {**super().objects(), "constructors": self.constructors}

    def _notice(self, number: int, module: Any) -> None:
        if isinstance(module, Module) and (construction := construction_of(module)) is not None:
            with contextlib.suppress(ReferenceError):
                if packed := self._packer.try_pack(self._given(type(module), construction), SPARE_BYTES):
                    self.constructors[number] = packed

    def _given(self, cls: type[Module], construction: Construction) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Without the arguments that the call left out, so that an edited default takes effect."""
        signature, values = inspect.signature(cls.__init__), construction.arguments()
        parameters = list(signature.parameters.values())[1:]
        calls = [
            node
            for text in self._sources.values()
            if text.file == os.path.abspath(construction.file)
            for node in ast.walk(text.tree)
            if isinstance(node, ast.Call) and node.lineno == construction.line
            if ast.unparse(node.func).rpartition(".")[2] == cls.__name__
        ]
        count = max((len(call.args) for call in calls), default=len(parameters))
        keywords = {keyword.arg for call in calls for keyword in call.keywords}
        if None not in keywords and not any(isinstance(each, ast.Starred) for call in calls for each in call.args):
            for each in parameters[count:]:
                if each.name not in keywords and each.default is not each.empty:
                    del values[each.name]
        for each in parameters:
            if each.kind is each.VAR_KEYWORD:
                values[each.name] = {
                    key: self.selection.constructor_argument(key, value, is_keyword=True)
                    for key, value in values[each.name].items()
                }
            elif each.name in values:
                values[each.name] = self.selection.constructor_argument(each.name, values[each.name])
        if any(each.kind in (each.VAR_POSITIONAL, each.POSITIONAL_ONLY) for each in parameters):
            bound = inspect.BoundArguments(signature.replace(parameters=parameters), values)
            return bound.args, bound.kwargs
        rest: dict[str, Any] = next((values.pop(each.name) for each in parameters if each.kind is each.VAR_KEYWORD), {})
        return (), values | rest
