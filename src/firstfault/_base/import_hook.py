"""Lists the frameworks, and calls back as soon as one has been imported. That costs one comparison for each import.

`_boot` loads this file into every Python of a run, however old, and whether or not it can import firstfault.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# For each module whose import starts an integration: its package in `_integrations`, and the packages whose frames
# are left out of a stack.
FRAMEWORKS = {
    "torch": ("torch", ("torch",)),
    "tensorflow": ("tensorflow", ("tensorflow", "tf_keras")),
    "keras": ("keras", ("keras",)),
    "jax": ("jax", ("jax", "jaxlib", "optax", "flax")),
    "flwr": ("flower", ()),
    "stable_baselines3": ("rl.stable_baselines", ()),
    "ray.rllib": ("rl.rllib", ()),
    "numpy": ("numpy", ()),
}


class FrameworkImports:
    """Notices imports. It finds no module itself: it asks the other finders, and wraps the loader that they give."""

    def __init__(self, imported: "Callable[[str], object]", names: "Collection[str]" = FRAMEWORKS) -> None:
        self.imported = imported
        self._names = names
        self._asking = False

    def install(self) -> None:
        """Begin to notice imports, and call back for those that have been made already."""
        sys.meta_path.insert(0, self)
        for name in self._names:
            if sys.modules.get(name) is not None:
                self.imported(name)

    def remove(self) -> None:
        """Notice no more imports."""
        self.imported = lambda name: None
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        """Return another finder's spec for a listed module, with a loader that calls back."""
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
    """Calls back once the real loader has run the module."""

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
