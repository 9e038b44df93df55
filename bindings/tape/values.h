// Reads a tensor's values for the tape's checks.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "arrays.h"
#include "firstfault/scan.h"

namespace firstfault::python {

// Returns the L2 norm, or NaN if a value is not finite.
inline double norm_of(const ArrayView& view) {
  double norm = 0;
  checked_norms({&view, 1}, {&norm, 1});
  return norm;
}

inline bool is_contiguous(const ArrayView& view) {
  auto stride = static_cast<std::int64_t>(info(view.dtype).size);
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    if (view.shape[axis] != 1 && view.strides[axis] != stride) return false;
    stride *= view.shape[axis];
  }
  return true;
}

// Returns whether no value is NaN or infinite.
inline bool is_finite(const ArrayView& view) {
  if (!is_float(view.dtype)) return true;
  return view.count() == 1 ? std::isfinite(view.at(0)) : !std::isnan(norm_of(view));
}

// Returns whether a tensor in host memory has a value that is not finite.
inline bool holds_bad(const nanobind::object& tensor) {
  const std::optional<ArrayView> view = view_on_host(tensor.ptr());
  return view && !is_finite(*view);
}

inline nanobind::list as_list(const std::vector<nanobind::object>& objects) {
  nanobind::list list;
  for (const nanobind::object& object : objects) list.append(object);
  return list;
}

// Returns the value of a host tensor that holds one float.
inline std::optional<double> number_in(PyObject* tensor) {
  const std::optional<ArrayView> view = view_on_host(tensor);
  if (!view || !is_float(view->dtype) || view->count() != 1) return std::nullopt;
  return view->at(0);
}

inline bool is_elsewhere(const nanobind::object& tensor) { return !view_on_host(tensor.ptr()); }

}  // namespace firstfault::python
