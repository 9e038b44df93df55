// Finds which of several bad values causes the symptom.
#include <algorithm>

#include "firstfault/experiments.h"

namespace firstfault {

Isolated isolate_origin(Origin first, const HealingTrial& trial) {
  constexpr std::size_t kMostBirths = 8;
  std::vector<Origin> births{first};
  bool cured = false;
  while (true) {
    const std::optional<Origin> next = trial(births);
    cured = !next;
    if (cured || births.size() == kMostBirths || std::ranges::count(births, *next) > 0) break;
    births.push_back(*next);
  }
  if (births.size() == 1) return {.origin = first, .benign = {}, .confirmed = cured};

  for (const Origin candidate : births) {
    std::vector<Origin> others = births;
    std::erase(others, candidate);
    if (trial(others) == candidate) return {.origin = candidate, .benign = others, .confirmed = cured};
  }
  return {.origin = first, .benign = {}, .confirmed = false};
}

}  // namespace firstfault
