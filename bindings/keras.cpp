// Reads the losses and the inputs of many Keras steps in one call. A small model's step is too short for Python to.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "arrays.h"
#include "firstfault/scan.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

bool is_row_major(const ArrayView& view) {
  auto stride = static_cast<std::int64_t>(info(view.dtype).size);
  for (int axis = view.rank - 1; axis >= 0; stride *= view.shape[axis--]) {
    if (view.shape[axis] != 1 && view.strides[axis] != stride) return false;
  }
  return true;
}

nb::list numbers_in(const nb::list& arrays, nb::handle otherwise) {
  nb::list numbers;
  for (const nb::handle array : arrays) {
    const auto found = try_borrow(array);
    numbers.append(found && found->view.count() == 1 ? nb::float_(found->view.at(0)) : otherwise(array));
  }
  return numbers;
}

nb::list scales_and_shapes(const nb::list& arrays, std::int64_t most, nb::handle otherwise) {
  nb::list described;
  for (const nb::handle array : arrays) {
    const auto found = try_borrow(array);
    if (!found || !is_row_major(found->view)) {
      described.append(otherwise(array));
      continue;
    }
    const ArrayView& view = found->view;
    double scale = std::numeric_limits<double>::quiet_NaN();
    if (const std::int64_t count = std::min(view.count(), most); count > 0 && is_float(view.dtype)) {
      scale = scan(ArrayView::flat(view.data, view.dtype, count)).norm / std::sqrt(static_cast<double>(count));
    }
    nb::list shape;
    for (const std::int64_t size : std::span(view.shape).first(view.rank)) shape.append(size);
    described.append(nb::make_tuple(scale, nb::tuple(shape)));
  }
  return described;
}

}  // namespace

void bind_keras(nb::module_& module) {
  module.def("numbers_in", numbers_in, "arrays"_a, "otherwise"_a,
             nb::sig("def numbers_in(arrays: list[Any], otherwise: Callable[[Any], float]) -> list[float]"),
             "Return the one value of each array. `otherwise` is given those that are larger or not on the host.");
  module.def("scales_and_shapes", scales_and_shapes, "arrays"_a, "most"_a, "otherwise"_a,
             nb::sig("def scales_and_shapes(arrays: list[Any], most: int, otherwise: Callable[[Any], Any]) "
                     "-> list[tuple[float, tuple[int, ...]]]"),
             "Return the root mean square of each array's first values, or NaN unless they are floats, and its shape.");
}

}  // namespace firstfault::python
