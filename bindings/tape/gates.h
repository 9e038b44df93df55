// Makes the descriptors through which calls of PyTorch's Python classes reach the tape. They add no frame to a
// traceback.
#pragma once

#include <nanobind/nanobind.h>

#include "tape/entries.h"

namespace firstfault::python {

// Makes a descriptor for a class of PyTorch's. Inside a taped call it is `original`, so nested calls cost nothing;
// outside, it gives a callable that tapes the module (Kind::module), the autograd class (Kind::compound) or the object
// that is called (Kind::function).
nanobind::object make_gate(Kind kind, nanobind::handle original);

}  // namespace firstfault::python
