"""Waits, in every Python process under `firstfault run`, for a framework to be imported, and then starts watching."""

import os
import sys

# This Python may not be able to import firstfault, so the import hook is loaded as a file of its own.
_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path.insert(0, os.path.join(os.path.dirname(_HERE), "_base"))
from import_hook import FRAMEWORKS, FrameworkImports  # type: ignore[import-not-found]  # noqa: E402

sys.path_importer_cache.pop(sys.path.pop(0), None)

# A program that has imported none of these, and no framework, is hardly running native code of its own.
_NATIVE = ("ctypes", "cffi")
# Read now, because the program may clear its environment before it imports a framework.
_environment = {name: value for name, value in os.environ.items() if name.startswith("FIRSTFAULT_")}


def _imported(framework: str) -> None:
    try:
        from firstfault._base import VERSION

        if _environment["FIRSTFAULT_VERSION"] != VERSION:
            raise ImportError("it has firstfault " + VERSION)
        from firstfault._base import crash_log

        crash_log.start(_environment)
        if framework == "numpy":  # most processes that import it never need a session
            from firstfault._integrations import numpy

            numpy.listen(lambda: _attach(framework))
        elif framework in FRAMEWORKS:
            _attach(framework)
    except Exception as error:
        if framework in FRAMEWORKS and framework != "numpy":
            what = framework + " in " + sys.executable
            _note_unwatched(
                "cannot-load\t" + framework + "\t" + what + ", which cannot load this firstfault (" + str(error) + ")"
            )


def _attach(framework: str) -> None:
    from firstfault._runtime import process

    process.join_run(_environment).integrations.attach(framework)


def _note_unwatched(what: str) -> None:
    name = "unwatched-" + str(os.getpid()) + "-" + os.urandom(4).hex() + ".txt"
    try:
        with open(os.path.join(_environment["FIRSTFAULT_RUN"], name), "ab") as file:
            file.write(what.encode("utf-8", "replace") + b"\n")
    except OSError:
        pass


def _intercept() -> None:
    try:
        from firstfault._tools.sweep.interception import Interceptor
    except ImportError:  # a helper's Python
        return
    Interceptor(_environment["FIRSTFAULT_SWEEP"]).install()


def _hide_this_folder() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    sys.path_importer_cache.pop(_HERE, None)
    del sys.modules["import_hook"], sys.modules["sitecustomize"]


_hide_this_folder()
if "FIRSTFAULT_RUN" in _environment and _environment.get("FIRSTFAULT_DISABLE", "") in ("", "0"):
    FrameworkImports(_imported, (*FRAMEWORKS, *_NATIVE)).install()
elif "FIRSTFAULT_SWEEP" in _environment:
    _intercept()

# The one that this file hides. If there is none, `site` expects the ImportError and ignores it.
__import__("sitecustomize")
