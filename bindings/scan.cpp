#include "firstfault/scan.h"

#include <nanobind/nanobind.h>

namespace nb = nanobind;

namespace firstfault::python {

void bind_scan(nb::module_& module) {
  nb::class_<Stats>(module, "Stats")
      .def_ro("count", &Stats::count)
      .def_ro("nan", &Stats::nan)
      .def_ro("inf", &Stats::inf);
}

}  // namespace firstfault::python
