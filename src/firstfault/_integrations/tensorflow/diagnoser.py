"""Decides what is a fault, has it diagnosed, and then does whatever the run's policy says.

The code for the diagnosis is imported at the first fault, so that a healthy run does not wait for it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from firstfault._base import source
from firstfault._base.findings import Finding
from firstfault._diagnosis.policy.handler import Action, FaultHandler, Incident
from firstfault._diagnosis.policy.last_good import save_arrays
from firstfault._diagnosis.policy.nan_tests import file_tests_for_nan
from firstfault._diagnosis.randomness import HostState
from firstfault._diagnosis.search import run_context
from firstfault._diagnosis.search.symptom import Symptom, is_scale_hopeless, most_urgent
from firstfault._integrations.tensorflow import checks, tensors, variables
from firstfault._integrations.tensorflow.tape import Tape
from firstfault._integrations.tensorflow.variables import Variable
from firstfault._native import History, Stats
from firstfault._runtime.damage import FINITE_DAMAGE
from firstfault._runtime.deletions import MOST_EXAMINED
from firstfault._runtime.session import Session

_MOST_HARMLESS, _MOST_SEARCHED = 4, 5000
_FREE_REPLAYS = 4  # that show no overflow; after them, one is allowed whenever the run has doubled in length
_OVERFLOWS = ("FF0001", "FF0202", "FF0304")  # in the backward pass, a lower loss scale cures these
_ENDLESS = 100  # steps in a row that change no weight


@dataclass
class TapeProgress(run_context.Progress):
    """Adds what decides when a step is replayed in search of an overflowing clip."""

    still: set[int] = field(default_factory=set)  # the variables that the last step moved as gradients of 0 would
    idle_replays: int = 0
    next_replay: int = 0
    keys: list[int] = field(default_factory=list)  # of the model's variables
    inputs: list[tuple[tuple[int, ...], Any]] = field(default_factory=list)  # the first step's shapes and types


@dataclass(eq=False)
class DamagedModel:
    """Stands for a model that the program was left to repair."""

    variables: set[Variable]
    step: int  # the last that the handler was told of
    needs_load: bool  # its values are finite, so they cannot show that it has been repaired

    def is_repaired(self) -> bool:
        """Return whether all of its variables are alive and valid again."""
        alive = [(variable, value) for variable in self.variables if (value := variable.read()) is not None]
        return len(alive) == len(self.variables) > 0 and not self.needs_load and not checks.any_invalid(alive)


class Diagnoser:
    """Keeps each model's history, and reports the symptoms that the native watcher finds in a step's writes."""

    def __init__(self, session: Session) -> None:
        self.session, self.handler, self.steps = session, FaultHandler(session), 0
        self._harmless = 0  # bad losses that harmed nothing
        self._state_replays = 0  # the steps that spoiled a variable of no known part
        self.progress: dict[int, TapeProgress] = {}  # by the key of each model's first variable
        self._earlier: tuple[Tape, Symptom] | None = None  # the last step that spoiled a variable of no known part
        self._skipped: tuple[Tape, int, float] | None = None  # the last step, while a loss scaler has skipped them all
        self._raised: tuple[Tape, int] | None = None  # a call that failed, and the id of its exception
        self._early: dict[tuple[int, str], Finding | None] = {}  # by an exception's id and text

    def suspect(self, tape: Tape, unusual: dict[Variable, Stats]) -> None:
        """Check variables that have just been given unusual values. Their symptoms wait for `settle`."""
        if not self.handler.is_quiet:
            tape.suspects += filter(None, (checks.symptom_in(tape, *written) for written in unusual.items()))

    def begin_training(self, tape: Tape, sources: list[Variable]) -> TapeProgress:
        """Add a new model to the session's metadata, and return its progress."""
        progress = self._progress_of(sources[0])
        progress.training, progress.keys = self.session.damage.begin_training(), [weight.key for weight in sources]
        self.session.metadata.attach(progress.history, [weight.name.replace("/", ".") for weight in sources], sources)
        given = [tensor for tensor in tape.outside.values() if tensor.shape.rank and tensors.is_numeric(tensor)]
        progress.inputs = [(tuple(tensor.shape), tensor.dtype.as_numpy_dtype) for tensor in given]
        self.session.metadata.inputs(given[:1] if tape.length > 1 else given)
        return progress

    def warn_of_divergence(self, tape: Tape, history: History) -> None:
        """Report the blow-up that this step's loss has revealed."""
        if found := history.diverged([]):
            self.handler.note(run_context.blow_up(found, tape.place))

    def is_refused(self, layer: Any, values: Sequence[Any]) -> bool:
        """Check the values that tf_keras's `set_weights` is given. Return whether the call is to be left out."""
        for damage in self.session.damage.open:
            if hasattr(damage.model, "needs_load"):
                damage.model.needs_load = False
        if self.handler.is_quiet or not hasattr(values, "__len__") or len(values) != len(weights := layer.weights):
            return False
        if not (invalid := list(filter(None, map(checks.invalid_load, map(variables.notice, weights), values)))):
            return False
        from firstfault._diagnosis.search import loaded

        (one, _, stats), given = invalid[0], [value for _, value, _ in invalid]
        finding = loaded.explain(one.name, stats, self.steps, given, trainable=one.trainable, framework="tensorflow")
        finding.weights_intact = self.session.policy != "warn"
        return self.handle(Incident(finding, droppable=True, copied=True)) is Action.SKIP

    def raised(self, tape: Tape, error: Exception) -> None:
        """Keep the tape of a call that has raised, for `examine`."""
        tape.fetch_batches()
        self._raised = (tape, id(error))

    def examine(self, tape_in_use: Tape | None, error: BaseException, steps: int) -> None:
        """Look for a bad value or a sample behind an exception that nothing caught, after so many steps."""
        in_function = self._raised is not None and self._raised[1] == id(error)
        tape = self._raised[0] if self._raised and in_function else tape_in_use
        if self.handler.is_quiet or self.session.has_fatal_fault:
            return
        from firstfault._integrations.tensorflow.diagnose import batch_size, exceptions

        usual = [layout for progress in self.progress.values() for layout in progress.inputs]
        finding = self._early.get((id(error), str(error))) or self._explain_loading(error, steps)
        if finding is None and usual and not in_function:
            finding = batch_size.explain_tracing(error, usual, steps)
        if finding is not None:
            self.handle(Incident(finding, fatal=True, save_weights=functools.partial(self._save_at_error, tape)))
        if tape is None or not (tape.length or tape.refusal) or self.session.has_fatal_fault:
            return
        if (finding := exceptions.explain(tape, error, usual, in_function=in_function)) is None:
            return
        if finding.kind != "exception":
            finding = self._with_history(tape, finding)
        incident = Incident(finding, fatal=True)
        if finding.phase != "state":
            incident.save_weights = functools.partial(self._save_at_error, tape, in_function=in_function)
        self.handle(incident)

    def examine_early(self, error: Exception, steps: int) -> None:
        """Find a pipeline's sample while its files exist, and keep it in case nothing catches the exception."""
        key = (id(error), str(error)) if isinstance(error, tf.errors.OpError) else None
        if key and key not in self._early and len(self._early) < MOST_EXAMINED and not self.handler.is_quiet:
            self._early[key], host = None, HostState.now()  # first, as the experiments delete folders too
            try:
                self._early[key] = self._explain_loading(error, steps)
            finally:
                host.restore()

    def _explain_loading(self, error: BaseException, steps: int) -> Finding | None:
        if not self.progress or "IteratorGetNext" not in str(error):
            return None
        from firstfault._diagnosis.exceptions.scanning import Setting
        from firstfault._integrations.tensorflow.diagnose import load_errors, pipelines

        setting = Setting(source.Place.of_traceback(error.__traceback__), self.session.private, steps)
        return load_errors.explain(pipelines.of_program(may_draw=True), error, setting)

    def _save_at_error(self, tape: Tape | None, *, in_function: bool = False) -> None:
        """Save the model that this tape was training. A traced call may have written some of it before it raised."""
        used = {variable.key for variable in tape.before} if tape else set()
        used |= {tensor._id for tensor in tape.outside.values() if tensor.dtype.name == "resource"} if tape else set()
        models = [progress.keys for progress in self.progress.values() if not used.isdisjoint(progress.keys)]
        models = models or [progress.keys for progress in self.progress.values()]
        keys = dict.fromkeys([*(key for model in models for key in model), *sorted(used)])
        known = (variable for key in keys if (variable := variables.known.get(key)) is not None)
        good = [
            (one.name, tape.before[one] if tape and in_function and one in tape.before else one.read())
            for one in known
            if one.is_parameter or one.is_statistic or one.looks_trained
        ]
        save_arrays(self.session, [(name, value) for name, value in good if value is not None])

    def handle(self, incident: Incident) -> Action:
        """Hand a fault to the handler. Raises if the run is to stop."""
        run_context.find_round_and_client(incident.finding)
        self.session.record("tensorflow")
        return self.handler.handle(incident)

    def abandoned(self, tape: Tape) -> None:
        """At the end, diagnose a step that never came to its update: the program may have given up at its loss."""
        from firstfault._diagnosis.policy import giving_up, program

        places = (tape.place_of(entry) for entry in reversed(tape.entries[:_MOST_SEARCHED]))
        place = next((found for found in places if program.loops_of(found.stack)), None)
        if self.handler.is_quiet or place is None or not giving_up.gives_up(place.stack, place.stack):
            return
        from firstfault._integrations.tensorflow.diagnose.investigation import failed_check

        if (finding := failed_check(tape)) is not None:
            self.session.record("tensorflow")
            trainings = [progress.training for progress in self._progresses(tape.before).values()]
            self.handler.gave_up(Incident(finding, place=place, trainings=trainings))

    def finish(self) -> None:
        """Report a run that ends with a loss scaler having skipped every step."""
        skipped, self._earlier, self._raised, self._skipped = self._skipped, None, None, None
        if skipped is None or self.steps or self.handler.is_quiet:
            return
        from firstfault._integrations.tensorflow.diagnose.investigation import endless_skipping

        if (finding := endless_skipping(*skipped)) is None:
            return
        if finding.phase == "backward" and finding.message.parameters["gradient"].code in _OVERFLOWS:
            self.handler.note(finding)
        else:
            self.handle(Incident(finding, ending=True, final=True))

    def follow_up(self, tape: Tape) -> None:
        """Tell the handler whether the model was sound before this update. It may stop the run."""
        damages = self.handler.damages(DamagedModel)
        known = next((damage for damage in damages if not damage.model.variables.isdisjoint(tape.sources)), None)
        is_sound, steps = not checks.any_invalid(tape.before.items()), 1
        if known is not None:
            is_sound &= not known.model.needs_load
            steps, known.model.step = max(tape.number - known.model.step, 1), tape.number
        self.handler.follow_up(known, is_sound, steps)

    def settle(self, tape: Tape) -> None:
        """Report the most urgent symptom so far, now that a parameter has been written."""
        if self.handler.is_quiet:
            return
        suspects, tape.suspects = tape.suspects, []
        if any(loss.is_bad for loss in tape.losses) and self._went_on_with_bad_loss(tape):
            if self.handler.is_lenient and all(suspect.role == "other" for suspect in suspects):
                self._report_harmless_loss(tape)
            else:
                suspects.append(checks.BAD_LOSS)
        symptom = most_urgent(suspects, checks.URGENCY)
        if symptom is not None and symptom.role != "other":
            self._report(tape, symptom)
            return
        if symptom is not None:
            tape.fetch_batches()
            self._earlier = (tape, symptom)
            if (frozen := self._freezing(tape, suspects)) is not None:
                self._report(tape, frozen)
                return
        if tape.overflowed or (tape.has_norm and self._fell_still(tape)):
            self._examine_clip(tape)

    def _freezing(self, tape: Tape, suspects: list[Symptom]) -> Symptom | None:
        """Return the first of these variables that is a hand-written optimizer's state, as a replay shows."""
        from firstfault._integrations.tensorflow.diagnose.investigation import as_optimizer_state

        self._state_replays += 1
        tested = suspects[:_FREE_REPLAYS] if self._state_replays.bit_count() == 1 or self._state_replays < 8 else []
        return next(filter(None, (as_optimizer_state(tape, suspect) for suspect in tested)), None)

    def _went_on_with_bad_loss(self, tape: Tape) -> bool:
        if tape.has_loss_scale or tape.changed_nothing() or file_tests_for_nan(tape.last.stack.frames()):
            return False
        return any(loss.is_bad and not tape.written.isdisjoint(loss.sources) for loss in tape.losses)

    def _fell_still(self, tape: Tape) -> bool:
        """Return whether more gradients now seem to be 0. Only a replay tells an overflow from a dead unit."""
        progress = self._progress_of(tape.sources[0])
        if tape.number < progress.next_replay:
            return False
        was_still, progress.still = progress.still, set(tape.standing_still())
        return not progress.still <= was_still

    def _examine_clip(self, tape: Tape) -> None:
        from firstfault._integrations.tensorflow.diagnose.investigation import overflowing_clip

        progress, tape.overflowed = self._progress_of(tape.sources[0]), False
        if tape.number < progress.next_replay:
            return
        if (finding := overflowing_clip(tape)) is not None and self._apply_policy(tape, finding) is not Action.IGNORE:
            progress.still = set()
            return
        progress.idle_replays += 1
        if progress.idle_replays >= _FREE_REPLAYS:
            progress.next_replay = 2 * tape.number + 1

    def _report_harmless_loss(self, tape: Tape) -> None:
        from firstfault._integrations.tensorflow.diagnose.investigation import investigate

        self._harmless += 1
        if self._harmless <= _MOST_HARMLESS:
            self.handle(Incident(self._with_history(tape, investigate(tape, checks.BAD_LOSS)), harmless=True))
        tape.clear_losses()

    def _report(self, tape: Tape, symptom: Symptom) -> None:
        finding = self.handler.repeated(tape.place) or self._diagnose(tape, symptom)
        droppable = finding.phase != "state" and not symptom.inherited
        action = self._apply_policy(tape, finding, droppable=droppable, copied=symptom.inherited)
        if action is Action.IGNORE and symptom.role == "loss":
            tape.clear_losses()
        elif action is Action.IGNORE:
            self.handler.lose_track("tensorflow", tape.number)

    def _diagnose(self, tape: Tape, symptom: Symptom) -> Finding:
        from firstfault._integrations.tensorflow.diagnose.investigation import investigate

        finding = investigate(tape, symptom)
        if self._earlier is not None and finding.phase == "state" and finding.tensor == self._earlier[1].name:
            earlier = investigate(*self._earlier)
            earlier.notes.append(f"{finding.tensor} kept the bad value until step {finding.step} used it")
            finding = earlier if earlier.confidence == "reproduced" else finding
        return self._with_history(tape, finding)

    def _apply_policy(self, tape: Tape, finding: Finding, *, droppable: bool = True, copied: bool = False) -> Action:
        def undo() -> None:
            _restore(tape, tape.written)
            tape.dropped_at, finding.weights_intact = _users_line(tape), True
            if self.session.policy == "skip" and tape.updates > 1:
                finding.notes.append(f"all {tape.updates} updates of the call were dropped")

        droppable = droppable and all(map(tape.has_kept, tape.written))
        progresses = self._progresses(tape.sources)
        model = DamagedModel(set(tape.sources), tape.number, needs_load=finding.code in FINITE_DAMAGE)
        incident = Incident(finding, droppable=droppable, copied=copied, place=tape.place, model=model)
        incident.is_repaired, incident.undo = model.is_repaired, undo if droppable else None
        incident.trainings = [progress.training for progress in progresses.values()]
        incident.sweeps = any(progress.history.sweeps for progress in progresses.values())
        good = [(old.name, tape.before[old]) for old in tape.before if old.is_parameter or old.is_statistic]
        incident.save_weights = functools.partial(save_arrays, self.session, good) if droppable else None
        action = self.handle(incident)
        for key in progresses if self.session.damage.is_muted else ():
            del self.progress[key]  # a later fault is not the doing of the steps so far
        return action

    def keep_dropping(self, tape: Tape, written: dict[Variable, Stats | None]) -> None:
        """Undo the writes that an eager optimizer goes on to make after its step has been dropped."""
        is_part = any(variable.is_parameter or stats.bad for variable, stats in written.items() if stats is not None)
        if is_part or _users_line(tape) == tape.dropped_at:
            _restore(tape, written)
            for variable in written:
                tape.note_written(variable)
            tape.note_progress()

    def count_wasted(self, tape: Tape, is_wasted: bool, scale: float | None) -> None:
        """Count the steps in a row that changed no weight, and report if there are many. A few are healthy."""
        if not tape.sources or self.handler.is_quiet:
            return
        progress = self._progress_of(tape.sources[0])
        progress.wasted = progress.wasted + 1 if is_wasted else 0
        self._skipped = (tape, progress.wasted, scale) if is_wasted and scale is not None and not self.steps else None
        if self._skipped is not None:
            tape.fetch_batches()
        if progress.wasted != _ENDLESS and not (scale is not None and is_scale_hopeless(progress.wasted, scale)):
            return
        from firstfault._integrations.tensorflow.diagnose.investigation import endless_skipping

        finding = endless_skipping(tape, progress.wasted, scale)
        progress.wasted, self._skipped = 0, None
        if finding is None or self.session.ignores(finding):
            return
        if scale is None:
            self.handler.note(finding)
        else:
            self._apply_policy(tape, finding, droppable=False)

    def _progress_of(self, first: Variable) -> TapeProgress:
        if first.key not in self.progress:
            self.progress[first.key] = TapeProgress()
            weakref.finalize(first, self.progress.pop, first.key, None).atexit = False
        return self.progress[first.key]

    def _progresses(self, among: Iterable[Variable]) -> dict[int, TapeProgress]:
        return {variable.key: self.progress[variable.key] for variable in among if variable.key in self.progress}

    def _with_history(self, tape: Tape, fault: Finding) -> Finding:
        histories = [progress.history for progress in self._progresses(tape.sources).values()]
        return run_context.with_divergence(fault, histories, tape.place)


def _restore(tape: Tape, written: Iterable[Variable]) -> None:
    for variable in filter(tape.has_kept, written):
        variable.assign(tape.before[variable])


def _users_line(tape: Tape) -> object:
    frames = tape.last.stack.frames()
    return next(((code, offset) for code, offset, _ in frames if source.is_users(code.co_filename)), ())
