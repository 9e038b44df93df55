// Reads a tensor's values for the tape's checks.
#pragma once

#include <optional>

#include "arrays.h"
#include "firstfault/scan.h"

namespace firstfault::python {

// Returns the L2 norm, or NaN if a value is not finite.
inline double norm_of(const ArrayView& view) {
  double norm = 0;
  checked_norms({&view, 1}, {&norm, 1});
  return norm;
}

// Returns the value of a host tensor that holds one float.
inline std::optional<double> number_in(PyObject* tensor) {
  const std::optional<ArrayView> view = view_on_host(tensor);
  if (!view || !is_float(view->dtype) || view->count() != 1) return std::nullopt;
  return view->at(0);
}

inline bool is_elsewhere(const nanobind::object& tensor) { return !view_on_host(tensor.ptr()); }

}  // namespace firstfault::python
