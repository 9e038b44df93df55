// Computes a weighted mean that takes updates one at a time.
#pragma once

#include "firstfault/aggregate.h"

namespace firstfault::aggregation {

// Accumulates the mean without keeping any update.
class RunningMean {
 public:
  // The tensors' `model` arrays must outlive this object. An update is needed only during its own call.
  explicit RunningMean(std::vector<Tensor> tensors, unsigned threads = 1);

  // Adds an update, or returns its problem and changes nothing.
  std::optional<Problem> add(const Update& update);

  [[nodiscard]] bool empty() const { return total_ == 0; }

  // Writes the mean so far, as `aggregate` does, and returns what is wrong with it. Must not be `empty`.
  [[nodiscard]] std::optional<Problem> finish(std::span<const ArrayView> results) const;

 private:
  struct Sums {
    ArrayView form;
    std::vector<double> mean;
    // Integers stay exact as weighted differences from the first update.
    std::vector<std::int64_t> first;
    std::vector<__int128_t> offsets;
  };

  void start(const Update& update);
  double make_room(double weight);

  std::vector<Tensor> tensors_;
  unsigned threads_;
  std::vector<Sums> sums_;
  // Weights are counted in units of 2^exponent_, which grow so that the total stays below 2^62.
  int exponent_ = 0;
  double total_ = 0;
  std::int64_t whole_total_ = 0;
};

}  // namespace firstfault::aggregation
