"""Checks what was read from a file against the model, after filling in the fields that an older file lacks.

A file that passes can be rendered, so any later exception is a bug of ours and is never blamed on the file.
"""

import dataclasses
import functools
from typing import Any, TypedDict

import msgspec

from firstfault._base.errors import UsageError
from firstfault._base.findings import stored_fields
from firstfault._report import model
from firstfault._store import event_log, ledger


def check(value: object, kind: Any, path: str, within: str = "") -> None:
    """Raise UsageError, naming the file and the field, unless the value has this type. Unknown fields pass."""
    try:
        msgspec.convert(value, kind)
        msgspec.convert({"value": value}, _JSON)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"{path} is damaged{within}: {error!s:.300}") from None


def check_log(log: event_log.Log) -> None:
    """Fill in the fields that the log's events lack, and raise UsageError if any has the wrong type."""
    for event in log.events:
        _check_event(event, _LOG_EVENTS, log.path or "the event log in memory")


def read_ledger(path: str) -> tuple[int | None, list[dict[str, Any]]]:
    """Return the process id and the events of a ledger, or raise UsageError."""
    pid, events = ledger.read(path)
    check(pid, model.Int | None, path, " in its pid")
    for event in events:
        _check_event(event, _LEDGER_EVENTS, path)
    return pid, events


def add_defaults(fault: dict[str, Any]) -> None:
    """Give the fields that a stored fault lacks the defaults of `Finding`."""
    fault.setdefault("source")
    for field in stored_fields():
        if field.default_factory is not dataclasses.MISSING:
            fault.setdefault(field.name, field.default_factory())
        elif field.default is not dataclasses.MISSING:
            fault.setdefault(field.name, field.default)


def _check_event(event: dict[str, Any], types: dict[str, Any], path: str) -> None:
    sort = event.get("type")
    if (kind := types.get(sort) if isinstance(sort, str) else None) is None:
        return check(event, _ANY_EVENT, path, " in an event")
    for name in kind.__annotations__:
        if isinstance(value := event.setdefault(name), dict) and name in ("fault", "origin"):
            add_defaults(value)
    check(event, kind, path, f" in a `{sort}` event")


def _mapping(**fields: Any) -> Any:
    """Make a type of mapping with these fields. msgspec prepares such a type once, and a bare union at every call."""
    return TypedDict("Mapping", fields)  # type: ignore[operator]


_ANY_EVENT = _mapping(type=str, time=model.Int)
_LOG_EVENTS = {sort: _mapping(**fields) for sort, fields in model.LOG_EVENTS.items()}
_LEDGER_EVENTS = {sort: _mapping(time=model.Int, **fields) for sort, fields in model.LEDGER_EVENTS.items()}
# Fields that we do not know are written out again with the report, so they too must be shallow and free of NaN.
_SCALAR: Any = model.Finite | int | str | bool | None
_JSON = _mapping(value=functools.reduce(lambda inner, _: _SCALAR | list[inner] | dict[str, inner], range(7), _SCALAR))  # type: ignore[valid-type]
