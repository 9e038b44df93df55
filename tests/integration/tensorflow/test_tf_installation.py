"""A convolution that computes wrongly: a real kernel, registered through TensorFlow's C interface."""

import ctypes
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tf_programs import eager_and_traced, squared_error, train
from verdicts import check, fault_of, table


@pytest.fixture(scope="module")
def _broken_convolution():
    """It lasts as long as the process, in which no other test has a convolution."""
    library = ctypes.CDLL(str(next(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.so*"))))

    def call(name, *arguments):
        function = getattr(library, name)
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    @ctypes.CFUNCTYPE(None, c_void_p, c_void_p)
    def compute(_, context):
        values, shape = np.full(32, np.nan, np.float32), (c_int64 * 4)(8, 4, 1, 1)
        result = call("TF_AllocateOutput", c_void_p(context), 0, 1, shape, 4, c_size_t(values.nbytes), status)
        ctypes.memmove(call("TF_TensorData", result), values.ctypes.data, values.nbytes)
        call("TF_DeleteTensor", result)

    status = call("TF_NewStatus")
    builder = call("TF_NewKernelBuilder", c_char_p(b"Conv2D"), c_char_p(b"CPU"), None, compute, None)
    call("TF_KernelBuilder_TypeConstraint", builder, c_char_p(b"T"), c_int(tf.float32.as_datatype_enum), status)
    call("TF_KernelBuilder_Priority", builder, 100)
    call("TF_RegisterKernelBuilder", c_char_p(b"Broken"), builder, status)
    yield compute


def convolved(x):
    return tf.nn.conv2d(x[:, :, None, None], tf.ones((2, 1, 1, 1)), 1, "SAME")[:, :, 0, 0]


@eager_and_traced
@pytest.mark.usefixtures("_broken_convolution")
def test_the_installation_is_blamed(mode):
    fault = fault_of(lambda: train(squared_error(convolved), table(), mode))
    check(fault, code="FF1209", step=0, op="conv2d", line="tf.nn.conv2d(", sample=None)


def test_a_true_overflow_is_not_blamed_on_it():
    fault = fault_of(lambda: train(squared_error(lambda x: x @ tf.fill((4, 4), 3e38)), table()))
    check(fault, code="FF0204", op="matmul")
