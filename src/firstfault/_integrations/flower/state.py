"""The session that the hooks report to, and the means by which a failure of ours stays ours."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from firstfault._base.errors import Fault
from firstfault._base.import_hook import FrameworkImports
from firstfault._runtime.session import Stop

if TYPE_CHECKING:
    from firstfault._diagnosis.federation.validator import RoundValidator
    from firstfault._runtime.session import Session

FRAMEWORK = "flwr"
Function = Callable[..., Any]
Result = TypeVar("Result")

session: Session | None = None
_referee: RoundValidator | None = None
_lock = threading.Lock()


class Halt(Stop, Exception):
    """Flower cleans up after an Exception, and Python ends quietly at a SystemExit."""

    def __str__(self) -> str:
        return "firstfault stopped the run at a fault"


def start(new: Session | None) -> None:
    global session, _referee
    session, _referee = new, None


def referee() -> RoundValidator:
    """Call through `safely`. Most of Flower's processes never need one."""
    global _referee
    with _lock:
        if _referee is None:
            from firstfault._diagnosis.federation.validator import RoundValidator

            assert session is not None
            _referee = RoundValidator(session, FRAMEWORK)
        return _referee


def safely(work: Callable[..., Result], *args: Any, **kwargs: Any) -> Result | None:
    """None if Flower is not being watched, as it no longer is after an error in `work`."""
    if (watching := session) is None:
        return None
    try:
        return work(*args, **kwargs)
    except (Fault, Stop):
        raise
    except Exception as error:
        start(None)
        watching.failed(FRAMEWORK, error, blind=True)
        return None


def when_imported(name: str, hook: Callable[[ModuleType], object]) -> None:
    def imported(_: str) -> None:
        try:
            hook(sys.modules[name])
        except Exception as error:
            if session is not None:
                session.failed(name, error)

    FrameworkImports(imported, (name,)).install()


def replace(owner: object, name: str, hook: Function) -> None:
    """Calls of `owner.name` go to `hook(original, ...)` while Flower is watched."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs) if is_watching() else original(*args, **kwargs)

    setattr(owner, name, wrapper)


def replace_call(name: str, homes: tuple[str, ...], hook: Function) -> None:
    """The same for calls of a class's instances. It has had several homes in Flower's versions."""

    def found(module: ModuleType) -> None:
        if getattr(cls := getattr(module, name, None), "__module__", None) == module.__name__:
            replace(cls, "__call__", hook)

    for home in homes:
        when_imported(home, found)


def for_each_subclass(base: type[Any], hook: Callable[[type[Any]], None]) -> None:
    """The class itself, those that derive from it, and those that will."""

    def init_subclass(cls: type[Any], /, **options: Any) -> None:
        super(base, cls).__init_subclass__(**options)
        hook(cls)

    pending, seen = [base], set()
    while pending:
        if (cls := pending.pop()) not in seen:
            seen.add(cls)
            hook(cls)
            pending += cls.__subclasses__()
    base.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment]


def replace_methods(cls: type[Any], hooks: Mapping[str, Function]) -> None:
    """Those that this class itself implements."""
    for name, hook in hooks.items():
        method = vars(cls).get(name)
        if isinstance(method, FunctionType) and not getattr(method, "__isabstractmethod__", False):
            replace(cls, name, hook)


def is_watching() -> bool:
    return session is not None
