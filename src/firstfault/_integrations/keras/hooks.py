"""Patches Keras. The patches pass every call through while nothing is watching."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import keras

from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._integrations.keras import backends, compat, integration
from firstfault._integrations.keras.checks import loading
from firstfault._integrations.keras.training import Training
from firstfault._runtime.deletions import before_deleting
from firstfault._runtime.patch import Function, patch

_thread = integration.thread


def install() -> None:
    """Patch the loading of weights and, on a backend that is supported, the training."""
    model, callbacks = keras.Model, keras.callbacks.CallbackList
    patch(keras.Layer, "set_weights", _setting)
    patch(keras.Layer, "get_weights", _measuring)
    patch(model, "load_weights", _loading)
    patch(model, "set_state_tree", _loading)
    patch(compat.saving_lib, "load_model", _loading_model)
    patch(compat.legacy_h5_format, "load_model_from_hdf5", _loading_model)
    if (kind := backends.current()) is None:
        return
    patch(model, "fit", functools.partial(_training, has_data=True))
    patch(model, "fit", _measuring)
    patch(model, "train_on_batch", functools.partial(_training, has_data=False))
    patch(model, "make_train_function", _making)
    patch(model, "evaluate", _evaluating)
    for name in ("predict", "predict_on_batch", "test_on_batch"):
        patch(model, name, _inferring)
    patch(compat.Variable, "__init__", _creating)
    patch(callbacks, "on_epoch_begin", _beginning_epoch)
    patch(callbacks, "on_epoch_end", _after_pending_checks)
    patch(keras.Layer, "get_weights", _after_pending_checks)
    patch(compat.saving_api, "save_model", _after_pending_checks)
    patch(compat.saving_api, "save_weights", _after_pending_checks)
    patch(model, "export", _after_pending_checks)
    patch(keras.callbacks.Callback, "model", lambda original: property(_after_pending_checks(original.fget)))
    before_deleting(_examine_early)
    kind.install()


def training_behind(error: BaseException) -> Training | None:
    """Return the innermost call of `fit` or `train_on_batch` that this exception has ended. Its traceback keeps it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == __file__]
    return next(filter(None, (frame.f_locals.get("training") for frame in reversed(frames))), None)


def _examine_early(error: Exception) -> None:
    if (diagnoser := integration.diagnoser) is not None and (training := training_behind(error)) is not None:
        diagnoser.examine_early(training, error)


def _check_pending() -> None:
    if (training := _thread.training) is not None:
        training.check_pending()


def _check(check: Function, *args: Any, even_if_quiet: bool = False) -> Any:
    """Call `check(diagnoser, *args)` in the guard, but not inside a step, where weights may be only symbols."""
    if (diagnoser := integration.diagnoser) is not None:
        with diagnoser.guard:
            is_in_step = (_thread.training is not None and _thread.training.is_in_step) or compat.in_stateless_scope()
            if not is_in_step and (even_if_quiet or not diagnoser.handler.is_quiet):
                return check(diagnoser, *args)
    return None


@contextlib.contextmanager
def _backend_unwatched() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if (diagnoser := integration.diagnoser) is not None and (kind := backends.current()) is not None:
            with diagnoser.guard:
                stack.enter_context(kind.unwatched())
        yield


def _after_pending_checks(original: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _check_pending()
        return original(*args, **kwargs)

    return wrapper


def _inferring(original: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _check_pending()
        if (training := _thread.training) is not None:
            training.inferences += 1
        try:
            with _backend_unwatched():
                return original(*args, **kwargs)
        finally:
            if training is not None:
                training.inferences -= 1

    return wrapper


def _evaluating(evaluate: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (training := _thread.training) is not None:
            training.is_validating = True
        result = _inferring(evaluate)(*args, **kwargs)
        if training is not None:
            training.is_validating = False
        if (diagnoser := integration.diagnoser) is not None and not diagnoser.handler.is_quiet:
            with diagnoser.guard:
                loss = result.get("loss") if isinstance(result, dict) else next(iter(keras.tree.flatten(result)), None)
                if isinstance(loss, float) and not math.isfinite(loss):
                    message, here = Message("keras.bad_evaluation", loss=loss), Place.here()
                    finding = Finding.of(message, "nan" if math.isnan(loss) else "inf", "observed", phase="forward")
                    finding.step, finding.location, finding.stack = diagnoser.steps, here.location, here.stack
                    diagnoser.handler.note(finding)
        return result

    return wrapper


def _training(original: Function, *, has_data: bool) -> Function:
    signature = inspect.signature(original)

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        _check_pending()
        diagnoser, kind, training = integration.diagnoser, backends.current(), None
        if diagnoser is not None and kind is not None and not diagnoser.has_failed:
            with diagnoser.guard, contextlib.suppress(TypeError):  # Keras is about to refuse these arguments
                given = signature.bind(self, *args, **kwargs).arguments if has_data else None
                data = None if given is None else (given.get("x"), given.get("y"), given.get("sample_weight"))
                if kind.supports(self) and diagnoser.has_room(self):
                    training = Training(diagnoser, kind, self, data)
                    training.arguments = given or {}
        outer, _thread.training = _thread.training, training
        try:
            if training is None:
                return original(self, *args, **kwargs)
            with _backend_unwatched():
                try:
                    result = original(self, *args, **kwargs)
                except Exception:
                    training.check_pending()
                    raise
                training.diagnoser.guard.call(training.finish)
                return result
        finally:
            _thread.training = outer

    return wrapper


def _making(make: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = make(self, *args, **kwargs)
        if _thread.training is not None and not isinstance(self.train_function, _TrainFunction):
            self.train_function = _TrainFunction(self.train_function)
        return result

    return wrapper


class _TrainFunction:
    """Replaces a model's `train_function`, and sends its calls through the thread's `Training`."""

    __slots__ = ("__wrapped__",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: Any) -> Any:
        training = _thread.training
        if training is None or training.model.train_function is not self or training.is_in_step:
            return self.__wrapped__(*args)
        return training.train(self.__wrapped__, args)


def _creating(create: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        if (training := _thread.training) is not None and training.is_in_step:
            given = args[0] if args else kwargs.get("initializer")
            training.new_variables.append((self, keras.initializers.get(given) if type(given) is str else given))

    return wrapper


def _beginning_epoch(begin: Function) -> Function:
    def wrapper(self: Any, epoch: int, *args: Any, **kwargs: Any) -> Any:
        if (training := _thread.training) is not None:
            training.check_pending()
            training.epoch, training.batches, training.is_validating = epoch, 0, False
        return begin(self, epoch, *args, **kwargs)

    return wrapper


def _setting(set_weights: Function) -> Function:
    def wrapper(self: Any, weights: Any) -> Any:
        _check_pending()
        with _backend_unwatched():
            if hasattr(weights, "__len__") and _check(loading.is_refused, self, weights):
                return None
            _check(loading.measure_training, self)
            result = set_weights(self, weights)
            _check(loading.begin_training, self)
            _check(loading.after_load, self, even_if_quiet=True)
            return result

    return wrapper


def _measuring(original: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        with _backend_unwatched():
            _check(loading.measure_training, self)
        return result

    return wrapper


def _loading(load: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        _check_pending()
        with _backend_unwatched():
            before = _check(lambda _: loading.bad_counts(loading.stored_in(self)))
            result = load(self, *args, **kwargs)
            if before is not None:
                _check(loading.check_loaded, self, before)
            _check(loading.after_load, self, even_if_quiet=True)
            return result

    return wrapper


def _loading_model(load: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _backend_unwatched():
            if isinstance(model := load(*args, **kwargs), keras.Layer):
                _check(loading.check_loaded, model, {})
            return model

    return wrapper
