#include "tape/survey.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "arrays.h"
#include "firstfault/scan.h"
#include "tape/values.h"
#include "tape/written.h"

using namespace nanobind::literals;

namespace firstfault::python {

void Survey::set(std::size_t position, double norm, DType dtype) {
  norms[position] = norm;
  if (std::isnan(norm) || norm > largest) largest = norm;
  near_overflow = near_overflow || norm * norm > info(dtype).max;
}

Survey survey(const Torch& torch, std::span<const nb::object> tensors) {
  constexpr std::int64_t kLarge = 1 << 20;
  Survey result;
  result.norms.resize(tensors.size());
  // Small tensors are read as they come. The others are read together, and on several threads if that pays.
  std::vector<ArrayView> views;
  std::vector<std::size_t> positions;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].is_none()) continue;
    std::optional<ArrayView> view = view_sparse_values(tensors[i].ptr());
    if (view) result.sparse.push_back(i);
    if (!view) view = view_on_host(tensors[i].ptr());
    if (!view) result.elsewhere.emplace_back(i, tensors[i]);
    if (!view || !is_float(view->dtype)) continue;
    const std::int64_t count = view->count();
    result.values += count;
    if (count <= kLarge / 16) {
      result.set(i, norm_of(*view), view->dtype);
    } else {
      views.push_back(*view);
      positions.push_back(i);
    }
  }
  if (views.empty()) return result;

  std::vector<double> found(views.size());
  if (result.values > kLarge) {
    const unsigned threads = torch.threads();
    const nb::gil_scoped_release released;
    checked_norms(views, found, threads);
  } else {
    checked_norms(views, found);
  }
  for (std::size_t i = 0; i < found.size(); ++i) result.set(positions[i], found[i], views[i].dtype);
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

Survey WeightNorms::measure(const Torch& torch, Trained trained, std::span<const std::size_t> sparse) {
  struct Found {
    std::size_t position;
    double norm;
    DType dtype;
  };
  std::vector<Found> found;
  owned_ = 0;
  tables_.resize(sparse.empty() && tables_.empty() ? 0 : trained.weights.size());
  for (const std::size_t i : sparse) {
    const std::optional<ArrayView> view = view_on_host(trained.weights[i].ptr());
    if (!view || !is_float(view->dtype) || view->count() <= TrackedTensor::kSmall || memory_of(*view).empty()) continue;
    if (!tables_[i]) tables_[i] = std::make_shared<Table>();
    const std::shared_ptr<Table> table = tables_[i];
    WrittenBlocks& written = table->tracked.written;
    if (table->tracked.follow(trained.weights[i].ptr(), *view) == TrackedTensor::Change::unseen) written.add_all();
    // A fused kernel may have taken the step through a pointer.
    if (written.none()) written.add(part_under(*view, trained.gradients[i].ptr()));
    table->norms.update(written, view->dtype, written.all() ? torch.threads() : 1);
    found.push_back({i, table->norms.norm(), view->dtype});
    owned_ += view->count();
    read_ += table->norms.read();
    trained.weights[i] = nb::none();
  }
  Survey result = survey(torch, trained.weights);
  for (const Found& table : found) result.set(table.position, table.norm, table.dtype);
  owned_ += result.values;
  read_ += result.values;
  return result;
}

bool WeightNorms::is_state_due(std::int64_t steps) const {
  constexpr std::int64_t kLeastReads = 8;
  return steps % kStatePeriod == 1 && (!is_state_read_ || read_ >= kLeastReads * owned_);
}

void WeightNorms::state_checked() {
  read_ = 0;
  if (!std::exchange(is_state_read_, true)) return;
  for (const std::shared_ptr<Table>& table : tables_) {
    if (table) table->tracked.written.add_all();
  }
}

void bind_survey(nb::module_& module) {
  nb::class_<Survey>(module, "Survey")
      .def_rw("norms", &Survey::norms)
      .def_ro("elsewhere", &Survey::elsewhere)
      .def_rw("largest", &Survey::largest)
      .def_rw("near_overflow", &Survey::near_overflow);
  nb::class_<WeightNorms>(module, "WeightNorms")
      .def(nb::init<>())
      .def(
          "measure",
          [](WeightNorms& self, nb::handle groups) {
            Trained trained = trained_in(Torch::shared(), groups);
            std::vector<std::size_t> sparse;
            for (std::size_t i = 0; i < trained.gradients.size(); ++i) {
              if (view_sparse_values(trained.gradients[i].ptr())) sparse.push_back(i);
            }
            return self.measure(Torch::shared(), std::move(trained), sparse);
          },
          "groups"_a)
      .def("is_state_due", &WeightNorms::is_state_due, "steps"_a)
      .def("state_checked", &WeightNorms::state_checked);
  module.def(
      "survey_gradients",
      [](nb::handle groups) { return survey(Torch::shared(), trained_in(Torch::shared(), groups).gradients); },
      "groups"_a);
  module.def("survey_tensors", [](nb::handle tensors) {
    std::vector<nb::object> all;
    for (const nb::handle tensor : tensors) all.push_back(nb::borrow(tensor));
    return survey(Torch::shared(), all);
  });
}

}  // namespace firstfault::python
