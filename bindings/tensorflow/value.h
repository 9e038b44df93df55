// Keeps the values that variables had before a step. A large table is copied once, and then followed row by row.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tensorflow/tensor.h"

namespace firstfault::python::tensorflow {

class TableCopy;

// Holds a variable's value at one time: a tensor, or a table's copy with the rows that were overwritten since.
class Value {
 public:
  explicit Value(Tensor tensor, std::optional<Stats> stats = {}) : tensor_(std::move(tensor)), stats_(stats) {}
  explicit Value(std::shared_ptr<const TableCopy> table) : table_(std::move(table)) {}

  const Tensor& tensor();
  const Stats& stats();
  nb::object to_python();
  // Returns whether a table has had this value ever since, or nothing if its rows cannot tell.
  [[nodiscard]] std::optional<bool> is_unchanged(const TableCopy* table) const;

 private:
  friend TableCopy;

  Tensor tensor_;
  std::optional<Stats> stats_;
  nb::object python_;
  std::shared_ptr<const TableCopy> table_;  // until the tensor is asked for
  std::vector<std::int64_t> old_rows_;      // in the order in which they were overwritten
  std::vector<std::byte> old_values_;
};

// Holds the present values of a variable that is written a few rows at a time. TensorFlow copies such a variable whole
// whenever it is read, so it is only ever asked for the rows that were written.
class TableCopy : public std::enable_shared_from_this<TableCopy> {
 public:
  TableCopy(const ArrayView& values, int dtype, std::vector<std::int64_t> shape);

  // Returns the present values, which later writes do not change.
  std::shared_ptr<Value> keep();
  // Writes rows, which may repeat. Returns the statistics of the values that they replace.
  Stats write(std::span<const std::int64_t> rows, const ArrayView& values);
  [[nodiscard]] std::uint64_t writes() const { return writes_; }

 private:
  friend Value;

  int dtype_;
  std::vector<std::int64_t> shape_;
  std::vector<std::byte> values_;
  std::size_t row_bytes_;
  std::uint64_t writes_ = 0;
  std::vector<std::weak_ptr<Value>> kept_;
  std::vector<std::byte> replaced_;  // by the last write; a member, so that its memory is reused
};

}  // namespace firstfault::python::tensorflow
