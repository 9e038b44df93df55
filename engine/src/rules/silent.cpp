#include "firstfault/silent.h"

#include <algorithm>
#include <cmath>

#include "rules/rule.h"

namespace firstfault {

using namespace rules;

Message explain_clip(const ClipOverflow& clip) {
  auto tensors = clip.tensors;
  std::erase_if(tensors, [](const auto& tensor) { return !(tensor.second > 0); });
  std::ranges::stable_sort(tensors, [](const auto& a, const auto& b) { return a.second > b.second; });
  std::vector<ParameterValue> dominant;
  for (std::size_t i = 0; i < std::min<std::size_t>(tensors.size(), 3); ++i) {
    if (tensors[i].second < tensors[0].second / 100) break;
    dominant.emplace_back(Message{"rules.named_norm", {{"name", tensors[i].first}, {"norm", tensors[i].second}}});
  }
  return Message{"rules.clip_overflow", limits_of(clip.dtype)}.with({{"norm", clip.norm},
                                                                     {"too_large", clip.norm > info(clip.dtype).max},
                                                                     {"zeroed", clip.zeroed},
                                                                     {"dominant", dominant}});
}

Message explain_frozen(const FrozenParameter& frozen) {
  const double gradient = std::abs(frozen.largest_gradient);
  return Message{"rules.frozen", limits_of(frozen.dtype)}.with(
      {{"parameter", frozen.parameter},
       {"state", frozen.state},
       {"gradient", when(gradient > 0, gradient)},
       {"square_overflows", gradient * gradient > info(frozen.dtype).max}});
}

}  // namespace firstfault
