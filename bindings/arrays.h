// Python arrays as engine views, without a copy.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "firstfault/array.h"

namespace firstfault::python {

// A PyTorch tensor that is dense, real and in host memory; nothing, and no Python error, for any other. The view
// lasts while the tensor is alive and not resized. This is on the path of every watched step.
std::optional<ArrayView> view_tensor(PyObject* tensor);

// FIRSTFAULT_DEVICE_PATH=1 treats every tensor as if it were on a GPU, so that any machine can test that path.
extern bool device_path_forced;

// `view_tensor` for the checks of a step, which that switch sends the other way.
inline std::optional<ArrayView> view_on_host(PyObject* tensor) {
  if (device_path_forced) return std::nullopt;
  return view_tensor(tensor);
}

// Whether this is a torch.Tensor of any kind. Never imports PyTorch.
bool is_tensor(PyObject* object);

// Makes `view_tensor` work as it does with a PyTorch that has no DLPack exchange API, or stops that. For tests.
void force_tensor_fallback(bool forced);

// A view of any host array, with whatever must stay alive for it to be read.
struct Borrowed {
  ArrayView view;
  nanobind::object owner;
};

// NumPy, PyTorch, JAX, DLPack or the buffer protocol. Throws nanobind::type_error for what the engine cannot read.
Borrowed borrow(nanobind::handle array);
std::optional<Borrowed> try_borrow(nanobind::handle array);

}  // namespace firstfault::python
