#include "jax/forms.h"

#include <algorithm>

namespace firstfault::python::jax {
namespace {

constexpr std::size_t kMostForms = 64;

bool are_equal(nb::handle one, nb::handle other) {
  const int answer = PyObject_RichCompareBool(one.ptr(), other.ptr(), Py_EQ);
  if (answer < 0) throw nb::python_error();
  return answer != 0;
}

}  // namespace

Forms::Forms(nb::handle info) {
  for (const nb::handle at : info.attr("static_argnums")) static_positions_.push_back(nb::cast<Py_ssize_t>(at));
  for (const nb::handle at : info.attr("donate_argnums")) donated_positions_.push_back(nb::cast<Py_ssize_t>(at));
  for (const nb::handle name : info.attr("static_argnames")) static_names_.push_back(nb::borrow(name));
  for (const nb::handle name : info.attr("donate_argnames")) donated_names_.push_back(nb::borrow(name));
}

CallPointer Forms::take_apart(nb::handle function, nb::handle args, nb::handle kwargs) const {
  const nb::object statics = static_positions_.empty() && static_names_.empty() ? no_statics_ : nb::dict();
  const Py_ssize_t count = PyTuple_GET_SIZE(args.ptr());
  for (const Py_ssize_t position : static_positions_) {
    const Py_ssize_t at = position < 0 ? position + count : position;
    if (0 <= at && at < count) statics[nb::int_(at)] = nb::handle(PyTuple_GET_ITEM(args.ptr(), at));
  }
  for (const nb::object& name : static_names_) {
    PyObject* value = kwargs.is_valid() ? PyDict_GetItem(kwargs.ptr(), name.ptr()) : nullptr;
    if (value != nullptr) statics[name] = nb::handle(value);
  }
  return std::make_shared<Call>(nb::borrow(function), args, kwargs, statics);
}

std::vector<std::size_t> Forms::donated_leaves(const Call& call) const {
  std::vector<std::size_t> leaves;
  if (!donates()) return leaves;
  std::size_t next = 0;
  const auto pass = [&](nb::handle argument, bool is_donated) {
    const std::size_t end = next + nb::cast<std::size_t>(argument.attr("num_leaves"));
    for (; next < end; ++next) {
      if (is_donated) leaves.push_back(next);
    }
  };
  const nb::object both = call.structure.attr("children")();
  Py_ssize_t at = 0;
  for (const nb::handle argument : both[0].attr("children")()) {
    pass(argument, std::ranges::count(donated_positions_, at++) > 0);
  }
  const nb::object names = both[1].attr("node_data")()[1];
  at = 0;
  for (const nb::handle argument : both[1].attr("children")()) {
    const nb::object name = names[at++];
    pass(argument, std::ranges::any_of(donated_names_, [&](nb::handle other) { return are_equal(name, other); }));
  }
  return leaves;
}

FormPointer Forms::find(const Call& call) {
  // By position and with a copy of each pointer, as a comparison may let another thread change the list.
  for (std::size_t at = 0; at < forms_.size(); ++at) {
    FormPointer form = forms_[at];
    if (!are_equal(form->statics, call.statics) || !are_equal(form->structure, call.structure)) continue;
    if (at > 0 && at < forms_.size()) std::swap(forms_[at], forms_[at - 1]);
    return form;
  }
  auto form = std::make_shared<Form>();
  form->structure = call.structure;
  form->statics = call.statics;
  form->donated = donated_leaves(call);
  if (forms_.size() >= kMostForms) {
    const FormPointer dropped = std::move(forms_.back());
    forms_.pop_back();
    is_complete_ = false;
  }
  forms_.insert(forms_.begin(), form);
  return form;
}

FormPointer Forms::sole(const Call& call) const {
  if (forms_.size() != 1 || !is_complete_) return nullptr;
  const Step* step = forms_.front()->known_step();
  const bool fits = step != nullptr && step->is_watched && step->replaced_by.size() == call.given.size();
  return fits ? forms_.front() : nullptr;
}

bool Forms::has_changed(nb::handle function, bool has_missed) {
  static const nb::handle cache_size = intern("_cache_size").release();
  const auto size = nb::cast<Py_ssize_t>(call_method(function, cache_size));
  is_complete_ &= size <= compiled_ + (has_missed ? 1 : 0);
  return std::exchange(compiled_, size) != size || has_missed;
}

bool Forms::may_train() const {
  return !is_complete_ || std::ranges::any_of(forms_, [](const FormPointer& form) {
    const Step* step = form->known_step();
    return !form->step.is_valid() || form->is_due || (step != nullptr && step->has_backward && !form->is_refused);
  });
}

void Forms::renew() {
  for (const FormPointer& form : forms_) form->is_due = form->is_refused && form->known_step()->has_backward;
}

void Forms::clear() {
  const std::vector<FormPointer> dropped = std::exchange(forms_, {});
  compiled_ = 0;
}

int Forms::traverse(visitproc visit, void* arg) const {
  for (const FormPointer& form : forms_) {
    Py_VISIT(form->structure.ptr());
    Py_VISIT(form->statics.ptr());
    Py_VISIT(form->step.ptr());
  }
  return 0;
}

}  // namespace firstfault::python::jax
