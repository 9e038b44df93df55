"""Finds the graphs that an operation of a traced function calls."""

from __future__ import annotations

from typing import Any

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")
BODIES = {
    **dict.fromkeys((*CALLS, "ReduceDataset", "ScanDataset"), ("f",)),
    **dict.fromkeys(("If", "StatelessIf"), ("then_branch", "else_branch")),
    **dict.fromkeys(("Case", "StatelessCase"), ("branches",)),
    **dict.fromkeys(LOOPS, ("cond", "body")),
}


def bodies_of(op: Any) -> list[Any]:
    """Return the graphs that an operation calls."""
    named = [op.get_attr(name) for name in BODIES.get(op.type, ())]
    names = [part.name for attr in named for part in (attr if isinstance(attr, list) else [attr])]
    return [_function_named(op.graph, name).graph for name in names]


def _function_named(graph: Any, name: str) -> Any:
    while (found := graph._get_function(name)) is None:
        graph = graph.outer_graph
    return found
