"""Holds every import of TensorFlow's private modules."""

# ruff: noqa: F401
# mypy: implicit-reexport
from tensorflow.python import _pywrap_tfe, pywrap_tfe
from tensorflow.python.autograph.impl.api import autograph_artifact
from tensorflow.python.data.ops import dataset_autograph
from tensorflow.python.eager import context, execute, imperative_grad, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import auto_control_deps_utils, op_callbacks, op_def_registry, ops
from tensorflow.python.ops import gen_data_flow_ops, gen_dataset_ops, resource_variable_ops
from tensorflow.python.util import traceback_utils

LIBRARY = _pywrap_tfe.__file__  # it depends on those that have the C API
no_tape_is_open = pywrap_tfe.TFE_Py_TapeSetIsEmpty


def hide_frames(folder: str) -> None:
    """Keep this folder out of TensorFlow's filtered tracebacks, and out of the stacks that its errors quote."""
    traceback_utils._EXCLUDED_PATHS += (folder,)
    atomic_function.InterpolateRuntimeError.DENY_LIST_PHRASES.append(folder)
