// The input is the name of a tensor in a file.
#include "firstfault/state.h"
#include "fuzz.h"
#include "state/names.h"

using namespace firstfault;

std::vector<std::string> fuzz::seeds() {
  return {"state.3.sum",      "opt_state[0].nu['fc']",   "adam_1/v/dense/kernel:0", "batch_stats.norm.var",
          "observer.min_val", "layers.0.attention_mask", "norm.running_var"};
}

bool fuzz::test(std::string_view input) {
  std::string capitals(input);
  for (char& letter : capitals) {
    if (letter >= 'a' && letter <= 'z') letter = static_cast<char>(letter - 'a' + 'A');
  }
  REQUIRE(role_of(capitals) == role_of(input));
  REQUIRE(state::purpose_of(capitals) == state::purpose_of(input));
  REQUIRE(state::is_statistic(capitals) == state::is_statistic(input));
  return role_of(input) != Role::ordinary || state::purpose_of(input) != state::Purpose::unknown;
}
