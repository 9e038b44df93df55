// Runs an optimizer's step and PyTorch's clip. With finite values and nothing under suspicion, no Python of ours runs.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>

#include "arrays.h"
#include "history.h"
#include "tape/survey.h"
#include "tape/tape.h"
#include "tape/values.h"

namespace firstfault::python {
namespace {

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

// Returns the type of the exception that leaves a step from inside its closure.
PyObject* dropped_type() {
  static PyObject* const type = PyErr_NewException("firstfault._native.Dropped", PyExc_BaseException, nullptr);
  return type;
}

}  // namespace

bool Tape::remember_step(StepHistory& history, std::span<const double> norms, nb::handle groups) {
  // A run that blows up shows it in the gradients as they were before the clip.
  if (unclipped_norms.size() == norms.size()) norms = unclipped_norms;
  const Observation seen{context_.steps, scaled ? Observation::kUnknown : loss_, learning_rate(groups), input_scale_,
                         input_shape_};
  return history.add(seen, norms);
}

// Checks one step of an optimizer, and hands it to the integration's `StepChecks` once it is out of the ordinary.
class Step {
 public:
  Step(Tape& tape, nb::handle optimizer)
      : tape_(tape), keep_alive_(nb::find(&tape)), hooks_(tape.hooks), optimizer_(nb::borrow(optimizer)) {}

  nb::object run(nb::handle step, nb::handle args, nb::handle kwargs);
  // Runs a step that is given a closure, in the place of which the optimizer gets `self`.
  nb::object run_with_closure(nb::handle self, nb::handle step, nb::handle closure, nb::handle args, nb::handle kwargs);
  // Calls the closure with the tape on, and checks the gradients that it leaves.
  nb::object evaluate(const nb::args& args, const nb::kwargs& kwargs);
  // Pauses the tape around the step.
  template <class Body>
  nb::object paused(Body body);

 private:
  template <class Body>
  void ours(Body body) {
    if (!tape_.safely(body)) throw nb::python_error();
  }
  template <class... Args>
  bool ask(const char* hook, Args... args) {
    uses_hooks_ = true;
    bool answer = false;
    if (tape_.context_.enabled) ours([&] { answer = steps().attr(hook)(optimizer_, args...).is(Py_True); });
    return answer;
  }
  [[nodiscard]] nb::object steps() const { return hooks_.attr("steps"); }
  [[nodiscard]] bool is_calm() const { return !tape_.alert && tape_.context_.calm && known_.is_valid(); }
  [[nodiscard]] StepHistory& history() const { return *nb::inst_ptr<StepHistory>(PyTuple_GET_ITEM(known_.ptr(), 0)); }
  [[nodiscard]] WeightNorms& weights() const { return *nb::inst_ptr<WeightNorms>(PyTuple_GET_ITEM(known_.ptr(), 1)); }
  [[nodiscard]] nb::object found_inf() const { return nb::getattr(optimizer_, "found_inf", nb::none()); }

  Survey survey_gradients();
  bool passes_before();
  bool passes_trial();
  bool passes_after();
  nb::object finish(nb::handle step, nb::handle args, nb::handle kwargs);

  Tape& tape_;
  nb::object keep_alive_, hooks_, optimizer_;
  nb::object known_;  // the optimizer's (History, WeightNorms), if the hooks have met it
  nb::object groups_, closure_, last_loss_;
  Trained trained_;
  std::vector<std::size_t> sparse_;
  int evaluations_ = 0;
  bool uses_hooks_ = false;
};

template <class Body>
nb::object Step::paused(Body body) {
  ours([&] { tape_.pause(); });
  tape_.manual_update_ = false;
  tape_.context_.optimizer_stepped = true;
  const bool was_stepping = std::exchange(tape_.stepping, true);
  const auto leave = [&] {
    // The optimizer may keep its closure, which must then hold nothing else and only pass the call on.
    optimizer_ = hooks_ = groups_ = last_loss_ = nb::object();
    trained_ = {};
    tape_.stepping = was_stepping;
    ours([&] { tape_.resume(); });
  };
  nb::object result;
  try {
    known_ = tape_.context_.histories.get(optimizer_.ptr());
    if (!is_calm() || history().steps % WeightNorms::kStatePeriod == 0) ours([&] { steps().attr("stop_again")(); });
    result = body();
  } catch (...) {
    leave();
    throw;
  }
  leave();
  return result;
}

nb::object Step::run(nb::handle step, nb::handle args, nb::handle kwargs) {
  if (!passes_before() && !ask("defers")) {
    if (ask("is_turned_off")) return checked(PyObject_Call(step.ptr(), args.ptr(), kwargs.ptr()));
    if (ask("before")) return nb::none();
  }
  return finish(step, args, kwargs);
}

nb::object Step::run_with_closure(nb::handle self, nb::handle step, nb::handle closure, nb::handle args,
                                  nb::handle kwargs) {
  closure_ = nb::borrow(closure);
  nb::list positional(args);
  const nb::object keywords = checked(PyDict_Copy(kwargs.ptr()));
  if (nb::borrow<nb::dict>(keywords).contains("closure")) {
    keywords["closure"] = self;
  } else {
    positional[1] = self;
  }
  try {
    return finish(step, nb::tuple(positional), keywords);
  } catch (const nb::python_error& error) {
    if (!error.matches(dropped_type())) throw;
    return error.value().attr("args")[0];
  }
}

nb::object Step::evaluate(const nb::args& args, const nb::kwargs& kwargs) {
  const auto call = [&] { return nb::steal(PyObject_Call(closure_.ptr(), args.ptr(), kwargs.ptr())); };
  if (!optimizer_.is_valid()) return checked(call().release().ptr());
  trained_ = {};  // the closure frees the last gradients
  if (++evaluations_ > 1) tape_.release_backward_passes();
  ours([&] { tape_.resume(); });
  const nb::object loss = call();
  std::optional<nb::python_error> error;
  if (!loss.is_valid()) error.emplace();
  ours([&] { tape_.pause(); });
  if (error) throw std::move(*error);

  if (evaluations_ > 1) {
    if (!passes_trial()) ask("check_trial", last_loss_);
  } else if (!passes_before() && !ask("defers") && ask("before")) {
    PyErr_SetObject(dropped_type(), nb::make_tuple(loss).ptr());
    throw nb::python_error();
  }
  const std::optional<double> number = number_in(loss.ptr());
  last_loss_ = number ? nb::float_(*number) : is_tensor(loss.ptr()) ? loss.attr("detach")() : loss;
  return loss;
}

Survey Step::survey_gradients() {
  static PyObject* const param_groups = PyUnicode_InternFromString("param_groups");
  groups_ = checked(PyObject_GetAttr(optimizer_.ptr(), param_groups));
  trained_ = trained_in(tape_.context_.torch, groups_);
  Survey found = survey(tape_.context_.torch, trained_.gradients);
  sparse_ = found.sparse;
  // The optimizer may free a gradient as soon as it has used it. Those that are needed afterwards are small.
  for (std::size_t i = 0; i < trained_.gradients.size(); ++i) {
    if (!std::ranges::binary_search(sparse_, i)) trained_.gradients[i] = nb::none();
  }
  return found;
}

// Each of these returns false if the hooks must look for themselves.
bool Step::passes_before() {
  bool passes = false;
  ours([&] {
    if (!is_calm()) return;
    if (tape_.fused_scaling && !found_inf().is_none() && number_in(found_inf().ptr()) != 0) return;
    Survey found = survey_gradients();
    if (!found.is_ordinary() || found.near_overflow || found.norms.size() != history().parameters) return;
    if (found.largest == 0 && tape_.gradients_written) return;  // a clip may have wiped them
    passes = true;
    if (tape_.fused_scaling) std::ranges::fill(found.norms, Observation::kUnknown);  // they may still be scaled
    if (tape_.remember_step(history(), found.norms, groups_)) steps().attr("blowing_up")(optimizer_);
  });
  return passes;
}

bool Step::passes_trial() {
  bool passes = false;
  ours([&] { passes = is_calm() && survey_gradients().is_ordinary(); });
  return passes;
}

bool Step::passes_after() {
  bool passes = false;
  ours([&] {
    if (uses_hooks_ || !groups_.is_valid() || trained_.weights.size() != history().parameters) return;
    const Survey found = weights().measure(tape_.context_.torch, std::move(trained_), sparse_);
    if (!found.is_ordinary() || weights().is_state_due(history().steps)) return;
    passes = true;
    history().weigh(found.norms);
    tape_.updated(true);
  });
  return passes;
}

nb::object Step::finish(nb::handle step, nb::handle args, nb::handle kwargs) {
  nb::object result = nb::steal(PyObject_Call(step.ptr(), args.ptr(), kwargs.ptr()));
  std::optional<nb::python_error> error;
  if (!result.is_valid()) error.emplace();
  if (uses_hooks_) ours([&] { steps().attr("remove_gate")(); });
  if (error) throw std::move(*error);
  if (!passes_after()) ask("after");
  return result;
}

nb::object Tape::step(nb::handle run, const nb::tuple& args, const nb::dict& kwargs) {
  PyObject* closure = kwargs.empty() ? nullptr : PyDict_GetItemString(kwargs.ptr(), "closure");
  if (closure == nullptr && args.size() > 1) closure = PyTuple_GET_ITEM(args.ptr(), 1);
  Step own(*this, PyTuple_GET_ITEM(args.ptr(), 0));
  if (closure == nullptr || PyCallable_Check(closure) == 0)
    return own.paused([&] { return own.run(run, args, kwargs); });
  const nb::object callable = nb::cast(std::move(own));
  Step& step = *nb::inst_ptr<Step>(callable);
  return step.paused([&] { return step.run_with_closure(callable, run, closure, args, kwargs); });
}

nb::object Tape::clip(nb::handle run, const nb::list& parameters, const nb::tuple& args, const nb::dict& kwargs) {
  const nb::object listener = hooks;
  bool is_ordinary = false;
  const bool go_on = safely([&] {
    if (alert || !context_.calm) return;
    std::vector<nb::object> gradients;
    gradients.reserve(parameters.size());
    for (const nb::handle parameter : parameters) {
      if (!is_tensor(parameter.ptr())) return;
      // Ranks vote on sharded parameters, also one whose shards have no gradient.
      if (gradients.emplace_back(context_.torch.grad(parameter.ptr())).is_none() && !view_on_host(parameter.ptr()))
        return;
    }
    Survey found = survey(context_.torch, gradients);
    is_ordinary = found.is_ordinary() && !found.near_overflow;
    if (is_ordinary) unclipped_norms = std::move(found.norms);
  });
  if (!go_on) throw nb::python_error();
  if (!is_ordinary) return listener.attr("clips").attr("clip")(run, parameters, args, kwargs);
  nb::object total = run(parameters, *args, **kwargs);
  if (!std::isfinite(number_in(total.ptr()).value_or(0)) &&
      !safely([&] { listener.attr("clips").attr("suspect")(parameters, unclipped_norms); })) {
    throw nb::python_error();
  }
  return total;
}

void bind_steps(nb::module_& module) {
  nb::class_<Step>(module, "StepClosure", nb::dynamic_attr(), nb::is_weak_referenceable())
      .def("__call__", &Step::evaluate);
}

}  // namespace firstfault::python
