"""Finds and names whatever holds numbers in a parsed pickle, inside any classes."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from firstfault._tools.files.job import Job
from firstfault._tools.files.pickles import CALL, PERSISTENT, Global, Node
from firstfault._tools.files.results import Unreadable

MAX_DEPTH = 200
MAX_KEY = 300
LONGEST_DIGEST = 64  # bytes up to this length are hashes, dates and identifiers
TENSOR_MAKERS = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}
INLINE_STORAGE = "torch.storage._load_from_bytes"
META_TENSOR = "torch._utils._rebuild_meta_tensor_no_storage"
# The makers of the nodes that `find` adds, each with its arguments.
ARRAY = "(array)"  # type, bytes, shape, order, and the order of the axes or None. Its state is a masked array's mask
FLOATS = "(floats)"  # shape, and Python objects of which some are floats
BYTES = "(bytes)"  # the bytes
_LEAVES = {*TENSOR_MAKERS, INLINE_STORAGE, META_TENSOR, PERSISTENT, ARRAY, FLOATS}
_WRAPPERS = ("torch._utils._rebuild_parameter", "jax._src.array._reconstruct_array")
_MACHINE_FLOATS = {14: "<f4", 15: ">f4", 16: "<f8", 17: ">f8"}  # the `array` module's codes
# Leaving these out gives a pickled module's tensors the names that its state_dict() would.
UNNAMED_KEYS = ("_modules", "_parameters", "_buffers")


def find(job: Job, root: Any, root_name: str = "") -> list[tuple[str, Node]]:
    """Return the tensors, arrays and raw bytes in the file's order, each with the shortest name that leads to it.

    A Python float is a value only inside an array of objects. Elsewhere it is a setting or a logged metric.
    """
    found = []
    seen: dict[int, object] = {}
    queue = deque([(root_name, root, 0, 0, False)])
    while queue:
        name, value, depth, position, in_array = queue.popleft()
        if isinstance(value, float):
            if in_array:
                found.append((name, Node(FLOATS, position, ((), [value]))))
            elif math.isnan(value):
                job.note(f"{job.full_name(name)} is NaN; it is a plain number, such as a logged metric, not a tensor")
            continue
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if depth > MAX_DEPTH:
            raise Unreadable(f"its objects are nested more than {MAX_DEPTH} deep, which is the limit")
        if isinstance(value, bytes | bytearray) and len(value) > LONGEST_DIGEST:
            found.append((name, Node(BYTES, position, (bytes(value),))))
        if not isinstance(value, Node | tuple):
            continue
        node = _simplified(value, position, in_array)
        if node.maker in _LEAVES:
            found.append((name, node))
        for key, child in _children(node):
            if isinstance(child, Node | tuple | float | bytes | bytearray):
                queue.append((_joined(name, key), child, depth + 1, node.position, in_array or node.maker == FLOATS))
    return sorted(found, key=lambda item: item[1].position)


def _joined(name: str, key: str) -> str:
    return f"{name}.{key}" if name and key else name or key


def _simplified(value: Node | tuple[Any, ...], position: int, in_array: bool) -> Node:
    """Return one form for each kind of value that the libraries pickle in several ways."""
    if isinstance(value, tuple):
        match value:  # the state of an array, whichever class or library holds it
            case (int(), tuple(shape), Node("numpy.dtype"), bool(), Node(maker="", items=items), *rest):
                return Node(FLOATS, position, (shape, items), items=rest)
            case (int(), tuple(shape), Node("numpy.dtype") as dtype, bool(fortran), data, *rest):
                mask = rest.pop(0) if len(rest) == 2 and isinstance(rest[0], bytes) else None
                return Node(ARRAY, position, (dtype, data, shape, "F" if fortran else "C", None), mask, rest)
        value = Node("", position, items=list(value))
    position, maker = value.position, value.maker.replace("numpy._core.", "numpy.core.")
    match maker, value.arguments:
        case _, (Global(inner), _, tuple(arguments), state) if maker.startswith("torch._tensor._rebuild_from_type"):
            return Node(inner, position, arguments, state)
        case "numpy.core.numeric._frombuffer", (data, dtype, shape, order, *axes):
            return Node(ARRAY, position, (dtype, data, shape, order, next(iter(axes), None)))
        case "numpy.core.multiarray.scalar", (dtype, bytes(data) | str(data)):
            return Node(ARRAY, position, (dtype, data, (), "C", None))
        case "array._array_reconstructor", (_, _, int(code), bytes(data)):
            spelled = _MACHINE_FLOATS.get(code, "|u1")
            return Node(ARRAY, position, (spelled, data, (len(data) // int(spelled[2]),), "C", None))
        case "array.array", ("f" | "d", Node(items=items)):
            return Node(FLOATS, position, ((len(items),), items))
        case "", _ if in_array and any(isinstance(item, float) for item in value.items):
            return Node(FLOATS, position, ((len(value.items),), value.items))
    return value


def _children(node: Node) -> Iterator[tuple[str, Any]]:
    if node.maker == FLOATS:
        shape, items = node.arguments
        yield from (("" if shape == () else key, item) for key, item in _numbered(items) if type(item) is not float)
    elif node.maker not in _LEAVES and not _is_code(node):
        wrapper = node.maker.startswith(_WRAPPERS) or len(node.arguments) == 1
        yield from [("", argument) for argument in node.arguments] if wrapper else _numbered(node.arguments)
    yield from _numbered(node.items)
    for position, (key, child) in enumerate(node.pairs):
        plain = isinstance(key, str) or (isinstance(key, int) and key.bit_length() < 64)
        yield "" if key in UNNAMED_KEYS else str(key if plain else position)[:MAX_KEY], child
        if isinstance(key, Node | tuple):  # an optimizer keeps its state under the parameters themselves
            yield f"{position} (key)", key
    if node.maker != ARRAY:
        yield "", node.state


def _is_code(node: Node) -> bool:
    """Return whether this is a function's bytecode, as cloudpickle or dill stores it."""
    match node.maker, node.arguments:
        case maker, (Node(arguments=("CodeType",)), *_):
            return maker == CALL
    return node.maker == "dill._dill._create_code"


def _numbered(items: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    return ((str(position), item) for position, item in enumerate(items))
