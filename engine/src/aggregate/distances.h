// Computes squared distances between updates, which neither overflow nor underflow, and leave out infinities.
#pragma once

#include <vector>

#include "aggregate/rule.h"
#include "scan/wide_sum.h"

namespace firstfault::aggregation {

// Returns the base-2 logarithm of the root, in which any two distances can be compared. -inf for 0.
double log_distance(const WideSum& squares);

// Holds for each tensor the squared distance of each row from a centre, and last that of the centre from zero.
using Spread = std::vector<std::vector<WideSum>>;
Spread spread_about(const Table& table, const Rule& centre, const Table::Filter& wanted);

// Weighs the rows of one tensor: half by nearness to its mean, and half by `weights`.
std::vector<double> similarity_weights(std::span<const WideSum> spread, std::span<const double> weights);

// Scores each row by its distances to its nearest neighbours, as the Krum method does.
class Krum {
 public:
  explicit Krum(const Table& table);
  void measure(const Block& block);
  // Returns the rows with the best scores, in ascending order.
  [[nodiscard]] std::vector<std::size_t> select(std::size_t malicious, std::size_t count) const;

 private:
  std::size_t rows_;
  bool has_floats_ = false;
  std::vector<std::vector<WideSum>> pairs_;  // for each group, the lower triangle
};

}  // namespace firstfault::aggregation
