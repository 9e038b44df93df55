"""The first code of every Python process under `firstfault run`. It waits for a framework, and steps aside."""

import os
import sys

from _firstfault_imports import FRAMEWORKS, NATIVE, FrameworkImports  # type: ignore[import-not-found]

# Read now, because the program may clear its environment before it imports a framework.
_environment = {name: value for name, value in os.environ.items() if name.startswith("FIRSTFAULT_")}


def _imported(framework: str) -> None:
    try:
        import firstfault

        if firstfault.__version__ != _environment["FIRSTFAULT_VERSION"]:
            raise ImportError("it has firstfault " + firstfault.__version__)
        from firstfault.crashes import flight

        flight.start(_environment)
        if framework in FRAMEWORKS:
            _attach(framework)
        elif framework == "numpy":
            from firstfault.adapters import numpy

            numpy.listen(lambda: _attach(framework))
    except Exception as error:
        if framework in FRAMEWORKS:
            what = framework + " in " + sys.executable
            _leave_word(what + ", which cannot load this firstfault (" + str(error) + ")")


def _attach(framework: str) -> None:
    from firstfault import process

    process.join_run(_environment).adapters.attach(framework)


def _leave_word(what: str) -> None:
    name = "unwatched-" + str(os.getpid()) + ".txt"
    try:
        with open(os.path.join(_environment["FIRSTFAULT_RUN"], name), "ab") as file:
            file.write(what.encode("utf-8", "replace") + b"\n")
    except OSError:
        pass


def _step_aside() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    sys.path_importer_cache.pop(here, None)
    del sys.modules["_firstfault_imports"], sys.modules["sitecustomize"]


_step_aside()
if "FIRSTFAULT_RUN" in _environment and _environment.get("FIRSTFAULT_DISABLE", "") in ("", "0"):
    FrameworkImports(_imported, FRAMEWORKS + NATIVE).install()

# The one that this file hides. If there is none, `site` expects the ImportError and ignores it.
__import__("sitecustomize")
