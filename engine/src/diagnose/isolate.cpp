#include <algorithm>

#include "firstfault/experiments.h"

namespace firstfault {

Isolated isolate_origin(Birth first, const HealingTrial& trial) {
  constexpr std::size_t kMostBirths = 8;
  std::vector<Birth> births{first};
  bool cured = false;
  while (true) {
    const std::optional<Birth> next = trial(births);
    cured = !next;
    if (cured || births.size() == kMostBirths || std::ranges::count(births, *next) > 0) break;
    births.push_back(*next);
  }
  if (births.size() == 1) return {.origin = first, .bystanders = {}, .confirmed = cured};

  for (const Birth candidate : births) {
    std::vector<Birth> others = births;
    std::erase(others, candidate);
    if (trial(others) == candidate) return {.origin = candidate, .bystanders = others, .confirmed = cured};
  }
  return {.origin = first, .bystanders = {}, .confirmed = false};
}

}  // namespace firstfault
