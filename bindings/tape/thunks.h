// Sends PyTorch's C functions to the tape, by swapping their pointers in its method tables for thunks. Every function
// object keeps its identity, so compilers, tracers and pickles see no change, and PyTorch keeps its fast paths.
#pragma once

#include <nanobind/nanobind.h>

namespace firstfault::python {

// Binds the functions that do the swaps. Each returns false, and changes nothing, if its target is not as expected.
void bind_thunks(nanobind::module_& module);

}  // namespace firstfault::python
