// Remembers the ways in which a jitted function has been called, and which of them train.
#pragma once

#include "jax/call.h"

namespace firstfault::python::jax {

// Describes the calls that have one structure of arguments and the same static ones. Their shapes may differ.
struct Form {
  nb::object structure, statics;
  nb::object step;  // null until it has been learnt, and None if it is not to be watched
  std::vector<std::size_t> donated;
  std::vector<std::size_t> argument_bytes;  // the most that each has had
  std::size_t result_bytes = 0;             // of those that replace no argument
  bool is_refused = false;                  // its step cannot be watched
  bool is_due = false;                      // Python is to look at its next call all the same

  [[nodiscard]] nb::object step_or_none() const { return step.is_valid() ? step : nb::none(); }
  [[nodiscard]] Step* known_step() const {
    return step.is_valid() && !step.is_none() ? nb::inst_ptr<Step>(step) : nullptr;
  }
};

using FormPointer = std::shared_ptr<Form>;

// Lists one function's forms. Functions that are jitted anew for each call share it.
class Forms {
 public:
  // Takes JAX's `PjitInfo`.
  explicit Forms(nb::handle info);

  [[nodiscard]] CallPointer take_apart(nb::handle function, nb::handle args, nb::handle kwargs) const;
  // Returns the call's form, which is added if it is new.
  FormPointer find(const Call& call);
  // Returns the only form, if JAX has been seen to compile no other. Comparing structures may run the program's code.
  [[nodiscard]] FormPointer sole(const Call& call) const;
  // Returns whether JAX may have compiled the function anew since the last time. `has_missed` is about this call.
  bool has_changed(nb::handle function, bool has_missed);
  // Returns whether a call that JAX has compiled before may have a backward pass.
  [[nodiscard]] bool may_train() const;
  [[nodiscard]] bool donates() const { return !donated_positions_.empty() || !donated_names_.empty(); }
  // Notes that the function has been jitted again, which may be for a whole new training.
  void renew();
  void clear();
  int traverse(visitproc visit, void* arg) const;

 private:
  [[nodiscard]] std::vector<std::size_t> donated_leaves(const Call& call) const;

  std::vector<Py_ssize_t> static_positions_, donated_positions_;
  std::vector<nb::object> static_names_, donated_names_;
  nb::object no_statics_ = nb::dict();
  std::vector<FormPointer> forms_;  // the latest first
  Py_ssize_t compiled_ = 0;         // the size of JAX's cache
  bool is_complete_ = true;         // everything in that cache has one of these forms
};

}  // namespace firstfault::python::jax
