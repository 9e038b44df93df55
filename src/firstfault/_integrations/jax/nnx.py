"""Names the flat lists of arrays that Flax NNX hands `jax.jit`, from the description of the graph beside them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any


class Graphs:
    """Reads the NNX graphs in `structure`. `names` are JAX's own for its leaves, and are improved in place."""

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
                names[start : start + count] = [owner + leaf for leaf in leaves]

    def module_of(self, codes: list[CodeType]) -> str | None:
        """Return the module of the innermost `__call__` among these, if only one module has it."""
        paths = next((self._calls[code] for code in reversed(codes) if code in self._calls), [])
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
    """Yield each graph after the position of its first leaf and the number of its leaves."""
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
