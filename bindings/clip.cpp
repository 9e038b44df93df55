// Binds the steps of the safe clip.
#include "firstfault/clip.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "arrays.h"
#include "unlocked.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

struct BorrowedList {
  explicit BorrowedList(const nb::list& arrays) {
    views.reserve(arrays.size());
    owners.reserve(arrays.size());
    for (const nb::handle array : arrays) {
      Borrowed borrowed = borrow(array);
      views.push_back(borrowed.view);
      owners.push_back(std::move(borrowed.owner));
    }
  }

  std::vector<ArrayView> views;
  std::vector<nb::object> owners;
};

std::vector<Magnitude> norms_of(const nb::list& arrays, double p, unsigned threads) {
  const BorrowedList borrowed(arrays);
  std::vector<Magnitude> norms(borrowed.views.size());
  const UnlockedIfLarge unlocked(borrowed.views);
  p_norms(borrowed.views, p, norms, threads);
  return norms;
}

void scale_all(const nb::list& arrays, Magnitude factor, unsigned threads) {
  const BorrowedList borrowed(arrays);
  const UnlockedIfLarge unlocked(borrowed.views);
  scale(borrowed.views, factor, threads);
}

}  // namespace

void bind_clip(nb::module_& module) {
  nb::class_<Magnitude>(module, "Magnitude")
      .def(nb::init<double, std::int64_t>(), "value"_a, "exponent"_a = 0)
      .def_static("from_powers", &Magnitude::from_powers, "pivot"_a, "sum"_a, "p"_a)
      .def_prop_ro("fraction", &Magnitude::fraction)
      .def_prop_ro("exponent", &Magnitude::exponent)
      .def_prop_ro("finite", &Magnitude::finite)
      .def("__float__", &Magnitude::value);
  module.def("p_norms", norms_of, "arrays"_a, "p"_a, "threads"_a);
  module.def(
      "total_norm", [](const std::vector<Magnitude>& norms, double p) { return total_norm(norms, p); }, "norms"_a,
      "p"_a);
  module.def("clip_factor", clip_factor, "norm"_a, "max_norm"_a);
  module.def("scale", scale_all, "arrays"_a, "factor"_a, "threads"_a);
}

}  // namespace firstfault::python
