// Finds the program's objects of some classes. A process that has imported a few libraries has millions to look at.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <vector>

namespace nb = nanobind;

namespace firstfault::python {

void bind_census(nb::module_& module) {
  module.def("instances_of", [](const nb::args& classes) {
    std::vector<PyTypeObject*> wanted;
    for (const nb::handle each : classes) {
      if (!each.is_type()) throw nb::type_error("instances_of takes classes");
      wanted.push_back(reinterpret_cast<PyTypeObject*>(each.ptr()));
    }
    const auto all = nb::cast<nb::list>(nb::module_::import_("gc").attr("get_objects")());
    nb::list found;
    for (const nb::handle each : all) {
      const auto is_its = [&each](PyTypeObject* type) { return PyObject_TypeCheck(each.ptr(), type) != 0; };
      if (std::ranges::any_of(wanted, is_its)) found.append(each);
    }
    return found;
  });
}

}  // namespace firstfault::python
