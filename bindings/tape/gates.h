// The native objects through which PyTorch's calls reach the tape. They add no frame to a traceback.
#pragma once

#include <nanobind/nanobind.h>

#include "tape/entries.h"

namespace firstfault::python {

// A descriptor for a class of PyTorch's. Inside a taped call it is `original`, so nested calls cost nothing; outside,
// it gives a callable that tapes the module (Kind::module) or the autograd class (Kind::compound).
nanobind::object make_gate(Kind kind, nanobind::handle original);

// `__torch_function__` for the tape's function mode, once it is bound as a method.
nanobind::object make_function_handler();

// Stands in for torch.overrides.handle_torch_function, by which PyTorch's Python functions reach a mode.
nanobind::object make_function_dispatcher(nanobind::handle original);

}  // namespace firstfault::python
