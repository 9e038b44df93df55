// Updates that damage a parameter although its gradient is finite.
#include <cmath>

#include "rules/families.h"

namespace firstfault::rules {
namespace {

std::optional<double> setting(const Evidence& evidence, std::string_view names) {
  for (const auto& [name, value] : evidence.settings) {
    if (among(name, names)) return value;
  }
  return std::nullopt;
}

}  // namespace

Answer in_optimizer(const Evidence& evidence, const Site& site, const Explanation& inner) {
  if (evidence.phase != Phase::optimizer || evidence.optimizer.empty()) return std::nullopt;
  const std::string update = text("the update", evidence.tensor.empty() ? "" : " of ", evidence.tensor);
  const DTypeInfo& type = info(site.dtype());
  // The step could not be run again, or it is one fused kernel: only its result is known.
  const bool opaque = evidence.source == Source::parameter || site.mentions("fused");

  for (const auto& [name, value] : evidence.settings) {
    if (std::isfinite(value) || (std::isinf(value) && !among(name, "lr learning_rate weight_decay momentum"))) continue;
    return Explanation{
        "FF0402", text(evidence.optimizer, "'s ", name, " is ", value, ", so ", update, " is not finite."),
        "Check the code that sets it. A schedule that divides by a count of 0 steps is the usual cause."};
  }

  const std::optional<double> eps = setting(evidence, "eps epsilon");
  if (eps && *eps <= type.smallest / 2 && (opaque || among(inner.code, "FF0106 FF0107 FF0108"))) {
    const std::string lost = *eps == 0 ? "'s eps is 0"
                                       : text("'s eps of ", *eps, " rounds to 0 in ", type.name,
                                              ", whose smallest positive value is ", type.smallest);
    return Explanation{
        "FF0401", text(evidence.optimizer, lost, ", so ", update, " divides by 0 where the squared gradient is 0."),
        is_narrow(site.dtype())
            ? "Keep the parameters in float32 and use autocast, or use bfloat16, or set eps to 1e-4 or more."
            : "Set eps to a value that the type can hold, such as 1e-8."};
  }

  const double rate = setting(evidence, "lr learning_rate").value_or(0);
  if ((is_overflow(inner) && std::abs(rate) >= 100) || (opaque && rate * rate >= type.max)) {
    return Explanation{"FF0402",
                       text(evidence.optimizer, "'s learning rate is ", rate, ", so ", update, " overflows; ",
                            limit_of(site.dtype()), "."),
                       "Lower the learning rate, and check the schedule that sets it."};
  }

  if (!opaque) return std::nullopt;
  std::string settings;
  for (const auto& [name, value] : evidence.settings)
    settings += text(settings.empty() ? " (" : ", ", name, "=", value);
  return Explanation{
      "FF0403",
      text("In ", evidence.optimizer, settings, settings.empty() ? ", " : "), ", update, " wrote ",
           site.made_nan() ? "NaN" : "Inf", " into a ", type.name, " parameter."),
      "Check the optimizer's settings and its loaded state, clip the gradients, and keep the parameters in "
      "float32."};
}

}  // namespace firstfault::rules
