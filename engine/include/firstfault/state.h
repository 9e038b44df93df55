// The rules of stored state: when a weight, a buffer or an optimizer's tensor is invalid, and when it only looks odd.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "firstfault/rules.h"
#include "firstfault/scan.h"

namespace firstfault {

enum class Role : std::uint8_t { ordinary, variance, second_moment };

// What the same tensor held when it was last seen valid.
enum class Before : std::uint8_t { unknown, finite, infinite };

// From a PyTorch, Keras, Flax or Optax name, whose parts are joined by dots, slashes or brackets. Words that a model
// could also use (`sum`, `nu`, `velocity`) count only under their optimizer: "optimizer.fc.weight.sum",
// "opt_state[0].nu['fc']", "adam/fc_kernel_velocity".
Role role_of(std::string_view name);

// Nothing when the tensor is healthy, or may well be.
std::optional<Explanation> check_state(std::string_view name, const Stats& stats, Before before = Before::unknown);

}  // namespace firstfault
