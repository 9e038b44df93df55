// Combines a column of values into one.
#pragma once

#include <span>
#include <vector>

#include "aggregate/table.h"

namespace firstfault::aggregation {

// Computes a weighted mean, a trimmed mean or a median, a block at a time.
class Rule {
 public:
  // Makes a weighted mean. The weights are finite and not negative, and one at least is positive.
  static Rule mean(std::span<const double> weights);
  // Makes the mean of what is left without the `cut` least and the `cut` greatest.
  static Rule trimmed(std::size_t rows, std::size_t cut);
  static Rule median(std::size_t rows) { return trimmed(rows, (rows - 1) / 2); }

  // Leaves a block of floats' result in `scratch.values`, and adds its rough gaps to `ring` if there is one.
  void apply(const Block& block, double* ring = nullptr, const std::byte* result = nullptr) const;
  // Writes the result of a block of any type, and returns whether it is finite.
  bool write(const Block& block, const ArrayView& result, double* ring = nullptr) const;

 private:
  void write_integers(const Block& block, std::byte* to) const;

  std::vector<std::size_t> members_;  // the rows that count: a share of 0 would turn a mask's -inf into NaN
  std::vector<double> shares_;
  double total_ = 0;
  std::vector<std::int64_t> whole_shares_;
  std::int64_t whole_total_ = 0;
  std::size_t cut_ = 0;
  std::vector<Comparator> network_;
};

// Adds to `ring` the rough gap between each row of floats and the one before it.
void measure_ring(const Block& block, double* ring);

}  // namespace firstfault::aggregation
