// Copies a tensor that a call is about to overwrite, so that a replay can begin from its old values.
#pragma once

#include "tape/torch_api.h"

namespace firstfault::python {

// Returns a copy for `tensor_from`, or null if the tensor is large, or is not dense.
nb::object copy_before_write(const Torch& torch, PyObject* tensor);

// Returns the tensor that such a copy stands for.
nb::object tensor_from(const nb::object& copy);

}  // namespace firstfault::python
