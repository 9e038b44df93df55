#include "tape/survey.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "arrays.h"
#include "firstfault/scan.h"
#include "tape/tape.h"

using namespace nanobind::literals;

namespace firstfault::python {

Survey survey(const Torch& torch, const std::vector<nb::object>& tensors) {
  constexpr std::int64_t kLarge = 1 << 20;
  Survey result;
  std::vector<ArrayView> views;
  std::vector<std::size_t> positions;
  views.reserve(tensors.size());
  positions.reserve(tensors.size());
  std::int64_t elements = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].is_none()) continue;
    const std::optional<ArrayView> view = view_on_host(tensors[i].ptr());
    if (!view) {
      result.elsewhere.emplace_back(i, tensors[i]);
    } else if (is_float(view->dtype)) {
      views.push_back(*view);
      positions.push_back(i);
      elements += view->count();
    }
  }

  std::vector<double> found(views.size());
  if (elements > kLarge) {
    const unsigned threads = torch.threads();
    const nb::gil_scoped_release released;
    checked_norms(views, found, threads);
  } else {
    checked_norms(views, found);
  }

  result.norms.resize(tensors.size());
  for (std::size_t i = 0; i < found.size(); ++i) {
    result.norms[positions[i]] = found[i];
    if (std::isnan(found[i]) || found[i] > result.largest) result.largest = found[i];
    result.near_overflow = result.near_overflow || found[i] * found[i] > info(views[i].dtype).max;
  }
  return result;
}

Trained trained_in(const Torch& torch, nb::handle groups) {
  static PyObject* const params = PyUnicode_InternFromString("params");
  Trained trained;
  for (const nb::handle group : groups) {
    const nb::object parameters =
        checked(PySequence_Fast(checked(PyObject_GetItem(group.ptr(), params)).ptr(), "params"));
    const std::span listed(PySequence_Fast_ITEMS(parameters.ptr()), PySequence_Fast_GET_SIZE(parameters.ptr()));
    trained.gradients.reserve(trained.gradients.size() + listed.size());
    trained.weights.reserve(trained.gradients.capacity());
    for (PyObject* parameter : listed) {
      const bool has_gradient = !trained.gradients.emplace_back(torch.grad(parameter)).is_none();
      trained.weights.push_back(nb::borrow(has_gradient ? parameter : Py_None));
    }
  }
  return trained;
}

void bind_survey(nb::module_& module) {
  nb::class_<Survey>(module, "Survey")
      .def_rw("norms", &Survey::norms)
      .def_ro("elsewhere", &Survey::elsewhere)
      .def_rw("largest", &Survey::largest)
      .def_rw("near_overflow", &Survey::near_overflow);
  module.def(
      "survey_groups",
      [](nb::handle groups, bool gradients) {
        const Trained trained = trained_in(Tape::context()->torch, groups);
        return survey(Tape::context()->torch, gradients ? trained.gradients : trained.weights);
      },
      "groups"_a, "gradients"_a);
  module.def("survey_tensors", [](nb::handle tensors) {
    std::vector<nb::object> all;
    for (const nb::handle tensor : tensors) all.push_back(nb::borrow(tensor));
    return survey(Torch::shared(), all);
  });
}

}  // namespace firstfault::python
