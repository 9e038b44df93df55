// Decides when a weight, a buffer or an optimizer's tensor is invalid, and when it only looks odd.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "firstfault/message.h"
#include "firstfault/scan.h"

namespace firstfault {

enum class Role : std::uint8_t { ordinary, variance, second_moment };

// Says what the same tensor held when it was last seen valid.
enum class Before : std::uint8_t { unknown, finite, infinite };

// Reads a tensor's role from a PyTorch, Keras, Flax or Optax name, whose parts are joined by dots, slashes or brackets.
// Words that a model could also use (`sum`, `nu`, `velocity`) count only under their optimizer:
// "optimizer.fc.weight.sum", "opt_state[0].nu['fc']", "adam/fc_kernel_velocity".
Role role_of(std::string_view name);

// Describes the NaN of a tensor, or else its infinities: "fc.weight holds NaN in 196 of its 3,136 values".
Message describe_bad_values(const std::string& name, const Stats& stats, bool was_finite = false);

// Returns why a stored tensor is invalid, or nothing if it is healthy or may well be.
std::optional<Message> check_state(std::string_view name, const Stats& stats, Before before = Before::unknown);

}  // namespace firstfault
