"""Patches Flower. A hook takes the original function and then its arguments, and runs only while Flower is watched."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from firstfault._integrations.flower import FRAMEWORK, integration
from firstfault._runtime.guard import guard
from firstfault._runtime.patch import Function, patch, when_imported


def intercept(owner: object, name: str, hook: Function) -> None:
    """Send calls of `owner.name` to the hook."""

    def wrap(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs) if integration.is_watching else original(*args, **kwargs)

        return wrapper

    patch(owner, name, wrap)


def intercept_in(home: str, path: str, hook: Function) -> None:
    """Hook a function of a module as soon as that is imported. `path` may have dots, as in "Server.fit"."""
    *owners, name = path.split(".")
    when_imported(home, lambda module: intercept(functools.reduce(getattr, owners, module), name, hook))


def intercept_app(name: str, homes: Iterable[str], hook: Function) -> None:
    """Send calls of a class's instances to the hook, in whichever of these modules defines the class."""

    def found(module: ModuleType) -> None:
        if getattr(cls := getattr(module, name, None), "__module__", None) == module.__name__:
            intercept(cls, "__call__", hook)

    for home in homes:
        when_imported(home, found)


def intercept_subclasses(base: type[Any], hooks: Mapping[str, Function], package: str = "") -> None:
    """Hook these methods wherever a class of the package implements them: in `base`, and any subclass, now or later."""

    def hook_class(cls: type[Any]) -> None:
        for name, hook in hooks.items() if cls.__module__.startswith(package) else ():
            method = vars(cls).get(name)
            if isinstance(method, FunctionType) and not getattr(method, "__isabstractmethod__", False):
                intercept(cls, name, hook)

    def init_subclass(cls: type[Any], /, **options: Any) -> None:
        super(base, cls).__init_subclass__(**options)
        guard(f"a subclass of {base.__name__}", framework=FRAMEWORK).call(hook_class, cls)

    classes = [base]
    for cls in classes:
        hook_class(cls)
        classes += [subclass for subclass in cls.__subclasses__() if subclass not in classes]
    patch(base, "__init_subclass__", lambda _: classmethod(init_subclass))
