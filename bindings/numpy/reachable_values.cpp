// Finds the arrays and numbers inside any object of the program's, found without running any of its code.
#include <nanobind/nanobind.h>
// After Python.h. Python 3.10 declares frames only here.
#include <frameobject.h>

#include <cmath>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "arrays.h"
#include "firstfault/scan.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

constexpr std::size_t kMostObjects = 8192;
constexpr std::size_t kMostLooks = 1 << 16;
constexpr std::int64_t kLargestScanned = 1 << 26;

bool descends_from(PyObject* object, std::string_view name) {
  for (const PyTypeObject* type = Py_TYPE(object); type != nullptr; type = type->tp_base) {
    if (type->tp_name == name) return true;
  }
  return false;
}

bool is_value(PyObject* object) {
  if (PyFloat_Check(object)) return true;
  const std::string_view type = Py_TYPE(object)->tp_name;
  return type == "numpy.float32" || type == "numpy.float16" || descends_from(object, "numpy.ndarray") ||
         is_tensor(object);
}

// Returns whether the walk must stop at an object, as everything in the process can be reached through it.
bool is_barrier(PyObject* object) {
  return PyType_Check(object) || PyModule_Check(object) || PyFunction_Check(object) || PyFrame_Check(object) ||
         PyCode_Check(object) || PyExceptionInstance_Check(object);
}

class Walk {
 public:
  explicit Walk(nb::handle root) {
    meet(root.ptr());
    for (std::size_t next = 0; next < holders_.size() && !full(); ++next) {
      PyObject* holder = holders_[next].ptr();
      const auto visit = [](PyObject* object, void* walk) { return static_cast<Walk*>(walk)->meet(object); };
      Py_TYPE(holder)->tp_traverse(holder, visit, this);
    }
  }

  std::vector<nb::object> values;

 private:
  [[nodiscard]] bool full() const { return looks_ > kMostLooks || seen_.size() > kMostObjects; }

  int meet(PyObject* object) {
    ++looks_;
    const bool plain = PyLong_Check(object) || PyUnicode_Check(object) ||
                       (PyFloat_Check(object) && std::isfinite(PyFloat_AS_DOUBLE(object)));
    if (plain || is_barrier(object) || !seen_.insert(object).second) return full() ? 1 : 0;
    if (is_value(object)) {
      values.push_back(nb::borrow(object));
    } else if (PyObject_IS_GC(object) != 0 && Py_TYPE(object)->tp_traverse != nullptr) {
      holders_.push_back(nb::borrow(object));
    }
    return full() ? 1 : 0;
  }

  std::vector<nb::object> holders_;
  std::unordered_set<PyObject*> seen_;
  std::size_t looks_ = 0;
};

Stats stats_of(nb::handle value) {
  if (PyFloat_Check(value.ptr())) {
    const double number = PyFloat_AS_DOUBLE(value.ptr());
    return scan(ArrayView::flat(&number, DType::float64, 1));
  }
  // A mapped file would be read from its disk, and a masked array hides what it holds.
  if (descends_from(value.ptr(), "memmap") || descends_from(value.ptr(), "MaskedArray")) return {};
  const std::optional<Borrowed> array = try_borrow(value);
  return array && is_float(array->view.dtype) && array->view.count() <= kLargestScanned ? scan(array->view) : Stats{};
}

}  // namespace

void bind_reachable_values(nb::module_& module) {
  module.def(
      "values_in",
      [](nb::handle object) {
        nb::list found;
        for (const nb::object& value : Walk(object).values) found.append(value);
        return found;
      },
      "object"_a.none());
  module.def(
      "bad_values_in",
      [](nb::handle object) {
        nb::list found;
        for (const nb::object& value : Walk(object).values) {
          if (const Stats stats = stats_of(value); stats.bad()) found.append(nb::make_tuple(value, stats));
        }
        return found;
      },
      "object"_a.none(), nb::sig("def bad_values_in(object: object) -> list[tuple[Any, Stats]]"));
}

}  // namespace firstfault::python
