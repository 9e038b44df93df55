// Keeps what is needed to run a step again: its calls, the tensors from outside, and the variables before it.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "tape/stack.h"
#include "tensorflow/variable.h"

namespace firstfault::python::tensorflow {

using Tensors = std::span<PyObject* const>;

// Describes an eager operation, or a call of a traced function. Tensors are known by their ids.
struct Entry {
  nb::object kind;  // the name of the operation, or the function's graph
  nb::object attrs, scope;
  Stack stack;
  std::size_t first_id, inputs, outputs;  // among the tape's `ids`
};

// Describes a tensor that a gradient was taken of, and the variables that it was taken for.
struct Loss {
  std::optional<std::int64_t> tensor;
  double value = std::numeric_limits<double>::quiet_NaN();  // NaN if it is bad, or not one number
  bool is_bad = false;
  std::shared_ptr<const std::vector<VariableRef>> sources;
};

// Holds what a step has done with one variable.
struct Use {
  VariableRef variable;
  std::shared_ptr<Value> before{};
  std::optional<Stats> after{};     // of a float that was written
  std::optional<Stats> replaced{};  // if `after` describes only some rows, the same rows before
  std::optional<double> count{};    // of an optimizer's counter that was written
  bool is_written = false, is_source = false;
};

// Lists the entries of one step. It holds no tensor that one of them made.
class Tape {
 public:
  explicit Tape(std::int64_t updates_before) : number(updates_before) {}

  // Appends an entry, and keeps those of its inputs that no entry made, or what `own` makes of them if it is not null.
  void add(nb::handle kind, Tensors inputs, nb::handle attrs, Tensors outputs, nb::handle scope, Stack stack,
           nb::handle own);
  [[nodiscard]] bool is_from_outside(std::int64_t id) const;

  Use& use(const VariableRef& variable);
  [[nodiscard]] Use* find(const Variable* variable) const;
  [[nodiscard]] bool has_kept(const Variable* variable) const;
  // Keeps the present values of those of the variables that it has none for.
  void keep(std::span<const VariableRef> variables);
  void add_sources(std::span<const VariableRef> variables);
  // Adds the updates that an optimizer's counter has made since it was last read.
  void count_updates(const VariableRef& counter, double now);
  // Starts the count towards the tape's limits afresh, as training is still going on.
  void note_progress();

  [[nodiscard]] bool has_bad_loss() const;
  // Returns whether a step with a guard in it has left the weights as they were.
  [[nodiscard]] bool changed_nothing() const;
  // Returns the keys of the variables that moved just as they would for gradients of 0: they were only scaled.
  [[nodiscard]] std::vector<std::int64_t> standing_still() const;

 private:
  std::pmr::monotonic_buffer_resource memory_{8 << 10};
  std::pmr::unordered_map<std::int64_t, bool> is_outside_{&memory_};
  std::pmr::unordered_map<const Variable*, Use> by_variable_{&memory_};

 public:
  std::int64_t number;  // of the updates before it
  nb::object notes;
  std::vector<Entry> entries;
  std::vector<std::int64_t> ids;
  std::vector<std::pair<std::int64_t, nb::object>> outside;
  std::int64_t held = 0;  // the values in those
  std::vector<Use*> uses;
  std::vector<VariableRef> sources;  // in the order in which their gradients were asked for
  std::vector<Loss> losses;
  nb::object function = nb::none();  // the last that was called
  std::int64_t updates = 0;          // as the optimizers count them
  std::size_t entries_at_progress = 0;
  std::int64_t held_at_progress = 0;
  bool has_update = false, has_counter = false, has_loss_scale = false;
  bool has_norm = false, is_guarded = false;  // true of one of its functions
  bool overflowed = false;                    // a norm has come out infinite since a backward pass
  nb::list suspects;                          // symptoms that wait for the next write to a parameter
  nb::object dropped_at = nb::none();         // under skip, the user's line whose writes are being undone
};

}  // namespace firstfault::python::tensorflow
