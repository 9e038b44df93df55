#include <array>
#include <cstdio>
#include <string>

#include "firstfault/state.h"
#include "state/names.h"

namespace firstfault {
namespace {

using state::Purpose;

// A causal mask covers about half of its matrix; an overflow that reaches this share leaves +inf or NaN too.
constexpr double kLeastMaskedShare = 0.25;

std::string grouped(std::int64_t count) {
  std::string digits = std::to_string(count);
  for (std::size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, 1, ',');
  return digits;
}

std::string share(std::int64_t part, const Stats& stats) {
  if (stats.count == 1) return "its only value";
  if (part == stats.count) return "all " + grouped(part) + " of its values";
  return grouped(part) + " of its " + grouped(stats.count) + " values";
}

bool only_negative(const Stats& stats) { return stats.negative_inf == stats.inf; }

// These are written again while a program runs, so what they held before says nothing.
bool may_turn_infinite(Purpose purpose, const Stats& stats) {
  const bool all = stats.inf == stats.count;
  return (purpose == Purpose::mask && only_negative(stats)) ||
         (purpose == Purpose::running_min && all && stats.negative_inf == 0) ||
         (purpose == Purpose::running_max && all && only_negative(stats));
}

bool looks_deliberate(Purpose purpose, const Stats& stats) {
  switch (purpose) {
    case Purpose::learned: return false;
    case Purpose::bias:
    case Purpose::log_domain: return only_negative(stats);
    case Purpose::mask:
    case Purpose::bound: return true;
    case Purpose::running_min:
    case Purpose::running_max:
    case Purpose::unknown: break;
  }
  if (stats.inf == stats.count) return only_negative(stats) || stats.negative_inf == 0;
  const bool wide = static_cast<double>(stats.inf) >= kLeastMaskedShare * static_cast<double>(stats.count);
  return only_negative(stats) && (stats.min == stats.max || wide);
}

bool infinity_is_invalid(std::string_view name, const Stats& stats, Before before) {
  if (before == Before::infinite) return false;
  const Purpose purpose = state::purpose_of(name);
  if (may_turn_infinite(purpose, stats)) return false;
  return before == Before::finite || !looks_deliberate(purpose, stats);
}

Explanation not_finite(const std::string& name, Role role, const Stats& stats, Before before) {
  const bool nan = stats.nan > 0;
  const std::string value = nan ? "NaN" : only_negative(stats) ? "-Inf" : "Inf";
  const std::string cause = name + (before == Before::finite ? " was finite and now holds " : " holds ") + value +
                            " in " + share(nan ? stats.nan : stats.inf, stats);
  switch (role) {
    case Role::variance:
      return {"FF0603",
              cause + (nan ? ", so the layer gives NaN in evaluation, although training may look healthy."
                           : ", so in evaluation the layer divides by Inf and those channels ignore their input."),
              "Go back to state from before the damage, and scale or remove the batch that reached this layer with "
              "huge or non-finite values."};
    case Role::second_moment:
      return {"FF0603",
              cause + (nan ? ", so the next update writes NaN to the parameter."
                           : ", so every update is divided by Inf and that part of the parameter is frozen."),
              "Reset this optimizer state or go back to an earlier one, and clip gradients so that their squares fit "
              "its type."};
    case Role::ordinary: break;
  }
  return {"FF0603", cause + ".",
          "Go back to state from before the damage, and correct the step, merge or conversion that wrote it."};
}

Explanation negative(const std::string& name, Role role, const Stats& stats) {
  std::array<char, 32> least{};
  std::snprintf(least.data(), least.size(), "%.4g", stats.min);
  const std::string cause = name + " goes down to " + least.data();
  if (role == Role::variance) {
    return {"FF0604", cause + ", but a variance cannot be negative: in evaluation its square root is NaN.",
            "Keep running statistics out of momentum, weight decay, noise and extrapolation: copy them, or average "
            "them with weights that are not negative."};
  }
  return {"FF0604", cause + ", but a mean of squares cannot be negative: the optimizer's square root of it is NaN.",
          "Reset this optimizer state, and only ever copy it or average it with weights that are not negative."};
}

}  // namespace

std::optional<Explanation> check_state(std::string_view name, const Stats& stats, Before before) {
  if (!stats.bad() && !(stats.min < 0)) return std::nullopt;
  const Role role = role_of(name);
  const bool squares = role != Role::ordinary;
  if (stats.nan > 0 || (stats.inf > 0 && (squares || infinity_is_invalid(name, stats, before)))) {
    return not_finite(std::string(name), role, stats, before);
  }
  if (squares && stats.min < 0) return negative(std::string(name), role, stats);
  return std::nullopt;
}

}  // namespace firstfault
