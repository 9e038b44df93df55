"""Patches the calls of traced functions, gradient tapes, variables and iterators.

Without a watcher the hooks do nothing, except to empty the taps of functions that were traced earlier.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import tensorflow as tf

from firstfault import _native
from firstfault._base import debug
from firstfault._diagnosis.search import borrowed
from firstfault._integrations.tensorflow import compat, functions, integration, taps, tensors
from firstfault._integrations.tensorflow.compat import context
from firstfault._integrations.tensorflow.functions import Function
from firstfault._runtime.deletions import before_deleting
from firstfault._runtime.patch import patch, when_imported

Wrapped = Callable[..., Any]

_DEEPEST_REFUSAL = 5  # frames between an operation's function and the constructor of its error
_functions: weakref.WeakKeyDictionary[Any, Function] = weakref.WeakKeyDictionary()


def install() -> None:
    """Add the hooks, which stay for the life of the process."""
    _native.load_tensorflow(compat.LIBRARY, context, tensors)
    patch(compat.atomic_function.AtomicFunction, "call_flat", _calling)
    patch(tf.GradientTape, "_push_tape", _opening)
    patch(compat.imperative_grad, "imperative_grad", _differentiating)
    patch(compat.ops, "raise_from_not_ok_status", _refusing)
    patch(tf.errors.OpError, "__init__", _refusing_slowly)
    patch(compat.gen_dataset_ops, "iterator_get_next", _tapping)
    patch(compat.gen_dataset_ops, "iterator_get_next_as_optional", _tapping)
    patch(compat.dataset_autograph, "_general_purpose_scan", _looping)
    patch(tf.experimental.dlpack, "from_dlpack", _borrowing)
    handle = property(functools.partial(_native.handle_of_tf_variable, integration))
    patch(compat.resource_variable_ops.BaseResourceVariable, "handle", lambda _: handle)
    compat.hide_frames(os.path.dirname(__file__) + os.sep)
    before_deleting(_examine_early)
    when_imported("tf_keras.src.engine.base_layer", _hook_tf_keras)


def _examine_early(error: Exception) -> None:
    if (watcher := integration.watcher) is not None:
        watcher.guarded(watcher.diagnoser.examine_early, error, watcher.steps)


def _hook_tf_keras(module: ModuleType) -> None:
    if hasattr(module, "Layer"):  # else it is this module that is importing TensorFlow
        patch(module.Layer, "set_weights", _setting)


def _survey(atomic: Any) -> Function:
    function = _functions[atomic] = Function(atomic.graph, len(atomic.function_type.flat_outputs))
    return function


def _calling(call_flat: Wrapped) -> Wrapped:
    def call(atomic: Any, *args: Any) -> Any:
        current, function = integration.watcher, _functions.get(atomic)
        if not context.executing_eagerly():
            return call_flat(atomic, *args)
        try:
            if current is None:
                return call_flat(atomic, *args)
            function = function or current.guarded(_survey, atomic)
            if (begun := current.before_call(function, args)) is None:
                return call_flat(atomic, *args)
            try:
                with begun:
                    outputs = call_flat(atomic, *args)
            except BaseException as error:
                current.failed_call(begun, atomic.graph, args, error)
                raise
            current.after_call(begun, atomic.graph, args, outputs)
            return outputs
        finally:
            for tap in function.taps if function else ():
                tap.clear()

    return call


def _opening(push: Wrapped) -> Wrapped:
    def push_tape(tape: Any) -> Any:
        if (watcher := integration.watcher) is not None:
            watcher.on_gradient_tape()
        return push(tape)

    return push_tape


def _differentiating(differentiate: Wrapped) -> Wrapped:
    def gradients(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        watcher, is_eager = integration.watcher, context.executing_eagerly()
        if watcher is not None and is_eager:
            watcher.before_gradient(target, sources)
        elif watcher is not None:
            with debug.tolerate():  # the function is then taken for one that was traced earlier
                functions.mark(tf.compat.v1.get_default_graph(), target, sources)
        result = differentiate(tape, target, sources, *args, **kwargs)
        if is_eager and integration.local.listener is not None:
            integration.local.listener([gradient for gradient in result if gradient is not None])
        elif is_eager and watcher is not None:
            watcher.guarded(watcher.after_gradient, sources, result)
        return result

    return gradients


def _refusing(raise_error: Wrapped) -> Wrapped:
    """Wrap what each operation's generated function calls when its kernel fails, and still has its operands."""

    def refuse(*args: Any, **kwargs: Any) -> Any:
        if (watcher := integration.watcher) is not None:
            watcher.guarded(watcher.refused, sys._getframe(1))
        return raise_error(*args, **kwargs)

    return refuse


def _refusing_slowly(make_error: Wrapped) -> Wrapped:
    """Do the same for an operation whose operands had to be converted first. Its error is made by native code."""

    def find_operation(watcher: Any, caller: FrameType) -> None:
        for frame, _ in itertools.islice(traceback.walk_stack(caller), _DEEPEST_REFUSAL):
            if frame.f_code.co_name.endswith(compat.FALLBACK):
                watcher.refused(frame)
                return

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (watcher := integration.watcher) is not None:
            watcher.guarded(find_operation, watcher, sys._getframe(1))
        return make_error(*args, **kwargs)

    return wrapper


def _tapping(get_next: Wrapped) -> Wrapped:
    def tapped(*args: Any, **kwargs: Any) -> Any:
        batch, watcher = get_next(*args, **kwargs), integration.watcher
        if watcher is not None and tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions():
            watcher.guarded(taps.attach, tf.nest.flatten(batch))
        return batch

    return tapped


def _looping(scan: Wrapped) -> Wrapped:
    def loop(dataset: Any, state: Any, body: Wrapped) -> Any:
        def tapped(state: Any, element: Any) -> Any:
            if (watcher := integration.watcher) is not None:
                watcher.guarded(taps.attach_to_loop, element)
            return body(state, element)

        return scan(dataset, state, compat.autograph_artifact(tapped))

    return loop


def _setting(set_weights: Wrapped) -> Wrapped:
    def checked(self: Any, weights: Any) -> Any:
        watcher = integration.watcher
        is_refused = watcher is not None and context.executing_eagerly() and watcher.is_refused(self, weights)
        return None if is_refused else set_weights(self, weights)

    return checked


def _borrowing(from_dlpack: Wrapped) -> Wrapped:
    noting = borrowed.noting(from_dlpack)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (watcher := integration.watcher) is not None:
            watcher.expect_borrowed()
        return noting(*args, **kwargs)

    return wrapper
