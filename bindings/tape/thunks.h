// Sends PyTorch's C functions to the tape, by swapping the pointers through which Python calls them for thunks. Every
// function object keeps its identity and its hash, so compilers, tracers and pickles see no change, and PyTorch keeps
// its fast paths.
#pragma once

#include <nanobind/nanobind.h>

namespace firstfault::python {

// Binds the functions that do the swaps. Each returns false, and changes nothing, if its target is not as expected.
void bind_thunks(nanobind::module_& module);

}  // namespace firstfault::python
