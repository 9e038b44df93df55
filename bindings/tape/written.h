// Works out which elements an in-place call has written, from its arguments.
#pragma once

#include <optional>

#include "firstfault/partial_scan.h"
#include "tape/invocation.h"

namespace firstfault::python {

// Returns the part of its first argument that a call has written, or all of it where that cannot be told.
Part written_part(const Invocation& call, const ArrayView& target);

// Returns the part of a dense tensor in which a sparse one of its shape has values, or else all of it.
Part part_under(const ArrayView& target, PyObject* sparse);

// Views the stored values of a sparse COO tensor in the host's memory. Any other tensor gives nothing.
std::optional<ArrayView> view_sparse_values(PyObject* tensor);

}  // namespace firstfault::python
