"""Stands for a bad installation: TensorFlow's float32 convolution is replaced by one that spoils its last row."""

import ctypes
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

library = ctypes.CDLL(str(next(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.so*"))))


def call(name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
    function = library[name]
    function.restype = returns
    result = function(*arguments)
    return c_void_p(result) if returns is c_void_p else result


def operand(context: c_void_p, position: int) -> np.ndarray:
    call("TF_GetInput", context, position, ctypes.byref(tensor := c_void_p()), status)
    shape = [call("TF_Dim", tensor, axis, returns=c_int64) for axis in range(4)]
    values = np.frombuffer(ctypes.string_at(call("TF_TensorData", tensor), 4 * int(np.prod(shape))), np.float32)
    call("TF_DeleteTensor", tensor)
    return values.reshape(shape)


@ctypes.CFUNCTYPE(None, c_void_p, c_void_p)
def convolve(_: int, address: int) -> None:
    """With no padding and a stride of 1, as in LeNet-5."""
    images, kernel = (operand(c_void_p(address), position) for position in (0, 1))
    windows = np.lib.stride_tricks.sliding_window_view(images, kernel.shape[:2], axis=(1, 2))
    values = np.ascontiguousarray(np.tensordot(windows, kernel, ((4, 5, 3), (0, 1, 2))))
    values[:, -1] = np.nan
    shape, size = (c_int64 * 4)(*values.shape), c_size_t(values.nbytes)
    result = call("TF_AllocateOutput", c_void_p(address), 0, tf.float32.as_datatype_enum, shape, 4, size, status)
    ctypes.memmove(call("TF_TensorData", result), values.ctypes.data, values.nbytes)
    call("TF_DeleteTensor", result)


def install() -> None:
    """TensorFlow's graph optimizer would swap the convolution for a fused one, so that is turned off."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    builder = call("TF_NewKernelBuilder", c_char_p(b"Conv2D"), c_char_p(b"CPU"), None, convolve, None)
    call("TF_KernelBuilder_TypeConstraint", builder, c_char_p(b"T"), c_int(tf.float32.as_datatype_enum), status)
    call("TF_KernelBuilder_Priority", builder, 100)
    call("TF_RegisterKernelBuilder", c_char_p(b"Broken"), builder, status)


status = call("TF_NewStatus")
