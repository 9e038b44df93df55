// Causes and fixes for the faults that leave the loss and the weights finite.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "firstfault/rules.h"

namespace firstfault {

struct ClipOverflow {
  double norm = 0;               // the true norm of all the gradients
  DType dtype = DType::float32;  // the type that the clip computed it in
  // Each gradient's name and norm, in any order. The few that dominate are named.
  std::vector<std::pair<std::string, double>> tensors;
  bool zeroed = true;  // otherwise the clip left the gradients above its limit
};

struct FrozenParameter {
  std::string parameter;
  std::string state;  // "exp_avg_sq"
  double largest_gradient = 0;
  DType dtype = DType::float32;
};

Explanation explain_clip(const ClipOverflow& clip);
Explanation explain_frozen(const FrozenParameter& frozen);
// A loss scaler has skipped `count` steps in a row. `gradient` explains the bad gradient, if its origin was found.
Explanation explain_skipping(std::int64_t count, double scale, const std::optional<Explanation>& gradient);

}  // namespace firstfault
