"""Starts again the generators that a training loop takes its data from, with no DataLoader in between.

A generator cannot be rewound, and an exception has closed the one that a `for` statement made. So the expression in
that statement is evaluated again, and a generator in a variable is made anew from its arguments.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import inspect
import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CellType, CodeType, FrameType, FunctionType, GeneratorType
from typing import Any

from firstfault._base import source
from firstfault._base.debug import tolerate
from firstfault._base.findings import Frame
from firstfault._diagnosis.handwritten import syntax
from firstfault._diagnosis.streams import reading
from firstfault._diagnosis.streams.huggingface import is_dataset
from firstfault._diagnosis.streams.tracking import Narrowing
from firstfault._diagnosis.tables.bindings import binds
from firstfault._diagnosis.tables.readers import is_a
from firstfault._diagnosis.tables.variables import stacks

_MOST_STREAMS = 4
_READERS = ("read_csv", "read_table", "read_fwf", "read_json")


@dataclass
class GeneratorStream:
    """A generator that can be made anew. Only for an isolated child."""

    name: str
    start: Callable[[], Iterable[Any]]
    parts: list[Any] = field(default_factory=list)
    begins_at_start: bool = True  # as far as can be told: none of the values that it is made from has been reassigned
    code: CodeType | None = None
    has_model: bool = False  # it is given a model or an optimizer, which running it might change

    @contextlib.contextmanager
    def opened(self, narrowing: Narrowing | None = None, *, alone: bool = False) -> Iterator[Iterator[Any]]:
        """Give an iterator from the first record."""
        with (narrowing or contextlib.nullcontext)():
            if isinstance(records := self.start(), list | tuple):
                raise reading.Unreadable("it is no stream")
            yield reading.counted(records)


def streams_around(stack: list[Frame]) -> list[GeneratorStream]:
    """Return the generators that the loops around these lines take their items from, outermost first."""
    frames = {(frame.f_code.co_filename, frame.f_code.co_name): frame for found in stacks() for frame in found}
    streams: list[GeneratorStream] = []
    for place in reversed(stack):
        frame = frames.get((place.file, place.function))
        script = syntax.script_of(place.file) if frame is not None and source.is_users(place.file) else None
        if frame is None or script is None or (statement := script.statement_at(place.line)) is None:
            continue
        names = {**frame.f_globals, **frame.f_locals}
        loops = [node for node in script.around(statement) if isinstance(node, ast.For | ast.While)]
        for loop in (loop for loop in loops if isinstance(loop, ast.For)):
            streams += _in_expression(loop.iter, loop, names)
        for call in (node for loop in loops[:1] for node in ast.walk(loop) if isinstance(node, ast.Call)):
            if syntax.name_of(call.func) in ("next", "islice") and call.args:
                streams += _in_expression(call.args[0], None, names)
    running = {frame.f_code for found in stacks() for frame in found}  # a generator that trains is no source of data
    return [stream for stream in streams if stream.code not in running and not stream.has_model][:_MOST_STREAMS]


def _in_expression(node: ast.expr, loop: ast.For | None, names: dict[str, Any]) -> Iterator[GeneratorStream]:
    """Yield the stream that an expression gives, or those in its arguments, as in `enumerate(batches(path))`."""
    made_by = _value_of(node.func if isinstance(node, ast.Call) else node, names)
    if isinstance(made_by, GeneratorType) and made_by.gi_frame is not None:
        parts = _parts_among(made_by.gi_frame.f_locals.values())
        name = _name_of(made_by.gi_frame.f_locals.get("self"), made_by.__name__)
        given = [made_by.gi_frame.f_locals.get(argument) for argument in _arguments_of(made_by.gi_frame)]
        start = functools.partial(_restarted, made_by)
        yield GeneratorStream(name, start, parts, _keeps_arguments(made_by), made_by.gi_code, _has_model(given))
    elif _is_repeatable(node, made_by):
        read = syntax.names_read(node) & names.keys()
        code = compile(ast.Expression(node), "<loop>", "eval")
        is_constant = loop is None or not any(binds(statement, name) for statement in loop.body for name in read)
        is_constant = is_constant and all(_keeps_arguments(names[name]) for name in read)

        def evaluate() -> Any:
            return eval(code, names | {name: _restarted(names[name]) for name in read})

        name = _name_of(getattr(made_by, "__self__", made_by), getattr(made_by, "__name__", "a generator"))
        parts = _parts_among([getattr(made_by, "__self__", made_by), *(names[name] for name in read)])
        function = made_by if inspect.isroutine(made_by) else getattr(made_by, "__iter__", None)
        own, has_model = getattr(function, "__code__", None), _has_model(names[name] for name in read)
        yield GeneratorStream(name, evaluate, parts, is_constant, own, has_model)
    elif isinstance(node, ast.Call):
        for argument in node.args:
            yield from _in_expression(argument, loop, names)


def _value_of(node: ast.expr, names: dict[str, Any]) -> Any:
    """Return what a name or a chain of attributes refers to, and None for any other expression."""
    with tolerate():  # a property of the program's
        if isinstance(node, ast.Attribute):
            return getattr(_value_of(node.value, names), node.attr, None)
    return names.get(node.id) if isinstance(node, ast.Name) else None


def _is_repeatable(node: ast.expr, made_by: Any) -> bool:
    """Return whether this expression gives a stream when it is evaluated again, as `read_csv` does in chunks."""
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.GeneratorExp) or _is_stream(made_by)
    reads_file = (
        inspect.isfunction(made_by) and str(made_by.__module__).startswith("pandas") and made_by.__name__ in _READERS
    )
    return any(given.arg == "chunksize" for given in node.keywords) if reads_file else _makes_stream(made_by)


def _makes_stream(function: Any) -> bool:
    if isinstance(function, type):
        return _is_users(getattr(function, "__iter__", None))
    return _is_users(function) or is_dataset(getattr(function, "__self__", None), "IterableDataset")


def _is_stream(value: Any) -> bool:
    return _is_users(getattr(type(value), "__iter__", None)) or is_dataset(value, "IterableDataset")


def _is_users(function: Any) -> bool:
    function = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    return hasattr(function, "__code__") and source.is_users(function.__code__.co_filename)


def _name_of(owner: Any, otherwise: str) -> str:
    return type(owner).__name__ if _is_stream(owner) else otherwise if otherwise.isidentifier() else "a generator"


def _has_model(values: Iterable[Any]) -> bool:
    return any(is_a(value, "torch.nn", "Module") or is_a(value, "torch.optim", "Optimizer") for value in values)


def _parts_among(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values if type(value) is list or _is_stream(value)}.values())


def _arguments_of(frame: FrameType) -> list[str]:
    arguments = inspect.getargs(frame.f_code)
    return [*arguments.args, *filter(None, (arguments.varargs, arguments.varkw))]


def _keeps_arguments(value: Any) -> bool:
    """Return False for a generator that counts in an argument, and so would start again from where it is now."""
    if not isinstance(value, GeneratorType) or (frame := value.gi_frame) is None:
        return True
    stores = (found.argval for found in dis.get_instructions(frame.f_code) if found.opname.startswith("STORE_"))
    stored = {name for names in stores for name in (names if isinstance(names, tuple) else [names])}
    given = {name: frame.f_locals.get(name) for name in _arguments_of(frame)}
    return all(_keeps_arguments(it) and not (name in stored and isinstance(it, int)) for name, it in given.items())


def _restarted(value: Any) -> Any:
    """Return an iterator like this one at its start. Any other value is returned as it is."""
    if isinstance(value, GeneratorType) and (frame := value.gi_frame) is not None:
        code, values = frame.f_code, frame.f_locals
        given = {name: _restarted(values.get(name)) for name in (*_arguments_of(frame), *code.co_freevars)}
        cells = tuple(CellType(given[name]) for name in code.co_freevars)
        names = inspect.getargs(code)
        positional = [*(given[name] for name in names.args[: code.co_argcount]), *given.get(names.varargs or "", ())]
        keywords = {name: given[name] for name in names.args[code.co_argcount :]} | given.get(names.varkw or "", {})
        return FunctionType(code, frame.f_globals, closure=cells)(*positional, **keywords)
    if type(value) is io.TextIOWrapper and type(value.buffer) is io.BufferedReader:
        return open(value.name, encoding=value.encoding, errors=value.errors)
    if isinstance(value, map | filter | zip) or type(value) in (type(iter([])), type(iter(()))):
        make, arguments = value.__reduce__()[:2]
        return make(*map(_restarted, arguments))
    return value
