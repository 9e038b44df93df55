// Explains the faults that leave the loss and the weights finite.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "firstfault/rules.h"

namespace firstfault {

// Describes a gradient clip whose norm overflowed.
struct ClipOverflow {
  double norm = 0;               // the true norm of all the gradients
  DType dtype = DType::float32;  // the type that the clip computed it in
  // Each gradient's name and norm, in any order. The few that dominate are named.
  std::vector<std::pair<std::string, double>> tensors;
  bool zeroed = true;  // otherwise the clip left the gradients above its limit
};

// Describes a parameter that stopped learning because its optimizer state is not finite.
struct FrozenParameter {
  std::string parameter;
  std::string state;  // "exp_avg_sq"
  double largest_gradient = 0;
  DType dtype = DType::float32;
};

// Explains the overflow, and names the gradients that dominate the norm.
Message explain_clip(const ClipOverflow& clip);
// Explains the frozen parameter, and says whether its gradient's square overflows.
Message explain_frozen(const FrozenParameter& frozen);

}  // namespace firstfault
