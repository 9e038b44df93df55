// Measures all gradients or weights in the one pass that every optimizer step makes.
#pragma once

#include <utility>
#include <vector>

#include "tape/torch_api.h"

namespace firstfault::python {

// Holds the norms of some tensors, and those that the engine could not read.
struct Survey {
  std::vector<double> norms;  // for each tensor: 0 where there is none, NaN where it is not finite
  // What the engine cannot read, with its position: on a device, sparse or complex.
  std::vector<std::pair<std::size_t, nb::object>> elsewhere;
  double largest = 0;          // of the norms; NaN if any is
  bool near_overflow = false;  // some norm's square is beyond its type
};

// Measures the tensors. None stands for no tensor.
Survey survey(const Torch& torch, const std::vector<nb::object>& tensors);

// Pairs an optimizer's gradients with its weights.
struct Trained {
  std::vector<nb::object> gradients;
  std::vector<nb::object> weights;  // None where there is no gradient, as the optimizer will leave those alone
};

// Collects the gradients and weights of an optimizer's parameter groups.
Trained trained_in(const Torch& torch, nb::handle groups);

}  // namespace firstfault::python
