"""Runs a capsule with the user's code as it is now, and says what that shows."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from firstfault._base import debug, source
from firstfault._base.errors import FAULT_STATUS, UsageError
from firstfault._base.findings import Finding, Frame
from firstfault._diagnosis.capsule import store
from firstfault._diagnosis.capsule.collector import Ran, recording_calls
from firstfault._diagnosis.capsule.edits import Edits, Key, constructors_of, listed
from firstfault._diagnosis.capsule.program import Program, restore_sources
from firstfault._diagnosis.capsule.stored_step import Outcome, StoredStep
from firstfault._diagnosis.capsule.unpacking import NotStored, Unpacker
from firstfault._store.serialize import serialize

GONE_STATUS, UNDECIDED_STATUS = 0, 1
_IDENTITY = ("kind", "phase", "op")
_RERUN = "Run the program again to find out."


@dataclass
class Answer:
    """The exit status of a replay, and what it prints."""

    status: int
    conclusion: str
    fault: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)


class Rebuilder:
    """Carries edits of constructors over to the trained model. A framework that can do so has a subclass.

    Each part is constructed twice, by the old code and by the new, and the trained one changes only where those differ.
    """

    kinds: tuple[type, ...] = ()  # the bases of the parts
    _construct: Callable[..., Any]  # makes a program's part, by its number
    _apply: Callable[..., None]  # takes the trained part, the old, the new, the edits behind it and those that ran

    def __init__(self, new: Program, edits: Edits, objects: dict[str, Any]) -> None:
        self._new, self._edits, self._objects = new, edits, objects
        self._done: set[int] = set()  # the ids of parts that were rebuilt with their owners
        self.applied: set[Key] = set()
        self.unapplied: set[Key] = set()
        self.errors: list[Exception] = []  # of edited constructors
        self.untrained: list[str] = []  # classes that have gained weights
        self.lost: list[str] = []  # classes whose trained weights no longer fit

    def run(self, old: Program) -> None:
        """Rebuild each part whose constructor can reach an edit. A part has a lower number than its own parts."""
        self._old = old
        for number, trained in sorted(self._new.unpacker.made.items()):
            is_due = isinstance(trained, self.kinds) and id(trained) not in self._done
            if not is_due or not (changes := self._edits.behind(constructors_of(type(trained)))):
                continue
            try:
                with old.active():
                    base = self._construct(old, number)
            except Exception:  # its arguments were not kept, or it reads a file
                self._give_up(trained, changes)
                continue
            try:
                with self._new.active(), recording_calls(ran := Ran()):
                    edited = self._construct(self._new, number)
            except Exception as error:
                self.errors.append(error)
            else:
                self._apply(trained, base, edited, changes, self._edits.ran(ran))

    def _give_up(self, trained: Any, changes: set[Key]) -> None:
        self.unapplied |= changes


class Replayer:
    """Loads a capsule and answers whether its fault is still there. Each framework has a subclass."""

    title: str  # the framework's name
    unpacker: type[Unpacker]
    layers: tuple[type, ...] = ()  # the bases of the objects that see their class's attributes as they are now
    decode: Callable[..., StoredStep]  # makes the step from what the framework gave to `save.write`
    rebuilder: type[Rebuilder] = Rebuilder
    reloads_local_functions = True

    def __init__(self, folder: Path, manifest: store.Manifest) -> None:
        self._folder, self._manifest, facts = folder, manifest, manifest["program"]
        try:
            if (compiled := facts["by_value"]) and tuple(facts["python"]) != sys.version_info[:2]:
                version = ".".join(map(str, facts["python"]))
                raise UsageError(f"this capsule holds compiled code ({compiled[0]}), and needs Python {version}")
            with contextlib.suppress(OSError):
                os.chdir(facts["directory"])
            restore_sources(facts)
            self._objects = pickle.loads((folder / store.OBJECTS).read_bytes())
            self._program, self._step = self._load(as_recorded=False)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(f"cannot load the capsule: {error}") from None
        self._edits = Edits(self._program, nested=self.reloads_local_functions)
        self._finding: Finding | None = None
        self._ran: Ran = {}

    def answer(self) -> Answer:
        """Run the step, and after an edit also with the old code as a control."""
        answer = self._after_edit() if self._edits.changed else self._unedited()
        answer.notes += self._notes()
        return answer

    def debug(self) -> None:
        """Stop in pdb at the fault that `answer` found, if it found one."""
        if self._finding is not None:
            with self._program.active():
                self._step.debug(self._finding)

    def _load(self, *, as_recorded: bool) -> tuple[Program, StoredStep]:
        arrays = self.unpacker.arrays(self._folder / store.TENSORS, self._manifest["tensors"])
        unpacker = functools.partial(self.unpacker, self._objects["shared"], arrays)
        program = Program(self._manifest["program"], self._objects["values"], unpacker, as_recorded=as_recorded)
        with program.active(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program.load()
            main = program.unpacker.unpack(self._objects["main"])
            program.complete()
            program.unpacker.reconnect()
        return program, self.decode(main)

    def _unedited(self) -> Answer:
        outcome = self._run_now()
        if outcome.finding is None:
            passed = (
                "it raised nothing" if self._manifest["expected"]["kind"] == "exception" else "its values were finite"
            )
            reason = passed if outcome.error is None else f"it raised {self._error_text(outcome.error)}"
            return Answer(UNDECIDED_STATUS, f"Not reproduced, although the code is as it was: {reason}.")
        if not self._is_same(outcome.finding):
            return Answer(FAULT_STATUS, "A different fault appears, although the code is as it was.", self._described())
        return Answer(FAULT_STATUS, "Reproduced.", self._described() if self._edits.moves else self._manifest["fault"])

    def _after_edit(self) -> Answer:
        edits, step = self._edits, self._step
        recorded = edits.holding(frame for place in step.places() for frame in place.stack)
        rebuild = self.rebuilder(self._program, edits, self._objects)
        control = self._control(rebuild)
        step.after_edit()
        outcome = Outcome(error=rebuild.errors[0]) if rebuild.errors else self._run_now()
        ran = edits.ran(self._ran) | rebuild.applied | self._classes()
        tried = (edits.changed & ran) - recorded - rebuild.unapplied
        untried = edits.changed - tried
        beyond = f"A replay cannot try the change to {listed(untried)}"
        if outcome.error is not None:
            return Answer(UNDECIDED_STATUS, f"Cannot tell: the step now raises {self._error_text(outcome.error)}.")
        if outcome.finding is not None and self._is_same(outcome.finding):
            if untried:
                conclusion = f"Cannot tell. {beyond}, and without it the step gives this fault. {_RERUN}"
                return Answer(UNDECIDED_STATUS, conclusion, self._described())
            return Answer(
                FAULT_STATUS, f"The fault is still there after the change to {listed(tried)}.", self._described()
            )

        notes = [f"{beyond}."] if untried else []
        if rebuild.untrained:
            notes.append(f"The new weights of {', '.join(sorted(set(rebuild.untrained)))} are untrained.")
        if outcome.finding is not None:
            return Answer(FAULT_STATUS, "A different fault appears.", self._described(), notes)
        if doubt := self._reason_to_doubt(outcome, control, rebuild):
            return Answer(UNDECIDED_STATUS, f"Cannot tell: {doubt}. {_RERUN}", None, notes)
        after = f" after the change to {listed(tried)}" if tried else ""
        return Answer(GONE_STATUS, f"The fault is gone: the same step is healthy{after}.", None, notes)

    def _reason_to_doubt(self, outcome: Outcome, control: bool, rebuild: Rebuilder) -> str | None:
        if not control:
            return "the step is healthy here, but the old code does not give the fault here either"
        if outcome.unclear:
            return "the step still ends badly, and no NaN or Inf explains it"
        if rebuild.lost:
            return f"the step is healthy, but the trained weights of {rebuild.lost[0]} no longer fit and were replaced"
        if self._manifest["diverged"]:
            return "this step is healthy now, but the run began to diverge before it"
        return None

    def _control(self, rebuild: Rebuilder) -> bool:
        """Apply the edits of constructors, and return whether the old code gives the fault here."""
        step = None
        with debug.tolerate():
            old, step = self._load(as_recorded=True)
        if step is None:
            return False
        rebuild.run(old)
        with old.active():
            return step.run().finding is not None

    def _run_now(self) -> Outcome:
        for place in self._step.places():
            place.stack[:] = [replace(frame, line=self._edits.lines_for(frame).start) for frame in place.stack]
        with self._program.active(), recording_calls(self._ran):
            outcome = self._step.run()
        self._finding = outcome.finding
        return outcome

    def _classes(self) -> set[Key]:
        """Return the classes whose attributes the step sees as they are now. Most objects have copied them."""
        kinds = [type(made) for made in self._program.unpacker.made.values() if isinstance(made, self.layers)]
        classes = {(base.__module__, base.__qualname__) for kind in kinds for base in kind.__mro__}
        walks = self._program.walks.values()
        files = {walk.namespace["__name__"]: walk.source.file for walk in walks}
        return {(files[module], name) for module, name in classes if module in files}

    def _is_same(self, finding: Finding) -> bool:
        expected = self._manifest["expected"]
        if any(getattr(finding, name) != expected[name] for name in _IDENTITY):
            return False
        if finding.location is None or expected["location"] is None:
            return bool(finding.module == expected["module"])
        before = Frame(**expected["location"])
        in_place = os.path.abspath(finding.location.file) == os.path.abspath(before.file)
        return in_place and finding.location.line in self._edits.lines_for(before)

    def _described(self) -> dict[str, Any]:
        assert self._finding is not None
        with self._program.active():
            return serialize(self._finding, math.inf)

    def _error_text(self, error: Exception) -> str:
        frames = [at for at in traceback.extract_tb(error.__traceback__) if source.is_users(at.filename)]
        where = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
        hint = ""
        if isinstance(error, NameError):
            failures = [walk.failures.get(error.name or "") for walk in self._program.walks.values()]
            failure = next(filter(None, failures), None)
            hint = f" ({failure})" if failure else " (a capsule holds only the globals that the old code read)"
        elif isinstance(error, NotStored | KeyError) or "Absent" in str(error):
            hint = " (a capsule holds only the attributes and entries that the old code read)"
        return f"{type(error).__name__}{where}: {str(error).strip().partition(chr(10))[0]}{hint}"

    def _notes(self) -> list[str]:
        manifest, facts = self._manifest, self._manifest["program"]
        notes = [f"{file} is gone, so the capsule's copy of it was used." for file in self._program.missing]
        notes += [
            f"{module['file']} was changed during the run, so the capsule's copy may not be the code that failed."
            for module in facts["modules"].values()
            if module["stale"]
        ]
        if manifest["diverged"]:
            notes.append("This is the step in which a divergence ended. The report has its onset.")
        frozen = "<lambda>" if self.reloads_local_functions else "<"
        if self._edits.changed and (local := [name for name in facts["by_value"] if frozen in name]):
            what = "Lambdas" if self.reloads_local_functions else "Local classes and lambdas"
            notes.append(f"{what} are stored as they were, so edits to them are not seen: {local[0]}.")
        then, now = manifest[manifest["framework"]], sys.modules[manifest["framework"]].__version__
        if then.partition("+")[0] != now.partition("+")[0]:
            notes.append(f"The run had {self.title} {then}, and this is {now}.")
        return notes
