"""Calls back as soon as a framework has been imported. Until then it costs one comparison for each import."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

FRAMEWORKS = ("torch", "tensorflow", "keras", "jax", "flwr", "stable_baselines3", "ray.rllib")
# A program that has imported none of these, and no framework, is hardly running native code of its own.
NATIVE = ("ctypes", "cffi", "numpy")


class FrameworkImports:
    """A finder that finds nothing itself: it asks the others, and wraps the loader of the one that answers."""

    def __init__(self, imported: "Callable[[str], None]", names: "tuple[str, ...]" = FRAMEWORKS) -> None:
        self.imported = imported
        self._names = names
        self._asking = False

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self._names:
            if sys.modules.get(name) is not None:
                self.imported(name)

    def remove(self) -> None:
        self.imported = lambda name: None
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in self._names or self._asking:
            return None
        self._asking = True  # other import hooks delegate just as this one does
        try:
            for finder in list(sys.meta_path):
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec, self)  # type: ignore[assignment]
                    return spec
        finally:
            self._asking = False
        return None


class _Loader:
    def __init__(self, spec: "ModuleSpec", finder: FrameworkImports) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._finder = finder

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        self._spec.loader = module.__loader__ = self._loader
        try:
            self._loader.exec_module(module)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        self._finder.imported(self._spec.name)
