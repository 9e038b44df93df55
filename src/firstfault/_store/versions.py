"""Finds the versions of the packages that this process has loaded, and digests of the project's own source files."""

import contextlib
import os
import sys
from types import ModuleType
from typing import Any

from firstfault._base import VERSION
from firstfault._base.errors import UsageError
from firstfault._store import runs

MOST_FILES = 300
LARGEST_FILE = 4 << 20
_PACKAGES = """accelerate cv2 datasets deepspeed equinox flax flwr h5py jax jaxlib keras lightning monai numpy nvflare
opacus openfl optax pandas peft PIL pyarrow pytorch_lightning ray scipy sklearn tensorflow tf_keras timm tokenizers
torch torchaudio torchvision transformers triton xformers"""


class LoadedCode:
    """Tracks which packages and source files have been reported."""

    def __init__(self) -> None:
        self._modules: set[str] = set()
        self._versions: set[str] = set()
        self._files: set[str] = set()
        self._directory = ""

    def changes(self) -> dict[str, dict[str, str]]:
        """Return the versions and digests that are new since the last call."""
        versions = {name: version for name, version in _versions().items() if name not in self._versions}
        self._versions.update(versions)
        code = {}
        for name, file in self._new_files():
            if len(self._files) < MOST_FILES and (path := self._relative(name, file)) not in self._files:
                with contextlib.suppress(OSError, ValueError):
                    code[path] = _digest(file)
                    self._files.add(path)
        return {"versions": versions, "code": code}

    def _new_files(self) -> list[tuple[str, str]]:
        from firstfault._base import source

        library, found = os.path.dirname(os.__file__) + os.sep, []
        for name, module in sys.modules.copy().items():
            if name not in self._modules and type(file := members(module).get("__file__")) is str:
                self._modules.add(name)
                is_candidate = file.endswith(".py") and "-packages" not in file and not file.startswith(library)
                if is_candidate and not name.startswith(("firstfault", "__autograph_")) and source.is_users(file):
                    found.append((name, file))
        return found

    def _relative(self, module: str, file: str) -> str:
        """Return a file's path from the run's directory, or else from where its module was imported."""
        if not self._directory:
            self._directory = os.path.join(_run_directory(), "")
        if (original := runs.original_of(file)) != file:
            return original
        if file.startswith(self._directory):
            return os.path.normpath(file.removeprefix(self._directory))
        depth = module.count(".") + 1 + (os.path.basename(file) == "__init__.py")
        return "/".join(file.split(os.sep)[-depth:])


def _run_directory() -> str:
    with contextlib.suppress(KeyError, UsageError):
        return str(runs.read_info(os.environ["FIRSTFAULT_RUN"])["directory"])
    with contextlib.suppress(OSError):
        return os.getcwd()
    return os.devnull


def _versions() -> dict[str, str]:
    system = os.uname()
    versions = {
        "python": ".".join(map(str, sys.version_info[:3])),
        "platform": f"{system.sysname.lower()}-{system.machine}",
        "firstfault": VERSION,
    }
    for name in _PACKAGES.split():
        if isinstance(version := members(sys.modules.get(name)).get("__version__"), str):
            versions[name] = str(version)[:64]
    return versions


def members(value: object) -> dict[str, Any]:
    """Return the namespace of a module or a class. Any other way of asking would make a lazy module load."""
    if issubclass(type(value), type):
        return dict(vars(value))
    return object.__getattribute__(value, "__dict__") if issubclass(type(value), ModuleType) else {}


def _digest(file: str) -> str:
    import hashlib

    with open(file, "rb") as source:
        return hashlib.sha256(source.read(LARGEST_FILE).replace(b"\r\n", b"\n")).hexdigest()[:16]
