// Tells whether a call's results are ordinary. These checks only clear a call: `checks.py` says what is wrong with one.
#pragma once

#include "jax/call.h"

namespace firstfault::python::jax {

// Reads calls. `substitutes` is a dictionary from the identities of donated arrays to arrays with their values.
class Checker {
 public:
  explicit Checker(nb::handle substitutes) : substitutes_(nb::borrow(substitutes)) {}

  // Returns whether `read` would not have to wait.
  [[nodiscard]] bool is_ready(const Call& call) const;
  // Waits for the call. Returns false if it has failed, or if none of its results is left to wait for.
  [[nodiscard]] bool wait_for(Call& call) const;
  // Reads what no later step would show: the loss, the transient results, and whether the weights have moved.
  [[nodiscard]] bool read(Call& call) const;
  // Scans the lasting results, which also clears every earlier call that this one continues.
  [[nodiscard]] bool scan_lasting(Call& call) const;
  // Samples the arguments that `read` compares, as they are about to be donated.
  [[nodiscard]] bool sample_arguments(Call& call) const;

 private:
  [[nodiscard]] PyObject* witness(const Call& call) const;
  [[nodiscard]] PyObject* value_of(PyObject* array) const;
  [[nodiscard]] bool is_sound(const Call& call, const Slot& slot) const;
  [[nodiscard]] std::optional<Sample> sample_of(PyObject* array) const;
  [[nodiscard]] bool has_moved(const Call& call) const;

  nb::object substitutes_;
};

}  // namespace firstfault::python::jax
