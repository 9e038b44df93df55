// Explains a normalization layer whose variance is negative or 0.
#include <algorithm>

#include "rules/rule.h"

namespace firstfault::rules {
namespace {

Answer negative_variance(const Site& site) {
  const Operand* variance = site.input("running_var variance");
  if (variance == nullptr || site.number("training train").value_or(0) != 0) return std::nullopt;
  const double eps = site.number("eps epsilon").value_or(0);
  const std::int64_t channels = variance->array.count();
  std::int64_t first = -1;
  std::int64_t count = 0;
  for (std::int64_t channel = 0; channel < channels; ++channel) {
    if (variance->array.at(channel) + eps < 0 && count++ == 0) first = channel;
  }
  if (count == 0) return std::nullopt;
  return Message{"rules.domain_negative_variance",
                 {{"op", site.name()},
                  {"value", variance->array.at(first)},
                  {"channel", first},
                  {"count", count},
                  {"channels", channels}}};
}

Answer zero_variance(const Site& site) {
  if (site.number("eps epsilon") != 0.0 || site.with_nan() != nullptr || site.with_inf() != nullptr)
    return std::nullopt;
  // The kernels also return 1 / sqrt(variance + eps), after the normalized values.
  const std::vector<Operand>& outputs = site.call().outputs;
  const bool infinite_scale = outputs.size() > 1 && std::any_of(outputs.begin() + 1, outputs.end(), [&](auto& output) {
                                return site.stats(output).inf > 0;
                              });
  const Operand* running = site.input("running_var variance");
  if (!infinite_scale && (running == nullptr || site.stats(*running).min != 0)) return std::nullopt;
  return Message{"rules.division_zero_variance", {{"op", site.name()}, {"made_nan", site.made_nan()}}};
}

}  // namespace

Answer normalization(const Site& site) {
  if (!site.mentions("_norm") || site.result() == nullptr) return std::nullopt;
  if (Answer answer = negative_variance(site)) return answer;
  return zero_variance(site);
}

}  // namespace firstfault::rules
