"""Looks for signs that a program can deal with a damaged model, so that `auto` should let it go on."""

from __future__ import annotations

import ast
import itertools
import os
import sys
import traceback
from collections.abc import Iterable, Iterator

from firstfault._base import source
from firstfault._base.source import Place
from firstfault._diagnosis.handwritten.syntax import Script, inside, name_of
from firstfault._diagnosis.policy import nan_tests
from firstfault._diagnosis.policy.program import Located, Program, Site, imported_name, loops_of, sites_of
from firstfault._runtime.damage import Signs, training_thread

# Parts of the paths of libraries that expect some of the trainings that they start to diverge.
_SEARCHES = (
    *("optuna/", "hyperopt/", "skopt/", "ax/service/", "nevergrad/", "bayes_opt/", "smac/", "flaml/", "keras_tuner/"),
    *("ray/tune/", "sklearn/model_selection/", "scipy/optimize/", "wandb/agents/", "hydra/_internal/core_plugins/"),
    *("lightning/pytorch/tuner/", "pytorch_lightning/tuner/", "torch_lr_finder/", "fastai/callback/schedule.py"),
    *("ignite/handlers/lr_finder.py", "monai/optimizers/lr_finder.py"),
)
_POOLS = ("concurrent/futures/", "multiprocessing/pool.py", "joblib/")
_GUARDS = {"flower": "flwr/", "openfl": "openfl/", "nvflare": "nvflare/"}
_RESTORES = ("load_state_dict", "set_weights", "load_weights", "restore", "reset_parameters", "vector_to_parameters")
_COPIES = ("state_dict", "get_weights")
# A library calls these for every batch, so a test in one is about the data and not about the model.
_PER_BATCH = ("forward", "call", "__call__", "__getitem__", "__iter__")
_BUILDERS = ("torch.optim.", "torch.nn.Linear", "torch.nn.Conv", "torch.nn.Embedding", "torch.nn.Parameter")
_BUILDER_PARTS = (".optimizers.", ".nnx.Optimizer", ".TrainState.create", "tensorflow.Variable")


def signs_at(
    place: Place, built_at: Place | None = None, *, sweeps: bool = False, visible: bool = True, copied: bool = False
) -> Signs:
    """Return the signs for a model that is trained at `place`.

    `built_at` is where its optimizer was made, if the framework tells. `sweeps` says that its learning rate is rising
    as in a range test. `visible` says that the damage is a NaN or an Inf, which a test could find. `copied` says
    that it comes with weights that are loaded or averaged, which new optimizers and later loads would only pass on.
    """
    if is_under_search(place):
        return Signs("runs under a search or a learning-rate finder", is_trial=True, is_search=True)
    if sweeps and not copied:
        return Signs("raises its learning rate as a learning-rate finder does", is_trial=True)
    sites = sites_of(place.stack)
    program = Program.loaded(sites)
    loops = [(site.script, loop) for site in sites for loop in site.loops]
    is_rebuilt = _is_built_in_loop(built_at, place) if built_at else _builds(program, loops) or _starts_afresh(sites)
    if not copied and (is_rebuilt or _runs_inside(_POOLS, place)):
        return Signs("builds its optimizers in a loop", is_trial=True)
    if not copied and any(_is_restore(node) for _, loop in loops[1:] for node in _own_calls(loop)):
        return Signs("starts each trial from earlier weights", is_trial=True)
    ahead = list(_still_to_run(program, sites, has_loop=bool(loops)))
    if not copied and (_restores(program, loops) or _restores_best(ahead, loops, sites)):
        return Signs("can load earlier weights while it trains")
    if visible and not copied and _is_guarded(place, ahead):
        return Signs("leaves out bad updates with a guard", is_trial=True)
    if visible and nan_tests.any_test(program, ahead):
        return Signs("tests for NaN or Inf")
    return Signs()


def is_under_search(place: Place) -> bool:
    """Return whether a library for hyperparameter search, or a learning-rate finder, has started this training."""
    return "WANDB_SWEEP_ID" in os.environ or _runs_inside(_SEARCHES, place)


def _runs_inside(libraries: tuple[str, ...], place: Place) -> bool:
    # A place has no frames of the standard library.
    files = {*_live_files(), *(frame.file for frame in place.stack)}
    return any(f"/{part}" in file for file in files if not source.is_users(file) for part in libraries)


def _live_files() -> Iterable[str]:
    """Return the files on the stack of the thread that trains."""
    if (ident := training_thread.get()) is None:
        return (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    top = sys._current_frames().get(ident)
    files = (frame.f_code.co_filename for frame, _ in (traceback.walk_stack(top) if top else ()))
    return itertools.dropwhile(lambda file: not source.is_users(file), files)  # it may be waiting for a pool


def _is_guarded(place: Place, ahead: list[Located]) -> bool:
    """Return whether a framework's guard is loaded around this client, or the program aggregates with ours."""
    guarded = tuple(folder for name, folder in _GUARDS.items() if f"firstfault.guards.{name}" in sys.modules)
    names = (imported_name(script, node) for script, node in ahead)
    return _runs_inside(guarded, place) or any(name.startswith("firstfault.aggregat") for name in names)


def _is_built_in_loop(built_at: Place, place: Place) -> bool:
    """Return whether a loop makes new optimizers. One made lazily in its first iteration does not count."""
    if set(loops := loops_of(built_at.stack)).isdisjoint(loops_of(place.stack)):
        return bool(loops)
    return all(place.context.get(name, value) == value for name, value in built_at.context.items())


def _builds(program: Program, loops: list[Located]) -> bool:
    return any(_is_builder(script, node) for script, node in program.reached(loops) if isinstance(node, ast.Call))


def _is_builder(script: Script, call: ast.Call) -> bool:
    if name := imported_name(script, call.func):
        return name.startswith(_BUILDERS) or any(part in name for part in _BUILDER_PARTS)
    return getattr(call.func, "attr", None) in ("init", "compile")  # Optax, Flax and Keras


def _starts_afresh(sites: list[Site]) -> bool:
    """Return whether, in `params = step(params)`, an outer loop gives `params` a new first value each time."""
    for position, site in enumerate(sites):
        if not isinstance(site.statement, ast.Assign) or not site.loops:
            continue
        is_called_in_loop = any(outer.loops for outer in sites[position + 1 :])
        regions = [site.scope] if is_called_in_loop else site.loops[1:]
        assignments = [node for region in regions for node in inside(region) if isinstance(node, ast.Assign)]
        # A running sum of gradients also starts afresh, but from the shapes of weights that go on.
        lasting = _names([site.statement.value], ast.Load) & {name for node in assignments for name in _carried(node)}
        for node in assignments:
            is_first = node.lineno < getattr(site.loops[0], "lineno", 0) and not isinstance(node.value, ast.Constant)
            is_fresh = is_first and lasting.isdisjoint(_names([node.value], ast.Load))
            if is_fresh and _carried(site.statement) & _names(node.targets, ast.Store):
                return True
    return False


def _carried(assignment: ast.Assign) -> set[str]:
    return _names(assignment.targets, ast.Store) & _names([assignment.value], ast.Load)


def _names(nodes: Iterable[ast.AST], use: type[ast.expr_context]) -> set[str]:
    found = (node for root in nodes for node in ast.walk(root))
    return {node.id for node in found if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def _is_restore(node: ast.AST) -> bool:
    """Return whether this call restores weights. A copy between live models, as to a target network, does not."""
    if not isinstance(node, ast.Call) or name_of(node.func) not in _RESTORES:
        return False
    return not any(isinstance(argument, ast.Call) and name_of(argument) in _COPIES for argument in node.args)


def _own_calls(loop: ast.AST) -> Iterator[ast.AST]:
    """Yield the calls that a loop makes in every iteration, as statements of its body."""
    return (statement.value for statement in getattr(loop, "body", ()) if isinstance(statement, ast.Expr))


def _restores(program: Program, loops: list[Located]) -> bool:
    branches = [(script, node) for script, node in program.reached(loops) if isinstance(node, ast.If | ast.Try)]
    return any(_is_restore(node) for _, node in program.reached(branches))


def _restores_best(ahead: list[Located], loops: list[Located], sites: list[Site]) -> bool:
    """Return whether the program stops early and then goes back to its best weights."""
    if not loops:
        options = (node for site in sites for node in inside(site.scope) if isinstance(node, ast.keyword))
        return any(option.arg == "restore_best_weights" and getattr(option.value, "value", True) for option in options)
    stops_early = any(isinstance(node, ast.Break) for _, loop in loops for node in inside(loop))
    return stops_early and any(_is_restore(node) for _, node in ahead)


def _still_to_run(program: Program, sites: list[Site], *, has_loop: bool) -> Iterator[Located]:
    """Yield the code that can run from here on, which leaves out the preparation of the data."""
    roots: list[Located] = []
    for site in sites:
        if site.is_lambda:
            roots.append((site.script, site.statement))
            continue
        start = min(getattr(node, "lineno", 0) for node in (site.statement, *site.loops))
        region = site.catcher or site.scope
        later = [node for node in inside(region) if isinstance(node, ast.stmt) and node.lineno >= start]
        roots += [(site.script, node) for node in later if site.script.parents[node] not in later]
    if not has_loop:  # a trainer runs the loop, and calls the user's callbacks from it
        roots += [found for name, found in program.methods() if name not in _PER_BATCH]
    return program.reached(roots, without=[site.scope for site in sites])
