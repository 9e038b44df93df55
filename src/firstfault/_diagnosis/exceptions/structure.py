"""Compares the fields, shapes and types of samples, to say how one differs from the rest. It needs no framework."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import numbers
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from firstfault._base.catalogue import Message
from firstfault._base.findings import BadValue

Value = TypeVar("Value", bound=Hashable)
Aspect = Literal["missing", "none", "type", "shape", "extra", "dtype"]

_ORDER: tuple[Aspect, ...] = ("missing", "none", "type", "shape", "extra", "dtype")  # the likeliest cause first
_DEEPEST, _MOST_MEMBERS = 6, 256
_MOST_SHAPES = 4
_OTHER_CHANNELS = ((), (1,), (2,), (4,))


class Layout(NamedTuple):
    """Describes one field without its values."""

    type: str  # "number", "str", "None", "list", or the name of a class
    shape: tuple[int, ...] | None = None
    dtype: str | None = None  # of an array, an image or a number, or what a list holds


Structure = dict[str, Layout]  # by path, as in "['image']" or "[0]". The whole sample's is ""


@dataclass(frozen=True)
class Difference:
    """Says how one field of a sample differs from the same field of the others."""

    aspect: Aspect
    path: str
    own: str = ""  # the shape or the type, as it is printed
    usual: str = ""  # the others'. A * stands for a length that varies among them
    in_channels: bool = False  # the shapes are those of one image in colour and in grey, or with transparency

    def message(self) -> Message:
        """Return the cause and the fix, without a code."""
        facts = {"own": self.own, "usual": self.usual, "in_channels": self.in_channels}
        return Message(
            f"loading.differs_{self.aspect}", field=name_of(self.path) if self.path else "The sample", **facts
        )

    def label(self) -> str:
        """Return a few words for `Finding.label`."""
        if self.aspect in ("missing", "extra"):
            return f"{name_of(self.path)} is {'missing from' if self.aspect == 'missing' else 'only in'} this sample"
        return f"{name_of(self.path)} is {self.own}, and the others are {self.usual}"

    def bad_value(self) -> BadValue:
        """Return what `firstfault show` is to mark."""
        if self.aspect == "missing":
            return BadValue("missing", self.path)
        return BadValue("shape" if self.aspect == "shape" else "type", self.path, expected=self.usual or "absent")


class Usual:
    """Holds what at least `share` of some samples have in common. With a share of 1, all of them must agree."""

    def __init__(self, structures: Iterable[Structure], share: float = 1.0) -> None:
        self._all, self._share = list(structures), share
        self._paths = list(dict.fromkeys(path for structure in self._all for path in structure))
        self._fields = {path: self._field(path) for path in self._paths if self._is_present(path)}
        self._optional = {path for path in self._paths if self._is_present(path) is None}

    def differences(self, structure: Structure) -> list[Difference]:
        """Return how a sample differs, the likeliest cause of a failure first."""
        found: list[Difference] = []
        for path in dict.fromkeys((*self._fields, *structure) if self._all else ()):
            if path in self._optional or any(path.startswith(outer.path) for outer in found if outer.aspect != "dtype"):
                continue
            if (difference := self._compare(path, structure.get(path))) is not None:
                found.append(difference)
        return sorted(found, key=lambda difference: _ORDER.index(difference.aspect))

    def varying(self) -> dict[str, list[str]]:
        """Return a few shapes of each field whose shape varies among the samples, by its path."""
        found = {}
        for path in self._paths:
            shapes = [structure[path].shape for structure in self._all if path in structure]
            if len(known := dict.fromkeys(shape for shape in shapes if shape is not None)) > 1:
                found[path] = [_shown(shape) for shape in itertools.islice(known, _MOST_SHAPES)]
        return found

    def _compare(self, path: str, own: Layout | None) -> Difference | None:
        if path not in self._fields:
            return Difference("extra", path)
        if own is None:
            return Difference("missing", path)
        kind, shape, dtype = self._fields[path]
        if kind is not None and own.type != kind:
            usual = dtype if kind == "number" and dtype else kind
            return Difference("none" if own.type == "None" else "type", path, _type_name(own), usual)
        if shape is not None and own.shape is not None:
            pairs = zip(own.shape, shape, strict=False)
            if len(own.shape) != len(shape) or any(usual not in (None, length) for length, usual in pairs):
                return Difference("shape", path, _shown(own.shape), _shown(shape), _in_channels(own.shape, shape))
        if dtype is not None and own.dtype is not None and own.dtype != dtype:
            return Difference("dtype", path, own.dtype, dtype)
        return None

    def _is_present(self, path: str) -> bool | None:
        return self._common([path in structure for structure in self._all])

    def _field(self, path: str) -> tuple[str | None, tuple[int | None, ...] | None, str | None]:
        layouts = [structure[path] for structure in self._all if path in structure]
        shapes = [layout.shape for layout in layouts if layout.shape is not None]
        shape = None
        if (rank := self._common([len(shape) for shape in shapes])) is not None:
            shape = tuple(self._common([it[axis] for it in shapes if len(it) == rank]) for axis in range(rank))
        dtypes = [layout.dtype for layout in layouts if layout.dtype is not None]
        return self._common([layout.type for layout in layouts]), shape, self._common(dtypes)

    def _common(self, values: Sequence[Value]) -> Value | None:
        for value, count in collections.Counter(values).most_common(1):
            if count >= self._share * len(values) and 2 * count > len(values):
                return value
        return None


def structure_of(sample: object) -> Structure:
    """Return the layout of each field of a sample, and of each container in it. The result can be pickled."""
    return dict(_layouts(sample, "", 0))


def name_of(path: str) -> str:
    """Return how a report refers to the field at this path."""
    return f"sample{path}" if path else "the sample"


def _layouts(value: Any, path: str, depth: int) -> Iterator[tuple[str, Layout]]:
    if depth == _DEEPEST or (members := _members(value, is_whole=not depth)) is None:
        yield path, _layout(value)
        return
    is_sequence = isinstance(value, list | tuple)
    yield path, Layout("tuple" if is_sequence else "dict" if isinstance(value, Mapping) else type(value).__name__)
    for step, member in itertools.islice(members, _MOST_MEMBERS):
        yield from _layouts(member, path + step, depth + 1)


def _members(value: Any, *, is_whole: bool) -> Iterable[tuple[str, Any]] | None:
    """Return the fields of a container, or None for one value. A list is one value, unless it is the whole sample."""
    if isinstance(value, Mapping):
        return ((f"[{key!r}]", member) for key, member in value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ((f".{name}", getattr(value, name)) for name in value._fields)
    if isinstance(value, tuple) or (isinstance(value, list) and is_whole and len(set(map(_layout, value))) > 1):
        return ((f"[{position}]", member) for position, member in enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((f".{entry.name}", getattr(value, entry.name, None)) for entry in dataclasses.fields(value))
    if hasattr(type(value), "to_dict") and hasattr(type(value), "keys"):  # a graph, or a row of a table
        return _members(value.to_dict(), is_whole=is_whole)
    return None


def _layout(value: Any) -> Layout:
    name = type(value).__name__
    if value is None:
        return Layout("None")
    if isinstance(value, str):
        return Layout("str")
    if isinstance(value, numbers.Number):
        return Layout("number", dtype=name)
    if isinstance(value, list):
        return _layout_of_list(value)
    if hasattr(value, "getbands"):  # one of Pillow's images
        return Layout("Image", (value.height, value.width), value.mode)
    if hasattr(value, "shape") and hasattr(value, "dtype") and not getattr(value, "is_nested", False):
        dtype = str(getattr(value.dtype, "name", value.dtype)).removeprefix("torch.")
        is_text = dtype.startswith(("str", "bytes"))  # NumPy's name has the length in it
        return Layout(name.replace("memmap", "ndarray"), tuple(map(int, value.shape)), "str" if is_text else dtype)
    return Layout(name)


def _layout_of_list(items: list[Any]) -> Layout:
    shape, level = [len(items)], items
    while level and len(shape) < _DEEPEST and all(type(item) is list and len(item) == len(level[0]) for item in level):
        shape.append(len(level[0]))
        level = list(itertools.chain.from_iterable(level))
    kinds = sorted("None" if kind is type(None) else kind.__name__ for kind in set(map(type, level)))
    return Layout("list", tuple(shape), f"a list of {' and '.join(kinds)}" if kinds else None)


def _in_channels(own: tuple[int | None, ...], usual: tuple[int | None, ...]) -> bool:
    for colour, other in ((own, usual), (usual, own)):
        if len(colour) == 3 and colour[0] == 3 and other in [(*count, *colour[1:]) for count in _OTHER_CHANNELS]:
            return True
        if len(colour) == 3 and colour[2] == 3 and other in [(*colour[:2], *count) for count in _OTHER_CHANNELS]:
            return True
    return False


def _type_name(layout: Layout) -> str:
    return layout.dtype if layout.type == "number" and layout.dtype else layout.type


def _shown(shape: Iterable[int | None]) -> str:
    return f"[{', '.join('*' if length is None else str(length) for length in shape)}]"
