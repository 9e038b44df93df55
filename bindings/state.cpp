// Binds the check of stored state.
#include "firstfault/state.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "message.h"

namespace nb = nanobind;

namespace firstfault::python {
namespace {

Before before_named(std::string_view name) {
  if (name == "unknown") return Before::unknown;
  if (name == "finite") return Before::finite;
  if (name == "infinite") return Before::infinite;
  throw nb::value_error("before must be 'unknown', 'finite' or 'infinite'");
}

}  // namespace

void bind_state(nb::module_& module) {
  module.def(
      "check_state",
      [](std::string_view name, const Stats& stats, std::string_view before) {
        return check_state(name, stats, before_named(before));
      },
      nb::arg("name"), nb::arg("stats"), nb::arg("before") = "unknown");
}

}  // namespace firstfault::python
