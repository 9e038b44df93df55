// Decides whether a stored tensor's NaN, infinities or negative values make it invalid.
#include <string>

#include "firstfault/state.h"
#include "state/names.h"

namespace firstfault {
namespace {

using state::Purpose;

// A causal mask covers about half of its matrix; an overflow that reaches this share leaves +inf or NaN too.
constexpr double kLeastMaskedShare = 0.25;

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

Message not_finite(const std::string& name, Role role, const Stats& stats, Before before) {
  const char* key = role == Role::variance        ? "state.bad_variance"
                    : role == Role::second_moment ? "state.bad_second_moment"
                                                  : "state.bad_tensor";
  return {key, {{"holds", describe_bad_values(name, stats, before == Before::finite)}, {"nan", stats.nan > 0}}};
}

}  // namespace

Message describe_bad_values(const std::string& name, const Stats& stats, bool was_finite) {
  const std::int64_t bad = stats.nan > 0 ? stats.nan : stats.inf;
  const char* value = stats.nan > 0 ? "NaN" : only_negative(stats) ? "-Inf" : "Inf";
  return {"state.holds",
          {{"name", name},
           {"was_finite", was_finite},
           {"value", value},
           {"bad", when(bad < stats.count, bad)},
           {"count", stats.count}}};
}

std::optional<Message> check_state(std::string_view name, const Stats& stats, Before before) {
  if (!stats.bad() && !(stats.min < 0)) return std::nullopt;
  const Role role = role_of(name);
  const bool squares = role != Role::ordinary;
  if (stats.nan > 0 || (stats.inf > 0 && (squares || infinity_is_invalid(name, stats, before)))) {
    return not_finite(std::string(name), role, stats, before);
  }
  if (!squares || !(stats.min < 0)) return std::nullopt;
  const char* key = role == Role::variance ? "state.negative_variance" : "state.negative_second_moment";
  return Message{key, {{"name", std::string(name)}, {"min", stats.min}}};
}

}  // namespace firstfault
