// Binds the scan of a strided view of bytes that were read from a file.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "firstfault/scan.h"

namespace nb = nanobind;

namespace firstfault::python {
namespace {

using Bytes = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Sizes = std::vector<std::int64_t>;

// The layout comes from a file, so nothing about it is trusted.
Stats scan_strided(const Bytes& bytes, std::string_view dtype_name, const Sizes& shape, const Sizes& strides) {
  const auto dtype = dtype_named(dtype_name);
  if (!dtype || shape.size() != strides.size()) throw nb::value_error("not a layout that can be scanned");
  const auto item = static_cast<std::int64_t>(info(*dtype).size);
  const auto available = static_cast<std::int64_t>(bytes.size()) / item;
  ArrayView view = ArrayView::flat(bytes.data(), *dtype, 1);
  if (shape.size() > ArrayView::kMaxRank) throw nb::value_error("a view has more than 16 dimensions");
  view.rank = static_cast<int>(shape.size());
  std::int64_t left = available - 1;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (shape[axis] < 1 || strides[axis] < 1 || strides[axis] > available || shape[axis] - 1 > left / strides[axis]) {
      throw nb::value_error("a view reaches outside its bytes");
    }
    left -= (shape[axis] - 1) * strides[axis];
    view.shape[axis] = shape[axis];
    view.strides[axis] = strides[axis] * item;
  }
  if (left < 0) throw nb::value_error("a view reaches outside its bytes");
  const nb::gil_scoped_release unlocked;
  return scan(view);
}

}  // namespace

void bind_files(nb::module_& module) { module.def("scan_strided", scan_strided); }

}  // namespace firstfault::python
