"""Holds every import of JAX's private modules, and what differs between its versions."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax._src import api, array, config, core, lib, pjit, source_info_util, stages, traceback_util

__all__ = ["api", "array", "config", "core", "lib", "pjit", "stages"]

# The primitives that only call a jaxpr. From 0.11, `eval_jaxpr` takes the place of `closed_call`.
PLAIN_CALLS = ("jit", "closed_call", "eval_jaxpr", "xla_metadata_call")
CALLS = (*PLAIN_CALLS, "call", "remat2", "custom_jvp_call", "custom_vjp_call")


def require_internals() -> None:
    """Raise unless this version has what C++ reads at each call, where a failure would be the program's own."""
    _ = array.ArrayImpl, jax.tree_util.default_registry.flatten
    _ = runs_compiled(), [setting.value for setting, _ in usual_settings()]


def hide_frames(file: str) -> None:
    """Keep JAX from taking this file for the user's, in its errors or in what it compiles."""
    source_info_util.register_exclusion(file)
    traceback_util.register_exclusion(file)


def runs_compiled() -> bool:
    """Return whether a jitted function that is called now runs compiled, on real values."""
    return bool(core.trace_state_clean() and not config.disable_jit.value)


def usual_settings() -> list[tuple[Any, Any]]:
    """Return settings, and values of theirs that together mean `runs_compiled`, so that C++ need not call it.

    The list is empty if this version of JAX keeps its current trace elsewhere.
    """
    settings: Any = config  # its annotations are those of one version
    try:
        probe: Any = core.EvalTrace()
        top: Any
        if hasattr(core, "trace_state_strong_ref"):
            trace, top, inner = core.trace_state_strong_ref, core.eval_trace, probe
            axes: tuple[Any, Any] = core.axis_env_state, core.top_axis_env
        else:  # before 0.10
            trace, top, inner = settings.trace_state, core.eval_trace._weakref, probe._weakref
            axes = settings.axis_env_state, ()
        with core.set_current_trace(probe):
            holds_trace = trace.value is inner
    except AttributeError:
        return []
    return [(trace, top), axes, (config.disable_jit, False)] if holds_trace else []


def opened(jaxpr: Any) -> Any:
    """Return the jaxpr inside a `ClosedJaxpr`. From 0.11 there is no such class, and a jaxpr holds its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many of those after them are carried."""
    if "ft_in" not in params:  # before 0.11
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def bind(primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Run a primitive with the parameters of an equation, and return the list of its results."""
    functions, options = (), primitive.get_bind_params(params)
    if isinstance(options, tuple):  # in 0.8
        functions, options = options
    made = primitive.bind(*functions, *operands, **options)
    return list(made) if primitive.multiple_results else [made]


def joined_nnx_graph(graph: Any) -> dict[str, Any] | None:
    """Return the fields of an NNX `GraphDef` in which each container of plain values is one static attribute.

    Early releases of Flax 0.12 take such a container apart, which hides from a capsule whose attribute its entries are.
    Later ones do not, and for those the answer is None.
    """
    flax = sys.modules[type(graph).__module__]
    if hasattr(flax, "StaticElem"):
        return None

    def walk(nodes: Iterator[Any], attributes: Iterator[Any]) -> tuple[list[Any], list[Any]]:
        node = next(nodes)
        kept_nodes, kept = [node], list[Any]()
        for _ in range(getattr(node, "num_attributes", 0)):
            key, kind = next(attributes)
            inner_nodes, inner = walk(nodes, attributes) if isinstance(kind, flax.NodeAttr) else ([], [])
            is_container = len(inner_nodes) == 1 and isinstance(inner_nodes[0], flax.NodeDef)
            is_plain = is_container and inner_nodes[0].index is None and not str(key).startswith("_pytree__")
            if is_plain and all(isinstance(entry, flax.Static) for _, entry in inner):
                rebuild = flax.get_node_impl_for_type(inner_nodes[0].type).unflatten
                kind = flax.Static(rebuild([(name, entry.value) for name, entry in inner], inner_nodes[0].metadata))
                inner_nodes, inner = [], []
            kept_nodes += inner_nodes
            kept += [(key, kind), *inner]
        return kept_nodes, kept

    nodes, attributes = walk(iter(graph.nodes), iter(graph.attributes))
    return {"nodes": nodes, "attributes": attributes, "num_leaves": graph.num_leaves}
