"""Flax NNX hands `jax.jit` flat lists of arrays. Their names are in the description of the graph beside them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any


class Graphs:
    """`names` are JAX's own for the leaves of `structure`, and are improved in place."""

    def __init__(self, structure: Any, names: list[str]) -> None:
        self._calls: dict[CodeType, list[str]] = {}
        for start, count, graph in _graphs(structure, 0):
            leaves: list[str] = []
            try:
                self._walk(iter(graph.nodes), iter(graph.attributes), "", leaves)
            except (AttributeError, StopIteration):  # another release describes its graphs in another way
                continue
            if leaves and len(leaves) == count:
                owner = re.sub(r"\.states\..*", "", names[start])
                names[start : start + count] = [owner + each for each in leaves]

    def module_of(self, codes: list[CodeType]) -> str | None:
        """Of the innermost `__call__` among these, if only one module has it."""
        paths = next((self._calls[each] for each in reversed(codes) if each in self._calls), [])
        return paths[0].lstrip(".") or None if len(paths) == 1 else None

    def _walk(self, nodes: Iterator[Any], attributes: Iterator[Any], path: str, leaves: list[str]) -> None:
        node = next(nodes)
        if type(node).__name__ == "VariableDef":
            leaves.append(path)
        elif type(node).__name__ == "NodeDef":
            if code := getattr(inspect.getattr_static(node.type, "__call__", None), "__code__", None):
                self._calls.setdefault(code, []).append(path)
            for _ in range(node.num_attributes):
                key, kind = next(attributes)
                if type(kind).__name__ == "NodeAttr":
                    self._walk(nodes, attributes, f"{path}.{key}", leaves)
                elif type(kind).__name__ == "LeafAttr":
                    leaves.append(f"{path}.{key}")


def _graphs(node: Any, start: int) -> Iterator[tuple[int, int, Any]]:
    """Each with the position of its first leaf, and their number."""
    if (data := node.node_data()) is None:
        return
    children = node.children()
    if data[0].__name__ == "NodeStates" and data[0].__module__.startswith("flax.nnx"):
        # With several states, as for their shardings, the leaves are in another order.
        if (graph := children[0].node_data()) is not None and len(children[1].children()) == 1:
            yield start, node.num_leaves, graph[1]
        return
    for child in children:
        yield from _graphs(child, start)
        start += child.num_leaves
