"""Holds every import of TensorFlow's private modules."""

# ruff: noqa: F401
# mypy: implicit-reexport
import contextlib
import re
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tensorflow.python import _pywrap_tfe, pywrap_tfe
from tensorflow.python.autograph.impl.api import autograph_artifact
from tensorflow.python.data.ops import dataset_autograph, structured_function
from tensorflow.python.data.util import nest, structure
from tensorflow.python.eager import context, execute, imperative_grad, record
from tensorflow.python.eager.polymorphic_function import atomic_function, polymorphic_function
from tensorflow.python.framework import auto_control_deps_utils, op_callbacks, op_def_registry, ops
from tensorflow.python.ops import gen_data_flow_ops, gen_dataset_ops, resource_variable_ops, script_ops
from tensorflow.python.util import traceback_utils

LIBRARY = _pywrap_tfe.__file__  # it depends on those that have the C API
FALLBACK = "_eager_fallback"  # ends the name of an operation's second function, which also takes `ctx`
SLICED = "._tensors["  # where `from_tensor_slices` keeps its arrays
no_tape_is_open = pywrap_tfe.TFE_Py_TapeSetIsEmpty


def hide_frames(folder: str) -> None:
    """Keep this folder out of TensorFlow's filtered tracebacks, and out of the stacks that its errors quote."""
    traceback_utils._EXCLUDED_PATHS += (folder,)
    atomic_function.InterpolateRuntimeError.DENY_LIST_PHRASES.append(folder)


def call_of_function(frame: FrameType) -> tuple[Any, tuple[Any, Any]] | None:
    """Return the `tf.function` that this frame of a traceback was calling, with its arguments and its keywords."""
    args = frame.f_locals.get("args") if frame.f_code.co_filename == traceback_utils.__file__ else None
    is_call = args and isinstance(args[0], polymorphic_function.Function)
    return (args[0], (args[1:], frame.f_locals["kwargs"])) if args and is_call else None


def quoted_by_autograph(error: BaseException) -> tuple[list[tuple[str, int, str]], str]:
    """Return the file, the line and the function of each frame that an error of tracing quotes, and its own text."""
    places = re.findall(r'File "(.+)", line (\d+), in (\w+)', text := str(error))
    own = re.search(r"^    [\w.]+: (.*)", text, re.MULTILINE) if text.startswith("in user code") else None
    return [(file, int(line), name) for file, line, name in places], own[1] if own else text


# What each of tf.data's private classes does. "same" passes on some of the elements as they are, in some order.
_STAGES = {
    **dict.fromkeys(("Shuffle", "ShuffleAndRepeat", "Repeat", "Prefetch", "Cache", "Options", "Take", "Skip"), "same"),
    **dict.fromkeys(("Shard", "AssertCardinality", "TakeWhile"), "same"),
    "Filter": "filter",
    **dict.fromkeys(("Batch", "ParallelBatch", "PaddedBatch"), "batch"),
    **dict.fromkeys(("TFRecord", "TextLine"), "files"),
    "Map": "map",
    "ParallelMap": "map",
    "Zip": "zip",
    "TensorSlice": "slices",
    "Range": "range",
}


def stage_of(dataset: Any) -> str | None:
    """Return what the last stage of a pipeline does, or None if it is of another kind."""
    stage = _STAGES.get(type(dataset).__name__.lstrip("_").removesuffix("V2").removesuffix("Dataset"))
    # A reader of shuffled files has no order in which a record has one position.
    is_unordered = stage == "files" and (stage_of(dataset._filenames) is None or _is_shuffled(dataset._filenames))
    return None if is_unordered else stage


def _is_shuffled(dataset: Any) -> bool:
    return "Shuffle" in type(dataset).__name__ or any(map(_is_shuffled, dataset._inputs()))


def slice_of(dataset: Any, index: int) -> Any:
    """Return one element of what `from_tensor_slices` made."""
    return structure.from_compatible_tensor_list(dataset.element_spec, [part[index] for part in dataset._tensors])


def function_of(stage: Any) -> Any:
    """Return TensorFlow's wrapper of the function that a `map` or a `filter` was given."""
    return stage._predicate if hasattr(stage, "_predicate") else stage._map_func


def apply_function(stage: Any, element: Any, *, in_python: bool) -> Any:
    """Apply the function of a `map` or a `filter` to one element: as it was traced, or as the program wrote it."""
    wrapper = function_of(stage)
    if in_python:
        with _scalars_as_in_graphs():
            return wrapper._func(*element if structured_function._should_unpack(element) else [element])
    given = structure.to_tensor_list(structure.type_spec_from_value(element), element)
    made = wrapper.function._call_flat(given, wrapper.function.captured_inputs)
    return structure.from_compatible_tensor_list(wrapper.output_structure, list(made))


@contextlib.contextmanager
def _scalars_as_in_graphs() -> Iterator[None]:
    """Have an eager `numpy_function` on this thread pass bytes and NumPy's scalars, and not arrays of no dimension."""
    original, thread = script_ops.py_func_common, threading.get_ident()

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        def with_scalars(*arrays: Any) -> Any:
            return function(*(array[()] for array in arrays))

        return original(with_scalars if threading.get_ident() == thread else function, *args, **kwargs)

    script_ops.py_func_common = call
    try:
        yield
    finally:
        script_ops.py_func_common = original


def files_of(reader: Any) -> list[bytes]:
    """Return the names of a reader's files, in order."""
    return list(reader._filenames.as_numpy_iterator())


def reader_of(reader: Any, file: bytes) -> Any:
    """Return a reader like this one for a single file."""
    return type(reader)(file, compression_type=reader._compression_type)
