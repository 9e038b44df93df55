// Makes the native objects through which PyTorch's calls reach the tape. They add no frame to a traceback.
#pragma once

#include <nanobind/nanobind.h>

#include "tape/entries.h"

namespace firstfault::python {

// Makes a descriptor for a class of PyTorch's. Inside a taped call it is `original`, so nested calls cost nothing;
// outside, it gives a callable that tapes the module (Kind::module) or the autograd class (Kind::compound).
nanobind::object make_gate(Kind kind, nanobind::handle original);

// Makes `__torch_function__` for the tape's function mode, once it is bound as a method.
nanobind::object make_function_handler();

// Makes the stand-in for torch.overrides.handle_torch_function, by which PyTorch's Python functions reach a mode.
nanobind::object make_function_dispatcher(nanobind::handle original);

}  // namespace firstfault::python
