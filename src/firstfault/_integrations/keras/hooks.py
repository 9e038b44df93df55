"""The changes made to Keras. They are made once, and pass every call through while nothing is watching."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.backend.common import in_stateless_scope
from keras.src.backend.common.variables import Variable
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_api, saving_lib

from firstfault._base.findings import Finding
from firstfault._base.source import Place
from firstfault._integrations import keras as adapter
from firstfault._integrations.keras import backends
from firstfault._integrations.keras.checks import loading
from firstfault._integrations.keras.checks.aggregations import AggregationWatch
from firstfault._integrations.keras.training import Training

Function = Callable[..., Any]


class _Local(threading.local):
    training: Training | None = None


_local = _Local()


@functools.cache
def install() -> None:
    model, callbacks = keras.Model, keras.callbacks.CallbackList
    _replace(keras.Layer, "set_weights", _setting)
    _replace(keras.Layer, "get_weights", _measuring)
    for name in ("load_weights", "set_state_tree"):
        _replace(model, name, _loading)
    _replace(saving_lib, "load_model", _loading_model)
    _replace(legacy_h5_format, "load_model_from_hdf5", _loading_model)
    if (kind := backends.current()) is None:
        return
    _replace(model, "fit", functools.partial(_training, has_data=True))
    _replace(model, "fit", _measuring)
    _replace(model, "train_on_batch", functools.partial(_training, has_data=False))
    _replace(model, "make_train_function", _making)
    _replace(model, "evaluate", _evaluating)
    for name in ("predict", "predict_on_batch", "test_on_batch"):
        _replace(model, name, _untaped)
    _replace(Variable, "__init__", _creating)
    _replace(callbacks, "on_epoch_begin", _beginning_epoch)
    for owner, name in (
        (callbacks, "on_epoch_end"),
        (keras.Layer, "get_weights"),
        (saving_api, "save_model"),
        (saving_api, "save_weights"),
        (model, "export"),
    ):
        _replace(owner, name, _settled)
    kind.install(_replace)
    keras.callbacks.Callback.model = property(_settled(keras.callbacks.Callback.model.fget))


def _replace(owner: object, name: str, wrap: Callable[[Function], Function]) -> None:
    """What a version of Keras lacks needs no wrapping."""
    if (original := getattr(owner, name, None)) is not None:
        setattr(owner, name, functools.wraps(original)(wrap(original)))


def is_in_fit() -> bool:
    """Return whether this thread is in a watched call of `fit` or `train_on_batch`."""
    return _local.training is not None


def _settle() -> None:
    if (training := _local.training) is not None:
        training.settle()


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if (judge := adapter.judge) is not None and (kind := backends.current()) is not None:
            with judge.guard():
                stack.enter_context(kind.unwatched())
        yield


def _settled(original: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _settle()
        return original(*args, **kwargs)

    return wrapper


def _untaped(original: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _settle()
        with _aside():
            return original(*args, **kwargs)

    return wrapper


def _evaluating(evaluate: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = _untaped(evaluate)(*args, **kwargs)
        values = [result.get("loss")] if isinstance(result, dict) else keras.tree.flatten(result)
        loss = values[0] if values else None
        judge = adapter.judge
        if judge is not None and not judge.resting and isinstance(loss, float) and not math.isfinite(loss):
            cause, fix = f"The loss of this evaluation is {loss}.", "Check its data with `firstfault scan`."
            finding = Finding("FF0002", "nan" if math.isnan(loss) else "inf", cause, fix, "observed", judge.steps)
            here = Place.here()
            finding.phase, finding.location, finding.stack = "forward", here.location, here.stack
            with judge.guard():
                judge.handler.note(finding)
        return result

    return wrapper


def _training(original: Function, *, has_data: bool) -> Function:
    signature = inspect.signature(original)

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        _settle()
        judge, kind, training = adapter.judge, backends.current(), None
        if judge is not None and kind is not None and not judge.broken:
            with judge.guard(), contextlib.suppress(TypeError):  # Keras is about to refuse these arguments
                given = signature.bind(self, *args, **kwargs).arguments if has_data else None
                data = None if given is None else (given.get("x"), given.get("y"), given.get("sample_weight"))
                training = Training(judge, kind, self, data) if kind.takes(self) and judge.has_room(self) else None
        with _watching(training):
            return original(self, *args, **kwargs)

    return wrapper


@contextlib.contextmanager
def _watching(training: Training | None) -> Iterator[None]:
    outer, _local.training = _local.training, training
    try:
        with contextlib.nullcontext() if training is None else _aside():
            try:
                yield
            except Exception:
                _settle()
                raise
            if training is not None:
                with training.judge.guard():
                    training.finish()
    finally:
        _local.training = outer


def _making(make: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = make(self, *args, **kwargs)
        if _local.training is not None and not isinstance(self.train_function, _TrainFunction):
            self.train_function = _TrainFunction(self.train_function)
        return result

    return wrapper


class _TrainFunction:
    __slots__ = ("__wrapped__",)

    def __init__(self, function: Function) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: Any) -> Any:
        training = _local.training
        if training is None or training.model.train_function is not self or training.born is not None:
            return self.__wrapped__(*args)
        return training.train(self.__wrapped__, args)


def _creating(create: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        if (training := _local.training) is not None and training.born is not None:
            initializer = args[0] if args else kwargs.get("initializer")
            training.born.append(
                (self, keras.initializers.get(initializer) if type(initializer) is str else initializer)
            )

    return wrapper


def _beginning_epoch(begin: Function) -> Function:
    def wrapper(self: Any, epoch: int, *args: Any, **kwargs: Any) -> Any:
        if (training := _local.training) is not None:
            training.settle()
            training.epoch, training.batches = epoch, 0
        return begin(self, epoch, *args, **kwargs)

    return wrapper


def _is_in_step() -> bool:
    """Inside a step, weights may be set from values that are only symbols."""
    return (_local.training is not None and _local.training.born is not None) or in_stateless_scope()


def _is_checked() -> bool:
    if (judge := adapter.judge) is not None:
        with judge.guard():
            return not judge.resting and not _is_in_step()
    return False


def _setting(set_weights: Function) -> Function:
    def wrapper(self: Any, weights: Any) -> Any:
        _settle()
        with _aside():
            if (judge := adapter.judge) is not None and _is_checked() and hasattr(weights, "__len__"):
                with judge.guard():
                    if loading.is_refused(judge, self, weights):
                        return None
            _tell_aggregations(AggregationWatch.measure, self)
            result = set_weights(self, weights)
            _tell_aggregations(AggregationWatch.loaded, self)
            _follow_load(self)
            return result

    return wrapper


def _measuring(original: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        with _aside():
            _tell_aggregations(AggregationWatch.measure, self)
        return result

    return wrapper


def _tell_aggregations(method: Callable[[AggregationWatch, Any], None], model: Any) -> None:
    if (judge := adapter.judge) is not None and _is_checked():
        with judge.guard():
            method(judge.aggregations, model)


def _follow_load(model: Any) -> None:
    """A load may repair a damaged model, or spread its damage."""
    if (judge := adapter.judge) is not None:
        with judge.guard():
            if judge.handler.is_following and not _is_in_step():
                from firstfault._integrations.keras.checks import follow_up

                follow_up.loaded(judge, model)


def _loading(load: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        _settle()
        if (judge := adapter.judge) is None or not _is_checked():
            result = load(self, *args, **kwargs)
            with _aside():
                _follow_load(self)
            return result
        with _aside():
            before: loading.Damage = {}
            with judge.guard():
                before = loading.damage_of(loading.stored_in(self))
            result = load(self, *args, **kwargs)
            with judge.guard():
                loading.after_load(judge, self, before)
            _follow_load(self)
            return result

    return wrapper


def _loading_model(load: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _aside():
            model = load(*args, **kwargs)
            if (judge := adapter.judge) is not None and _is_checked() and isinstance(model, keras.Layer):
                with judge.guard():
                    loading.after_load(judge, model, {})
            return model

    return wrapper
