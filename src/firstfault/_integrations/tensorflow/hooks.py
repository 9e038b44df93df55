"""Patches the calls of traced functions, gradient tapes, variables and iterators.

Without a watcher the hooks do nothing, except to empty the taps of functions that were traced earlier.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import tensorflow as tf

from firstfault._base import debug
from firstfault._diagnosis.search import borrowed
from firstfault._integrations.tensorflow import compat, functions, integration, taps, variables
from firstfault._integrations.tensorflow.compat import context
from firstfault._integrations.tensorflow.functions import Function
from firstfault._runtime.patch import patch, when_imported

Wrapped = Callable[..., Any]

_functions: weakref.WeakKeyDictionary[Any, Function] = weakref.WeakKeyDictionary()


def install() -> None:
    """Add the hooks, which stay for the life of the process."""
    patch(compat.atomic_function.AtomicFunction, "call_flat", _calling)
    patch(tf.GradientTape, "_push_tape", _opening)
    patch(compat.imperative_grad, "imperative_grad", _differentiating)
    patch(compat.ops, "raise_from_not_ok_status", _refusing)
    patch(compat.gen_dataset_ops, "iterator_get_next", _tapping)
    patch(compat.gen_dataset_ops, "iterator_get_next_as_optional", _tapping)
    patch(compat.dataset_autograph, "_general_purpose_scan", _looping)
    patch(tf.experimental.dlpack, "from_dlpack", borrowed.noting)
    patch(compat.resource_variable_ops.BaseResourceVariable, "handle", lambda _: property(_handle))
    compat.hide_frames(os.path.dirname(__file__) + os.sep)
    when_imported("tf_keras.src.engine.base_layer", _hook_tf_keras)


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
            if current is None or (function := function or current.guarded(_survey, atomic)) is None:
                return call_flat(atomic, *args)
            if (begun := current.guarded(current.before_call, function, args)) is None:
                return call_flat(atomic, *args)
            current.thread.busy = True
            try:
                outputs = call_flat(atomic, *args)
            except Exception as error:
                current.thread.busy = False
                current.guarded(current.failed_call, begun[0], function, atomic.graph, args, error)
                raise
            finally:
                current.thread.busy = False
            current.guarded(current.after_call, *begun, function, atomic.graph, args, outputs or ())
            return outputs
        finally:
            integration.touches += 1
            for tap in function.taps if function else ():
                tap.clear()

    return call


def _opening(push: Wrapped) -> Wrapped:
    def push_tape(tape: Any) -> Any:
        if (watcher := integration.watcher) is not None and context.executing_eagerly():
            watcher.guarded(watcher.begin)
        return push(tape)

    return push_tape


def _differentiating(differentiate: Wrapped) -> Wrapped:
    def gradients(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        watcher, is_eager = integration.watcher, context.executing_eagerly()
        if watcher is not None and is_eager:
            watcher.guarded(watcher.before_gradient, target, sources)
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


def _handle(variable: Any) -> Any:
    """Return the variable's handle, and keep its present value. Every write to a variable asks for the handle first."""
    integration.touches += 1
    if (watcher := integration.watcher) is not None:
        try:
            found, tape = variables.notice(variable), watcher.thread.tape
            if found is not None and tape is not None and found not in tape.before and context.executing_eagerly():
                watcher.touched(tape, found)
        except Exception as error:  # it is still being made, or has no value yet. Each operation comes this way
            debug.log("could not read a variable", error)
    return variable._handle
