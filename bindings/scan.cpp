// Binds the scan, and the choice of instruction set.
#include "firstfault/scan.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <string>

#include "arrays.h"
#include "firstfault/isa.h"
#include "unlocked.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

Stats scan_view(const ArrayView& view, unsigned threads) {
  const UnlockedIfLarge unlocked({&view, 1});
  return scan(view, threads);
}

Stats scan_buffer(nb::handle source, std::string_view dtype_name, unsigned threads) {
  const auto dtype = dtype_named(dtype_name);
  if (!dtype) throw nb::value_error(("unknown element type: " + std::string(dtype_name)).c_str());
  const nb::object owner = nb::steal(PyMemoryView_FromObject(source.ptr()));
  if (!owner.is_valid()) throw nb::python_error();
  const Py_buffer* buffer = PyMemoryView_GET_BUFFER(owner.ptr());
  const auto size = static_cast<Py_ssize_t>(info(*dtype).size);
  if (PyBuffer_IsContiguous(buffer, 'C') == 0) throw nb::value_error("the buffer is not contiguous");
  if (buffer->len % size != 0) throw nb::value_error("the buffer does not hold a whole number of values");
  return scan_view(ArrayView::flat(buffer->buf, *dtype, buffer->len / size), threads);
}

std::optional<std::int64_t> first_bad(const Stats& stats) {
  return stats.first_bad < 0 ? std::nullopt : std::optional(stats.first_bad);
}

void bind_stats(nb::module_& module) {
  nb::class_<Stats>(module, "Stats", "What one pass over an array found. `min`, `max` and `norm` cover finite values.")
      .def(
          "__init__",
          [](Stats* self, std::int64_t count, std::int64_t nan, std::int64_t inf, std::int64_t negative_inf,
             std::optional<std::int64_t> first, double min, double max,
             double norm) { new (self) Stats{count, nan, inf, negative_inf, first.value_or(-1), min, max, norm}; },
          "count"_a = 0, "nan"_a = 0, "inf"_a = 0, "negative_inf"_a = 0, "first_bad"_a = nb::none(),
          "min"_a = Stats().min, "max"_a = Stats().max, "norm"_a = 0.0)
      .def_ro("count", &Stats::count)
      .def_ro("nan", &Stats::nan)
      .def_ro("inf", &Stats::inf)
      .def_ro("negative_inf", &Stats::negative_inf)
      .def_prop_ro("first_bad", first_bad)
      .def_ro("min", &Stats::min)
      .def_ro("max", &Stats::max)
      .def_ro("norm", &Stats::norm)
      .def_prop_ro("bad", &Stats::bad)
      .def("merged", &Stats::merged, "later"_a, "The statistics of this array followed by another.")
      .def("__reduce__",
           [](const Stats& s) {
             return nb::make_tuple(nb::type<Stats>(), nb::make_tuple(s.count, s.nan, s.inf, s.negative_inf,
                                                                     first_bad(s), s.min, s.max, s.norm));
           })
      .def("__repr__", [](const Stats& s) {
        return nb::str("Stats(count={}, nan={}, inf={}, negative_inf={}, first_bad={}, min={}, max={}, norm={})")
            .format(s.count, s.nan, s.inf, s.negative_inf, first_bad(s), s.min, s.max, s.norm);
      });
}

}  // namespace

void bind_scan(nb::module_& module) {
  bind_stats(module);
  module.def(
      "scan", [](nb::handle array, unsigned threads) { return scan_view(borrow(array).view, threads); },
      "array"_a.none(), "threads"_a = 1);
  module.def("scan_buffer", scan_buffer, "buffer"_a, "dtype_name"_a, "threads"_a = 1);
  module.def("is_viewable", [](nb::handle tensor) { return view_tensor(tensor.ptr()).has_value(); }, "tensor"_a.none());
  module.def("is_on_host", [](nb::handle tensor) { return view_on_host(tensor.ptr()).has_value(); }, "tensor"_a.none());
  module.def("device_path_forced", [] { return device_path_forced; });
  module.def("force_device_path", [](bool forced) { device_path_forced = forced; }, "forced"_a);
  module.def("force_tensor_fallback", force_tensor_fallback, "forced"_a);
  module.def("active_isa", [] { return name_of(active_isa()); });
  module.def("force_isa", force_isa, "name"_a);
  module.def("supported_isas", [] {
    std::vector<std::string_view> names;
    for (const Isa isa : supported_isas()) names.push_back(name_of(isa));
    return names;
  });
}

}  // namespace firstfault::python
