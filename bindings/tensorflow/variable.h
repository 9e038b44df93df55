// Reads the program's variables before and after they are written, and remembers a value while it stays true.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tensorflow/tensor.h"
#include "tensorflow/value.h"

namespace firstfault::python::tensorflow {

// Describes a variable. It holds neither the variable nor its handle, so what the program deletes is freed.
struct Variable {
  // Drops what is known of its values, as something may be writing it unseen.
  void forget() {
    begin_write();
    copy.reset();
    row_writes = 0;
  }

  void begin_write() {
    latest.reset();
    ++version;
  }

  [[nodiscard]] bool is_unusual(const Stats& stats) const { return stats.bad() || (squares && stats.min < 0); }

  std::int64_t key = 0;  // the id of its handle
  nb::object handle;     // a weak reference
  int dtype = 0;
  int device = 0;                         // the first CPU is 0
  std::vector<std::int64_t> table_shape;  // empty unless it is on the host, and large enough to follow by rows
  bool is_scalar = false, is_float = false, is_counter = false, is_loss_scale = false, squares = false,
       is_parameter = false;

  bool is_table = false;            // it has a `table_shape`, and eager code has read or written it by rows
  std::shared_ptr<Value> latest;    // its present value, if that is known
  std::shared_ptr<TableCopy> copy;  // the same, for a table. Nothing in it is unusual
  std::uint64_t version = 0;        // tells whether another thread has begun a write meanwhile
  std::uint64_t row_writes = 0;     // in a row, with no other write between
};

// Refers to a variable, and keeps alive the Python object that it is part of.
class VariableRef {
 public:
  VariableRef() = default;
  explicit VariableRef(nb::handle owner) : owner_(nb::borrow(owner)), variable_(nb::cast<Variable*>(owner)) {}

  explicit operator bool() const { return variable_ != nullptr; }
  Variable* operator->() const { return variable_; }
  [[nodiscard]] Variable* get() const { return variable_; }
  [[nodiscard]] const nb::object& owner() const { return owner_; }

 private:
  nb::object owner_;
  Variable* variable_ = nullptr;
};

using Rows = std::vector<std::int64_t>;

// Describes a write to a variable. `measure` fills in the last three.
struct Write {
  VariableRef variable;
  std::uint64_t version = 0;
  std::optional<Rows> rows{};  // if no others were written

  std::shared_ptr<Value> value{};   // if it was read whole
  std::optional<Stats> stats{};     // of the floats that were read
  std::optional<Stats> replaced{};  // if only the rows were read, of what they held before
};

// Returns the rows of a table that these tensors of indices may name, or nothing if they are too many or unreadable.
std::optional<Rows> rows_in(const Variable& table, nb::handle tensors);

// Returns the present values of variables, with null for one that the program has deleted. What is not known is read.
std::vector<std::shared_ptr<Value>> values_of(std::span<Variable* const> variables);

enum class Reading : std::uint8_t {
  tables,   // only keep the copies of tables true: another integration makes the checks
  checked,  // also read floats and counters
  all,      // read everything, and remember it for the next step
};

// Reads and scans what has just been written.
void measure(std::span<Write> writes, Reading reading);

}  // namespace firstfault::python::tensorflow
