#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "firstfault/scan.h"
#include "firstfault/table.h"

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

std::string_view cell_kind(std::string_view cell) {
  constexpr std::array<std::string_view, 5> kNames{"number", "empty", "missing", "non_finite", "text"};
  return kNames.at(static_cast<std::size_t>(classify_cell(cell)));
}

}  // namespace

void bind_files(nb::module_& module) {
  module.def("scan_strided", scan_strided);
  module.def("cell_kind", cell_kind);
  nb::class_<Tally>(module, "Tally")
      .def_ro("count", &Tally::count)
      .def_ro("lines", &Tally::lines)
      .def_ro("row", &Tally::row)
      .def_ro("text", &Tally::text)
      .def_ro("path", &Tally::path);
  nb::class_<Column>(module, "Column")
      .def_ro("name", &Column::name)
      .def_ro("numbers", &Column::numbers)
      .def_ro("quoted_numbers", &Column::quoted_numbers)
      .def_ro("literal", &Column::literal)
      .def_ro("non_finite", &Column::non_finite)
      .def_ro("missing", &Column::missing)
      .def_ro("text", &Column::text)
      .def_ro("listed_numbers", &Column::listed_numbers)
      .def_ro("listed_non_finite", &Column::listed_non_finite)
      .def_ro("listed_missing", &Column::listed_missing);
  nb::class_<Table>(module, "Table")
      .def_ro("rows", &Table::rows)
      .def_ro("items", &Table::items)
      .def_ro("columns", &Table::columns)
      .def_ro("damage", &Table::damage)
      .def_ro("empty_rows", &Table::empty_rows)
      .def_ro("remarks", &Table::remarks);
  nb::class_<TableReader>(module, "TableReader").def("feed", &TableReader::feed).def("finish", &TableReader::finish);
  module.def("csv_reader", csv_reader);
  module.def("json_reader", json_reader);
}

}  // namespace firstfault::python
