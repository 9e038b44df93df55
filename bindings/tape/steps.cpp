// Runs an optimizer's step. The ordinary one, with finite values and nothing under suspicion, runs no Python of ours.
#include <cmath>

#include "arrays.h"
#include "history.h"
#include "tape/survey.h"
#include "tape/tape.h"

namespace firstfault::python {
namespace {

bool is_ordinary(const Survey& found) { return found.elsewhere.empty() && !std::isnan(found.largest); }

double learning_rate(nb::handle groups) {
  static PyObject* const key = PyUnicode_InternFromString("lr");
  PyObject* group =
      PyList_Check(groups.ptr()) && PyList_GET_SIZE(groups.ptr()) > 0 ? PyList_GET_ITEM(groups.ptr(), 0) : nullptr;
  PyObject* rate = group != nullptr && PyDict_Check(group) ? PyDict_GetItem(group, key) : nullptr;
  if (rate == nullptr) return Observation::kUnknown;
  if (PyFloat_Check(rate)) return PyFloat_AS_DOUBLE(rate);
  if (PyLong_Check(rate)) return nb::cast<double>(nb::handle(rate));
  const std::optional<ArrayView> view = view_on_host(rate);
  return view && view->count() == 1 ? view->at(0) : Observation::kUnknown;
}

}  // namespace

bool Tape::remember_step(StepHistory& history, std::span<const double> norms, nb::handle groups) {
  // A run that blows up shows it in the gradients as they were before the clip.
  if (unclipped_norms.size() == norms.size()) norms = unclipped_norms;
  const Observation seen{context_.steps, scaled ? Observation::kUnknown : loss_, learning_rate(groups), input_scale_,
                         input_shape_};
  return history.add(seen, norms);
}

// Returns the weights to check afterwards. Nothing if this step is one for the hooks.
std::optional<std::vector<nb::object>> Tape::begin_ordinary_step(PyObject* optimizer) {
  static PyObject* const param_groups = PyUnicode_InternFromString("param_groups");
  const nb::object known = context_.histories.get(optimizer);
  if (alert || !context_.calm || !known.is_valid()) return std::nullopt;
  auto& history = *nb::inst_ptr<StepHistory>(known);
  if (history.steps % kStatePeriod == 0) return std::nullopt;
  const nb::object groups = checked(PyObject_GetAttr(optimizer, param_groups));
  Trained trained = trained_in(context_.torch, groups);
  const Survey found = survey(context_.torch, trained.gradients);
  if (!is_ordinary(found) || found.near_overflow || found.norms.size() != history.parameters) return std::nullopt;
  if (found.largest == 0 && gradients_written) return std::nullopt;  // a clip may have wiped them
  if (remember_step(history, found.norms, groups)) hooks.attr("blowing_up")(nb::handle(optimizer));
  return std::move(trained.weights);
}

nb::object Tape::step(nb::handle run, const nb::tuple& args, const nb::dict& kwargs) {
  const nb::object keep_alive = nb::find(this);
  const nb::object listener = hooks;
  PyObject* optimizer = PyTuple_GET_ITEM(args.ptr(), 0);
  const auto ours = [&](const auto& body) {
    if (!safely(body)) throw nb::python_error();
  };
  const auto take_step = [&] {
    std::optional<std::vector<nb::object>> weights;
    const bool has_closure = args.size() > 1 && (args.size() > 2 || !args[1].is_none());
    if (!has_closure && kwargs.empty() && !fused_scaling) ours([&] { weights = begin_ordinary_step(optimizer); });
    if (!weights) return listener.attr("step")(run, args, kwargs);
    nb::object result = checked(PyObject_Call(run.ptr(), args.ptr(), nullptr));
    ours([&] {
      const Survey found = survey(context_.torch, *weights);
      if (!is_ordinary(found)) return void(listener.attr("after_step")(nb::handle(optimizer)));
      if (const nb::object known = context_.histories.get(optimizer))
        nb::inst_ptr<StepHistory>(known)->weigh(found.norms);
      updated(true);
    });
    return result;
  };

  ours([&] { pause(); });
  manual_update_ = false;
  context_.optimizer_stepped = true;
  const bool was_stepping = std::exchange(stepping, true);
  const auto leave = [&] {
    stepping = was_stepping;
    ours([&] { resume(); });
  };
  nb::object result;
  try {
    result = take_step();
  } catch (...) {
    leave();
    throw;
  }
  leave();
  return result;
}

}  // namespace firstfault::python
