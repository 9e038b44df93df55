// Finds which of several bad values causes the symptom.
#include <algorithm>

#include "firstfault/experiments.h"

namespace firstfault {

Isolated isolate_origin(Origin first, const SanitizingTrial& trial) {
  constexpr std::size_t kMostOrigins = 8;
  std::vector<Origin> origins{first};
  bool cured = false;
  while (true) {
    const std::optional<Origin> next = trial(origins);
    cured = !next;
    if (cured || origins.size() == kMostOrigins || std::ranges::count(origins, *next) > 0) break;
    origins.push_back(*next);
  }
  if (origins.size() == 1) return {.origin = first, .benign = {}, .confirmed = cured};

  for (const Origin candidate : origins) {
    std::vector<Origin> others = origins;
    std::erase(others, candidate);
    if (trial(others) == candidate) return {.origin = candidate, .benign = others, .confirmed = cured};
  }
  return {.origin = first, .benign = {}, .confirmed = false};
}

}  // namespace firstfault
