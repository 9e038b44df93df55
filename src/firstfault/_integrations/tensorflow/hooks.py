"""Where the adapter reaches into TensorFlow: calls of traced functions, gradient tapes, variables and iterators.

The hooks stay once they are in, and do nothing without a watcher, except to empty the taps of functions traced earlier.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from tensorflow.python.autograph.impl.api import autograph_artifact
from tensorflow.python.data.ops import dataset_autograph
from tensorflow.python.eager import context, imperative_grad
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import ops
from tensorflow.python.ops import gen_dataset_ops, resource_variable_ops
from tensorflow.python.util import traceback_utils

from firstfault._base.import_hook import FrameworkImports
from firstfault._diagnosis.search import borrowed
from firstfault._integrations.tensorflow import functions, taps, variables
from firstfault._integrations.tensorflow.functions import Function
from firstfault._integrations.tensorflow.watcher import Watcher

if TYPE_CHECKING:
    from firstfault._runtime.session import Session

Wrapped = Callable[..., Any]

watcher: Watcher | None = None
_functions: weakref.WeakKeyDictionary[Any, Function] = weakref.WeakKeyDictionary()


class _Local(threading.local):
    listener: Callable[[list[Any]], None] | None = None  # is given the gradients of each eager backward pass


local = _Local()


def install(session: Session) -> None:
    global watcher
    _hook()
    watcher = Watcher(session)


def remove() -> None:
    global watcher
    ending, watcher = watcher, None
    if ending is not None:
        ending.finish()


@functools.cache
def _hook() -> None:
    _wrap(atomic_function.AtomicFunction, "call_flat", _calling)
    _wrap(tf.GradientTape, "_push_tape", _opening)
    _wrap(imperative_grad, "imperative_grad", _differentiating)
    _wrap(ops, "raise_from_not_ok_status", _refusing)
    _wrap(gen_dataset_ops, "iterator_get_next", _tapping)
    _wrap(gen_dataset_ops, "iterator_get_next_as_optional", _tapping)
    _wrap(dataset_autograph, "_general_purpose_scan", _looping)
    _wrap(tf.experimental.dlpack, "from_dlpack", borrowed.noting)
    resource_variable_ops.BaseResourceVariable.handle = property(_handle)
    # TensorFlow filters its tracebacks, and quotes in its errors the stack that made an operation.
    own = os.path.dirname(__file__) + os.sep
    traceback_utils._EXCLUDED_PATHS += (own,)
    atomic_function.InterpolateRuntimeError.DENY_LIST_PHRASES.append(own)
    FrameworkImports(_hook_tf_keras, ("tf_keras.src.engine.base_layer",)).install()
    atexit.register(remove)  # the session's own may come after TensorFlow has shut down
    os.register_at_fork(after_in_child=_after_fork)


def _hook_tf_keras(name: str) -> None:
    with contextlib.suppress(AttributeError):  # it is what is importing TensorFlow just now
        _wrap(sys.modules[name].Layer, "set_weights", _setting)


def _wrap(owner: object, name: str, wrap: Callable[[Wrapped], Wrapped]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(wrap(original)))


def _after_fork() -> None:
    global watcher
    if watcher is not None:
        watcher = Watcher(watcher.session)


def _survey(atomic: Any) -> Function:
    function = _functions[atomic] = Function(atomic.graph, len(atomic.function_type.flat_outputs))
    return function


def _calling(call_flat: Wrapped) -> Wrapped:
    def call(atomic: Any, *args: Any) -> Any:
        current, function = watcher, _functions.get(atomic)
        if not context.executing_eagerly():
            return call_flat(atomic, *args)
        try:
            if current is None or (function := function or current.safely(_survey, atomic)) is None:
                return call_flat(atomic, *args)
            if (begun := current.safely(current.before_call, function, args)) is None:
                return call_flat(atomic, *args)
            current.lane.busy = True
            try:
                outputs = call_flat(atomic, *args)
            except Exception as error:
                current.lane.busy = False
                current.safely(current.failed_call, begun[0], atomic.graph, args, function, error)
                raise
            finally:
                current.lane.busy = False
            current.safely(current.after_call, *begun, function, atomic.graph, args, outputs or ())
            return outputs
        finally:
            variables.touches += 1
            for tap in function.taps if function else ():
                tap.clear()

    return call


def _opening(push: Wrapped) -> Wrapped:
    def push_tape(tape: Any) -> Any:
        if watcher is not None and context.executing_eagerly():
            watcher.safely(watcher.begin)
        return push(tape)

    return push_tape


def _differentiating(differentiate: Wrapped) -> Wrapped:
    def gradients(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if watcher is not None and context.executing_eagerly():
            watcher.safely(watcher.differentiating, target, sources)
        elif watcher is not None:
            with contextlib.suppress(Exception):  # the function is then taken for one that was traced earlier
                functions.mark(tf.compat.v1.get_default_graph(), target, sources)
        result = differentiate(tape, target, sources, *args, **kwargs)
        if local.listener is not None and context.executing_eagerly():
            local.listener([each for each in result if each is not None])
        elif watcher is not None and context.executing_eagerly():
            watcher.safely(watcher.differentiated, sources, result)
        return result

    return gradients


def _refusing(raise_error: Wrapped) -> Wrapped:
    """Each generated function of an operation calls this when its kernel fails, and still has its operands."""

    def refuse(*args: Any, **kwargs: Any) -> Any:
        if watcher is not None:
            watcher.safely(watcher.refused, sys._getframe(1))
        return raise_error(*args, **kwargs)

    return refuse


def _tapping(get_next: Wrapped) -> Wrapped:
    def tapped(*args: Any, **kwargs: Any) -> Any:
        batch = get_next(*args, **kwargs)
        if watcher is not None and tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions():
            watcher.safely(taps.attach, tf.nest.flatten(batch))
        return batch

    return tapped


def _looping(scan: Wrapped) -> Wrapped:
    def loop(dataset: Any, state: Any, body: Wrapped) -> Any:
        def tapped(state: Any, element: Any) -> Any:
            if watcher is not None:
                watcher.safely(taps.attach_to_loop, element)
            return body(state, element)

        return scan(dataset, state, autograph_artifact(tapped))

    return loop


def _setting(set_weights: Wrapped) -> Wrapped:
    def checked(self: Any, weights: Any) -> Any:
        is_refused = watcher is not None and context.executing_eagerly() and watcher.is_refused(self, weights)
        return None if is_refused else set_weights(self, weights)

    return checked


def _handle(variable: Any) -> Any:
    """Every write to a variable asks for this first."""
    variables.touches += 1
    if watcher is not None:
        try:
            found, tape = variables.notice(variable), watcher.lane.tape
            if found is not None and tape is not None and found not in tape.before and context.executing_eagerly():
                watcher.touched(tape, found)
        except Exception:  # it is still being made, or has no value yet
            pass
    return variable._handle
