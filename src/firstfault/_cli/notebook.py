"""Implements `%load_ext firstfault`, which makes each later cell a `watch` block of its own."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
from typing import Any

from firstfault._base import settings
from firstfault._base.errors import Fault, UsageError
from firstfault._base.terminal import say
from firstfault._cli.main import Parser
from firstfault._runtime import display
from firstfault._runtime.watching import Watch, choose
from firstfault._store import attempts

_extension: Extension | None = None


def load(shell: Any) -> None:
    """Start watching the cells of this IPython shell."""
    global _extension
    if _extension is None:
        _extension = Extension(shell)


def unload() -> None:
    """Stop watching cells."""
    global _extension
    extension, _extension = _extension, None
    if extension is not None:
        extension.remove()


class Extension:
    """Opens a `watch` block before each cell, and closes it afterwards."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._settings = choose()
        self._said: set[str] = set()
        self._watch: _CellWatch | None = None
        self._cell: object = None
        shell.events.register("pre_run_cell", self._before)
        shell.events.register("post_run_cell", self._after)
        shell.register_magic_function(self.configure, "line", "firstfault")
        self._open()  # for the rest of the cell that loads it

    def remove(self) -> None:
        """Unregister the hooks and the magic, and close the open block."""
        self._shell.events.unregister("pre_run_cell", self._before)
        self._shell.events.unregister("post_run_cell", self._after)
        self._shell.magics_manager.magics["line"].pop("firstfault", None)
        self._close(None)

    def configure(self, line: str) -> None:
        """Set options of `firstfault run` from here on. Those that are left out go back to their defaults.

        %firstfault [--on-fault POLICY] [--max-skips N] [--ignore RULE] [--fail-on RULE] [--capsule-limit SIZE]
                    [--inspect STEP]
        """
        from IPython.core.error import UsageError as MagicError

        parser = Parser(prog="%firstfault", allow_abbrev=False)
        for option, sort in (("--on-fault", str), ("--max-skips", int), ("--capsule-limit", str), ("--inspect", int)):
            parser.add_argument(option, type=sort)
        for option in ("--ignore", "--fail-on"):
            parser.add_argument(option, action="append")
        try:
            options = vars(parser.parse_args(shlex.split(line)))
            self._settings = choose(**{name: value for name, value in options.items() if value is not None})
        except (UsageError, ValueError) as error:
            raise MagicError(str(error)) from None
        except SystemExit:  # --help
            return
        try:
            self._close(None)
        finally:
            self._open()

    def _before(self, cell: object) -> None:
        if self._cell is None:  # else a magic such as %%capture is running a cell inside a cell
            self._cell = cell
            self._open()

    def _after(self, result: Any) -> None:
        if result is not None and self._cell is not None and result.info is not self._cell:
            return
        self._cell, error = None, result and result.error_in_exec
        try:
            self._close(error)
        except Fault as fault:
            if display.is_displayable(error):
                return  # a `watch` block in the cell has shown it
            # It came to light only as the cell ended. A failed cell is what stops "Run all".
            self._shell.showtraceback((Fault, fault, None))
            if result is not None:
                result.error_in_exec = fault

    def _open(self) -> None:
        if self._watch is not None or settings.disabled():
            return
        try:
            self._watch = _CellWatch(self._settings, self._said)
            self._watch.__enter__()
        except OSError as error:
            self._watch = None
            if (message := f"not watching cells here: {error}") not in self._said:
                self._said.add(message)
                say(message)

    def _close(self, error: BaseException | None) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            try:
                watch.__exit__(None, error, None)
            finally:
                watch.tidy()


class _CellWatch(Watch):
    """Watches one cell. If it trains nothing, as most do, it prints nothing and leaves no folder."""

    def __init__(self, chosen: settings.Settings, said: set[str]) -> None:
        self._own = attempts.new_default_folder()
        super().__init__(self._own, chosen, None)
        self._said = said

    def _is_worth_telling(self) -> bool:
        report = self.report
        return bool(report and (report["fault"] or report["warnings"] or report["coverage"]["steps"]))

    def tidy(self) -> None:
        """Make this run the latest, or delete its folder if it has nothing to show."""
        if self._is_worth_telling():
            attempts.link_latest(self._own)
            return
        shutil.rmtree(self._own, ignore_errors=True)
        parent = os.path.dirname(self._own)
        with contextlib.suppress(OSError):
            if os.listdir(parent) == [".gitignore"]:
                os.unlink(os.path.join(parent, ".gitignore"))
                os.rmdir(parent)
