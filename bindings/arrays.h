// Turns Python arrays into engine views, without a copy.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "firstfault/array.h"

namespace firstfault::python {

// Views a PyTorch tensor that is dense, real and in host memory. Any other gives nothing, and no Python error. The view
// lasts while the tensor is alive and not resized. This is on the path of every watched step.
std::optional<ArrayView> view_tensor(PyObject* tensor);

// FIRSTFAULT_DEVICE_PATH=1 treats every tensor as if it were on a GPU, so that any machine can test that path.
extern bool device_path_forced;

// Does as `view_tensor`, unless that switch is on. The checks of a step use it.
inline std::optional<ArrayView> view_on_host(PyObject* tensor) {
  if (device_path_forced) return std::nullopt;
  return view_tensor(tensor);
}

// Returns whether this is a torch.Tensor of any kind. Never imports PyTorch.
bool is_tensor(PyObject* object);

// Makes `view_tensor` work as it does with a PyTorch whose layout is not known, or stops that. For tests.
void force_tensor_fallback(bool forced);

// Holds a view of any host array, with whatever must stay alive for it to be read.
struct Borrowed {
  ArrayView view;
  nanobind::object owner;
};

// View an array of NumPy, PyTorch, JAX, DLPack or a buffer. If it is unreadable, `borrow` throws nanobind::type_error.
Borrowed borrow(nanobind::handle array);
std::optional<Borrowed> try_borrow(nanobind::handle array);

}  // namespace firstfault::python
