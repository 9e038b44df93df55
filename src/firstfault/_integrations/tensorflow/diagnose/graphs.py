"""The order in which a traced function's operations are run again."""

from __future__ import annotations

import collections
from typing import Any

from firstfault._integrations.tensorflow import functions


class Plan:
    """Tensors are known by their names."""

    def __init__(self, graph: Any) -> None:
        self.inputs = [each.name for each in graph.inputs]
        self.outputs = [each.name for each in graph.outputs]
        self.losses = getattr(functions.marks.get(graph), "losses", ())
        ordered = [
            each for each in _in_order(graph) if "firstfault/" not in each.name and "firstfault_" not in each.name
        ]
        self.steps = [
            (op, [each.name for each in op.inputs], [each.name for each in op.outputs])
            for op in ordered
            if op.type not in ("Placeholder", "NoOp")
        ]
        self.uses = collections.Counter(name for _, inputs, _ in self.steps for name in inputs)
        self.uses.update(self.outputs)


def _in_order(graph: Any) -> list[Any]:
    """As the program made them, except that a gradient adds inputs to a loop after the loop was made."""
    ordered: dict[Any, None] = {}
    for last in graph.get_operations():
        pending = [last]
        while pending:
            missing = [each.op for each in pending[-1].inputs if each.op not in ordered]
            if missing:
                pending += missing
            else:
                ordered[pending.pop()] = None
    return list(ordered)
