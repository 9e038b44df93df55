// Checks whether anything in a sample of a sweep is not finite, and sums up its shapes and types.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "arrays.h"
#include "firstfault/scan.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

// Not a subclass, such as a masked array, which may hide some of its values.
bool is_numpy(PyObject* object) {
  return std::string_view(Py_TYPE(object)->tp_name).starts_with("numpy.") && PyObject_CheckBuffer(object) != 0;
}

// Knows the types that most samples are made of, and asks `other` about the rest.
struct Search {
  static constexpr std::size_t kDeepest = 32;

  bool nan, inf;
  nb::handle other;
  std::vector<PyObject*> enclosing;

  [[nodiscard]] bool in_array(const ArrayView& view) const {
    if (!is_float(view.dtype)) return false;
    double norm = 0;
    checked_norms({&view, 1}, {&norm, 1});
    if (!std::isnan(norm)) return false;
    const Stats stats = scan(view);
    return (nan && stats.nan > 0) || (inf && stats.inf > 0);
  }

  bool in_container(nb::handle container) {
    if (enclosing.size() == kDeepest || std::ranges::find(enclosing, container.ptr()) != enclosing.end()) return false;
    enclosing.push_back(container.ptr());
    const nb::object items =
        PyDict_Check(container.ptr()) ? nb::borrow<nb::dict>(container).values() : nb::borrow(container);
    for (const nb::handle item : items) {
      if (in(item)) return true;
    }
    enclosing.pop_back();
    return false;
  }

  bool in(nb::handle value) {
    PyObject* object = value.ptr();
    if (PyLong_Check(object) || PyUnicode_Check(object) || PyBytes_Check(object) || value.is_none()) return false;
    if (PyFloat_Check(object)) {
      const double number = PyFloat_AS_DOUBLE(object);
      return (nan && std::isnan(number)) || (inf && std::isinf(number));
    }
    if (PyTuple_Check(object) || PyList_Check(object) || PyDict_Check(object)) return in_container(value);
    if (const auto view = view_tensor(object)) return in_array(*view);
    if (is_numpy(object)) {
      if (const auto borrowed = try_borrow(value)) return in_array(borrowed->view);
    }
    return nb::cast<bool>(other(value));
  }
};

// Hashes the keys, lengths, shapes and types in a sample, and none of its values. It asks `other` about unknown types.
struct LayoutHash {
  static constexpr int kDeepest = 8;

  nb::handle other;
  std::uint64_t hash = 0;

  void mix(std::uint64_t word) { hash = (std::rotl(hash, 23) ^ word) * 0x9E3779B97F4A7C15U; }

  void add_array(const ArrayView& view) {
    mix(static_cast<std::uint64_t>(view.dtype));
    for (int axis = 0; axis < view.rank; ++axis) mix(view.shape[axis]);
  }

  void add(nb::handle value, int depth) {
    PyObject* object = value.ptr();
    // By name, as a class that is first imported in a worker has another address in the next.
    mix(std::hash<std::string_view>{}(Py_TYPE(object)->tp_name));
    if (PyLong_Check(object) || PyFloat_Check(object) || PyUnicode_Check(object) || PyBytes_Check(object)) return;
    if (value.is_none() || depth == kDeepest) return;
    if (PyDict_Check(object)) {
      for (const auto [key, item] : nb::borrow<nb::dict>(value)) {
        mix(nb::hash(key));
        add(item, depth + 1);
      }
    } else if (PyTuple_Check(object) || PyList_Check(object)) {
      mix(nb::len(value));
      for (const nb::handle item : value) add(item, depth + 1);
    } else if (const auto view = view_tensor(object)) {
      add_array(*view);
    } else if (const auto borrowed = is_numpy(object) ? try_borrow(value) : std::nullopt) {
      add_array(borrowed->view);
    } else {
      mix(nb::cast<std::int64_t>(other(value)));
    }
  }
};

}  // namespace

void bind_values(nb::module_& module) {
  module.def(
      "holds_bad_value",
      [](nb::handle sample, bool nan, bool inf, nb::handle other) { return Search{nan, inf, other, {}}.in(sample); },
      "sample"_a.none(), "nan"_a, "inf"_a, "other"_a,
      nb::sig("def holds_bad_value(sample: object, nan: bool, inf: bool, other: Callable[[object], bool]) -> bool"));
  module.def(
      "layout_hash",
      [](nb::handle sample, nb::handle other) {
        LayoutHash layout{other};
        layout.add(sample, 0);
        return layout.hash;
      },
      "sample"_a.none(), "other"_a, nb::sig("def layout_hash(sample: object, other: Callable[[object], int]) -> int"));
}

}  // namespace firstfault::python
