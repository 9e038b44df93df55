"""Finds and names the tensors and NumPy arrays in a parsed pickle, inside whatever classes hold them."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

from firstfault._tools.files import arrays, stored
from firstfault._tools.files.job import Job, require
from firstfault._tools.files.pickles import PERSISTENT, Global, Node
from firstfault._tools.files.results import Unreadable

MAX_DEPTH = 200
MAX_KEY = 300
TENSOR_MAKERS = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}
ARRAY_MAKERS = {
    f"numpy.{core}.{maker}"
    for core in ("core", "_core")
    for maker in ("multiarray._reconstruct", "numeric._frombuffer")
}
# Leaving these out gives a pickled module's tensors the names that its state_dict() would.
UNNAMED_KEYS = ("_modules", "_parameters", "_buffers")


def find(job: Job, root: Any, root_name: str = "") -> list[tuple[str, Node]]:
    """Return the tensors, storages and arrays in the file's order, each with the shortest name that leads to it."""
    found = []
    seen: dict[int, object] = {}
    queue = deque([(root_name, root, 0)])
    while queue:
        name, value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if depth > MAX_DEPTH:
            raise Unreadable(f"its objects are nested more than {MAX_DEPTH} deep, which is the limit")
        if isinstance(value, Node):
            value = _unwrapped(value)
            if _holds_numbers(value):
                found.append((name or "(tensor)", value))
                continue
        for key, child in _children(value):
            if isinstance(child, Node | tuple):
                queue.append((_joined(name, key), child, depth + 1))
            elif isinstance(child, float) and math.isnan(child):
                job.note(f"{_joined(name, key)} is NaN; it is a plain number, such as a logged metric, not a tensor")
    return sorted(found, key=lambda item: item[1].position)


def _joined(name: str, key: str) -> str:
    return f"{name}.{key}" if name and key else name or key


def _unwrapped(node: Node) -> Node:
    """Return the plain tensor inside a subclass of Tensor, which is pickled as a call that makes it."""
    match node.arguments:
        case (Global(maker), _, tuple(arguments), state) if node.maker.startswith("torch._tensor._rebuild_from_type"):
            return Node(maker, node.position, arguments, state)
    return node


def _holds_numbers(node: Node) -> bool:
    if node.maker in ARRAY_MAKERS:
        return _object_items(node) is None
    return node.maker in TENSOR_MAKERS or node.maker in (PERSISTENT, "torch.storage._load_from_bytes")


def _object_items(node: Node) -> list[Any] | None:
    match node.state:
        case (_, _, _, _, Node(maker="", items=items)) if node.maker in ARRAY_MAKERS:
            return items
    return None


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple):
        yield from _numbered(value)
    if not isinstance(value, Node):
        return
    if (items := _object_items(value)) is not None:
        yield from [("", items[0])] if value.state[1] == () and items else _numbered(items)
        return
    wrapper = value.maker.startswith("torch._utils._rebuild_parameter") or len(value.arguments) == 1
    yield from [("", argument) for argument in value.arguments] if wrapper else _numbered(value.arguments)
    yield from _numbered(value.items)
    for position, (key, child) in enumerate(value.pairs):
        plain = isinstance(key, str) or (isinstance(key, int) and key.bit_length() < 64)
        yield "" if key in UNNAMED_KEYS else str(key if plain else position)[:MAX_KEY], child
    yield "", value.state


def _numbered(items: Any) -> Iterator[tuple[str, Any]]:
    return ((str(position), item) for position, item in enumerate(items))


def check_arrays(job: Job, root: Any, name: str) -> None:
    """Check every NumPy array in a parsed pickle."""
    job.result.tensors = job.result.tensors or 0
    for path, node in find(job, root, name):
        with job.part(path):
            check_array(job, path, node)


def check_array(job: Job, name: str, node: Node) -> None:
    """Check one pickled NumPy array."""
    match node.state, node.arguments:
        case (_, shape, Node() as dtype, fortran, data), _ if node.maker in ARRAY_MAKERS:
            order = "F" if fortran else "C"
        case _, (data, Node() as dtype, shape, str(order), *_) if node.maker in ARRAY_MAKERS:
            pass
        case _:
            raise Unreadable("not checked: it is a tensor that was pickled without torch.save")
    match dtype.arguments, dtype.state:
        case (str(code), *_), (_, str(byte_order), *_) if stored.is_sizes(shape):
            pass
        case _:
            raise Unreadable("damaged: it has no valid type and shape")
    if code.startswith("V"):
        raise Unreadable("not checked: it is a pickled array of records")
    if not code.startswith(("f", "c")):
        job.count_tensor()
        return
    numpy = require("numpy")
    try:
        values = numpy.frombuffer(_bytes_of(data), byte_order + code)
    except (ValueError, TypeError) as error:
        raise Unreadable(f"damaged: {error}") from error
    if values.size != math.prod(shape):
        raise Unreadable(f"damaged: it holds {values.size:,} of its {math.prod(shape):,} values")
    arrays.check_blocks(job, name, shape, values.dtype, [([0], values)], flat_order=order)


def _bytes_of(data: Any) -> Any:
    """Return an array's bytes. Protocol 2, which PyTorch uses, spells them as Latin-1 text."""
    if isinstance(data, Node):
        data = data.arguments[0] if data.arguments else b""
    return data.encode("latin-1") if isinstance(data, str) else data
