// The pass over all gradients or weights that every optimizer step makes.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "arrays.h"
#include "firstfault/scan.h"
#include "tape/tape.h"

using namespace nanobind::literals;

namespace firstfault::python {
namespace {

struct Survey {
  nb::bytes norms;             // one double for each tensor: 0 where there is none, NaN where it is not finite
  nb::list elsewhere;          // (position, tensor) for what the engine cannot read: on a device, sparse or complex
  double largest = 0;          // of the norms; NaN if any is
  bool near_overflow = false;  // some norm's square is beyond its type
};

Survey survey(const std::vector<nb::object>& tensors, unsigned threads) {
  constexpr std::int64_t kReleaseGilAbove = 1 << 20;
  Survey result;
  std::vector<ArrayView> views;
  std::vector<std::size_t> positions;
  views.reserve(tensors.size());
  positions.reserve(tensors.size());
  std::int64_t elements = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].is_none()) continue;
    const std::optional<ArrayView> view = view_tensor(tensors[i].ptr());
    if (!view) {
      result.elsewhere.append(nb::make_tuple(i, tensors[i]));
    } else if (is_float(view->dtype)) {
      views.push_back(*view);
      positions.push_back(i);
      elements += view->count();
    }
  }

  std::vector<double> found(views.size());
  if (elements > kReleaseGilAbove) {
    const nb::gil_scoped_release released;
    checked_norms(views, found, threads);
  } else {
    checked_norms(views, found);
  }

  std::vector<double> norms(tensors.size());
  for (std::size_t i = 0; i < found.size(); ++i) {
    norms[positions[i]] = found[i];
    if (std::isnan(found[i]) || found[i] > result.largest) result.largest = found[i];
    result.near_overflow = result.near_overflow || found[i] * found[i] > info(views[i].dtype).max;
  }
  result.norms = nb::bytes(norms.data(), norms.size() * sizeof(double));
  return result;
}

// The gradients of the groups' parameters, or the parameters that have one.
Survey survey_groups(nb::handle groups, bool gradients, unsigned threads) {
  static PyObject* const params = PyUnicode_InternFromString("params");
  const Torch& torch = Tape::context()->torch;
  std::vector<nb::object> tensors;
  for (const nb::handle group : groups) {
    for (const nb::handle parameter : checked(PyObject_GetItem(group.ptr(), params))) {
      nb::object gradient = torch.grad(parameter.ptr());
      tensors.push_back(gradients || gradient.is_none() ? std::move(gradient) : nb::borrow(parameter));
    }
  }
  return survey(tensors, threads);
}

}  // namespace

void bind_sentinel(nb::module_& module) {
  nb::class_<Survey>(module, "Survey")
      .def_rw("norms", &Survey::norms)
      .def_ro("elsewhere", &Survey::elsewhere)
      .def_rw("largest", &Survey::largest)
      .def_rw("near_overflow", &Survey::near_overflow);
  module.def("survey_groups", &survey_groups, "groups"_a, "gradients"_a, "threads"_a);
  module.def(
      "survey_tensors",
      [](nb::handle tensors, unsigned threads) {
        std::vector<nb::object> all;
        for (const nb::handle tensor : tensors) all.push_back(nb::borrow(tensor));
        return survey(all, threads);
      },
      "tensors"_a, "threads"_a);
}

}  // namespace firstfault::python
