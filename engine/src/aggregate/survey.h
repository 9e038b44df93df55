// Finds suspect updates during the first pass over a round, from the gap between each update and the one before it. A
// NaN or an Inf spoils both gaps of its update, and an update that is far from the others makes one gap much the
// longest.
#pragma once

#include <cmath>
#include <vector>

#include "aggregate/rule.h"

namespace firstfault::aggregation {

// Collects those gaps, by tensor and row.
class Survey {
 public:
  explicit Survey(const Table& table)
      : rows_(table.rows()), by_piece_(table.pieces().size() * rows_), by_tensor_(table.tensors() * rows_) {}

  double* ring(const Block& block) { return &by_piece_[block.piece * rows_]; }
  void measure(const Block& block) {
    if (is_float(block.dtype)) measure_ring(block, ring(block));
  }
  void finish(const Table& table) {
    for (std::size_t i = 0; i < by_piece_.size(); ++i) {
      by_tensor_[table.pieces()[i / rows_].tensor * rows_ + i % rows_] += by_piece_[i];
    }
  }

  [[nodiscard]] double gap(std::size_t tensor, std::size_t row) const { return by_tensor_[tensor * rows_ + row]; }
  // Returns false only if the array is finite.
  [[nodiscard]] bool suspect(std::size_t tensor, std::size_t row) const {
    return !std::isfinite(gap(tensor, row)) && !std::isfinite(gap(tensor, (row + 1) % rows_));
  }

 private:
  std::size_t rows_;
  std::vector<double> by_piece_, by_tensor_;
};

}  // namespace firstfault::aggregation
