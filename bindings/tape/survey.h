// Measures all gradients or weights in the one pass that every optimizer step makes.
#pragma once

#include <cmath>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "firstfault/partial_scan.h"
#include "tape/torch_api.h"
#include "tape/tracked.h"

namespace firstfault::python {

// Holds the norms of some tensors, and those that the engine could not read.
struct Survey {
  std::vector<double> norms;  // for each tensor: 0 where there is none, NaN where it is not finite
  // What the engine cannot read, with its position: on a device or complex.
  std::vector<std::pair<std::size_t, nb::object>> elsewhere;
  std::vector<std::size_t> sparse;  // the positions of the sparse tensors that it has read
  std::int64_t values = 0;          // that it has read
  double largest = 0;               // of the norms; NaN if any is
  bool near_overflow = false;       // some norm's square is beyond its type

  // Returns whether every tensor was read, and is finite.
  [[nodiscard]] bool is_ordinary() const { return elsewhere.empty() && !std::isnan(largest); }
  void set(std::size_t position, double norm, DType dtype);
};

// Measures the tensors. None stands for no tensor.
Survey survey(const Torch& torch, std::span<const nb::object> tensors);

// Pairs an optimizer's gradients with its weights.
struct Trained {
  std::vector<nb::object> gradients;
  std::vector<nb::object> weights;  // None where there is no gradient, as the optimizer will leave those alone
};

// Collects the gradients and weights of an optimizer's parameter groups.
Trained trained_in(const Torch& torch, nb::handle groups);

// Measures one optimizer's weights after each step. Of a large one with a sparse gradient, it reads what was written.
class WeightNorms {
 public:
  // An optimizer's state can overflow slowly, as a sum, so it is read after every so many steps.
  static constexpr std::int64_t kStatePeriod = 256;

  WeightNorms() = default;
  WeightNorms(const WeightNorms&) = delete;
  WeightNorms& operator=(const WeightNorms&) = delete;

  // `sparse` has the positions of the sparse gradients.
  Survey measure(const Torch& torch, Trained trained, std::span<const std::size_t> sparse);
  // Returns whether to read the state after this step. That waits until the steps have read several times as much.
  [[nodiscard]] bool is_state_due(std::int64_t steps) const;
  // Begins the next period, with a read of the whole weights: some code writes where no call or version shows it.
  void state_checked();

 private:
  struct Table {
    TrackedTensor tracked;
    BlockNorms norms;
  };

  std::vector<std::shared_ptr<Table>> tables_;  // by position
  std::int64_t owned_ = 0;                      // the values of the weights in the last step
  std::int64_t read_ = 0;                       // since the state was
  bool is_state_read_ = false;
};

}  // namespace firstfault::python
