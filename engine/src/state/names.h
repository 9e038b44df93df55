// Reads from a tensor's name which values it may hold.
#pragma once

#include <cstdint>
#include <string_view>

namespace firstfault::state {

enum class Purpose : std::uint8_t {
  unknown,
  learned,     // weights, statistics and optimizer state, where no infinity is ever written on purpose
  bias,        // learned, but -inf is the usual way to forbid an output
  log_domain,  // log-probabilities and transition scores, in which -inf means zero
  mask,
  bound,        // limits and best-so-far values, which start at an infinity
  running_min,  // a quantization observer's, which a reset sets to +inf
  running_max,
};

// Guesses from its name what a tensor is for.
Purpose purpose_of(std::string_view name);

// Returns whether a tensor is measured or counted, and not learned.
bool is_statistic(std::string_view name);

}  // namespace firstfault::state
