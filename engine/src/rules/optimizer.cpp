// Explains an update that damages a parameter although its gradient is finite.
#include <cmath>

#include "rules/rule.h"

namespace firstfault::rules {
namespace {

std::optional<double> setting(const Evidence& evidence, std::string_view names) {
  for (const auto& [name, value] : evidence.settings) {
    if (among(name, names)) return value;
  }
  return std::nullopt;
}

}  // namespace

Answer in_optimizer(const Evidence& evidence, const Site& site, const Message& inner) {
  if (evidence.phase != Phase::optimizer || evidence.optimizer.empty()) return std::nullopt;
  const auto answer = [&](const char* key, const std::vector<Parameter>& more) {
    return Message{key, {{"optimizer", evidence.optimizer}, {"tensor", evidence.tensor}}}
        .with(limits_of(site.dtype()))
        .with(more);
  };
  const DTypeInfo& type = info(site.dtype());
  // The step could not be run again, or it is one fused kernel: only its result is known.
  const bool opaque = evidence.source == Source::parameter || site.mentions("fused");

  for (const auto& [name, value] : evidence.settings) {
    if (std::isfinite(value) || (std::isinf(value) && !among(name, "lr learning_rate weight_decay momentum"))) continue;
    return answer("rules.optimizer_bad_setting", {{"name", name}, {"value", value}});
  }

  const std::optional<double> eps = setting(evidence, "eps epsilon");
  if (eps && *eps <= type.smallest / 2 && (opaque || in_family(inner, "pole division"))) {
    return answer("rules.optimizer_eps", {{"eps", when(*eps != 0, *eps)}});
  }

  const double rate = setting(evidence, "lr learning_rate").value_or(0);
  if ((in_family(inner, "overflow") && std::abs(rate) >= 100) || (opaque && rate * rate >= type.max)) {
    return answer("rules.optimizer_rate", {{"rate", rate}});
  }

  if (!opaque) return std::nullopt;
  std::vector<ParameterValue> settings;
  settings.reserve(evidence.settings.size());
  for (const auto& [name, value] : evidence.settings) {
    settings.emplace_back(Message{"rules.setting", {{"name", name}, {"value", value}}});
  }
  return answer("rules.optimizer_unknown", {{"settings", settings}, {"made", site.made_nan() ? "NaN" : "Inf"}});
}

}  // namespace firstfault::rules
