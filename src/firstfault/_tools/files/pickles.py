"""Reads a pickle as data. Nothing is imported, called or built: a call is only written down, as a `Node`."""

import io
import pickletools
from dataclasses import dataclass, field
from typing import Any

from firstfault._tools.files.results import Unreadable

MAX_BYTES = 100_000_000
MAX_OPERATIONS = 5_000_000

CONSTANTS: dict[str, object] = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
PERSISTENT = "(persistent)"
CALL = "(call)"  # of something that the pickle has made itself, which is the first argument


@dataclass(frozen=True)
class Global:
    """Stands for a class or function that the pickle names."""

    name: str


@dataclass(eq=False, slots=True)
class Node:
    """Stands for an object, a list or a dict. Keys are never hashed."""

    maker: str
    position: int
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)


class _Bounded:
    """Reads a stream up to the limit on a pickle's size."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self._left = MAX_BYTES
        self.ended = False

    def _spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise Unreadable(f"its pickled part claims more than {MAX_BYTES:,} bytes, which is the limit")

    def read(self, size: int) -> bytes:
        self._spend(size)
        data = self._stream.read(size)
        self.ended = len(data) < size
        return data

    def readline(self) -> bytes:
        line = self._stream.readline(self._left + 1)
        self._spend(len(line))
        self.ended = not line.endswith(b"\n")
        return line


def parse(stream: io.BufferedIOBase) -> Any:
    """Return the pickle's root value, and leave the stream just after it."""
    source: Any = _Bounded(stream)
    machine = _Machine()
    try:
        for position, (opcode, argument, _) in enumerate(pickletools.genops(source)):
            if position > MAX_OPERATIONS:
                raise Unreadable(f"its pickled part has more than {MAX_OPERATIONS:,} operations, which is the limit")
            machine.step(opcode.name, argument, position)
        return machine.stack.pop()
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        if source.ended:
            raise Unreadable("truncated: it ends inside its pickled part") from error
        raise Unreadable("damaged: its pickled part is not a valid pickle") from error


class _Machine:
    """Runs pickle opcodes on a stack of plain values and nodes."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def _marked(self) -> list[Any]:
        items, self.stack = self.stack, self._outer.pop()
        return items

    def _last(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def step(self, name: str, argument: Any, position: int) -> None:
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "MARK":
                self._outer.append(self.stack)
                self.stack = []
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._last(1) if name == "APPEND" else self._marked()
                self.stack[-1].items += items
            case "SETITEM" | "SETITEMS":
                items = self._last(2) if name == "SETITEM" else self._marked()
                self.stack[-1].pairs += zip(items[::2], items[1::2], strict=True)
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].state = state
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._marked()
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                value = self._value(name, argument, position)
                self.stack.append(value)

    def _value(self, name: str, argument: Any, position: int) -> Any:
        match name:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[argument]
            case "DUP":
                return self.stack[-1]
            case "TUPLE":
                return tuple(self._marked())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._last(int(name[-1])))
            case "EMPTY_LIST" | "EMPTY_DICT" | "EMPTY_SET" | "EXT1" | "EXT2" | "EXT4" | "NEXT_BUFFER":
                return Node("", position)
            case "LIST" | "FROZENSET":
                return Node("", position, items=self._marked())
            case "DICT":
                items = self._marked()
                return Node("", position, pairs=list(zip(items[::2], items[1::2], strict=True)))
            case "GLOBAL":
                return _global(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return _global(".".join(self._last(2)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, arguments, *keywords = self._last(3 if name == "NEWOBJ_EX" else 2)
                return _call(maker, (*arguments, *keywords) if keywords else arguments, position)
            case "INST":
                return _call(Global(argument.replace(" ", ".")), tuple(self._marked()), position)
            case "OBJ":
                maker, *arguments = self._marked()
                return _call(maker, tuple(arguments), position)
            case "BINPERSID" | "PERSID":
                return Node(PERSISTENT, position, (argument or self.stack.pop(),))
        return CONSTANTS.get(name, argument)


def _global(name: str) -> Global:
    if name == "joblib.numpy_pickle.NumpyArrayWrapper":  # its bytes follow in the middle of the opcodes
        raise Unreadable("not checked: joblib wrote it, and scan does not read joblib's arrays")
    return Global(name)


def _call(maker: Any, arguments: Any, position: int) -> Any:
    arguments = arguments if isinstance(arguments, tuple) else (arguments,)
    match maker, arguments:
        case Global("_codecs.encode"), (str(text), "latin1"):  # how protocol 2, which PyTorch uses, spells bytes
            return text.encode("latin-1")
        case Global("builtins.bytearray" | "__builtin__.bytearray" | "__builtin__.bytes"), () | (bytes(),):
            return b"".join(arguments)
        case Global(name), _:
            return Node(name, position, arguments)
    return Node(CALL, position, (maker, *arguments))
