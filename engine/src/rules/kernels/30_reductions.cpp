// Explains a mean of no values, and a variance of too few.
#include "rules/rule.h"

namespace firstfault::rules {
namespace {

Answer empty(const Site& site, const Operand& values) {
  const bool averages = site.is("mean nanmean median nanmedian quantile var std var_mean std_mean logsumexp") ||
                        site.mentions("loss") || site.mentions("cross_entropy") || site.mentions("pool");
  if (!averages || values.array.count() != 0) return std::nullopt;
  const std::string shape = bracketed({values.array.shape.data(), static_cast<std::size_t>(values.array.rank)});
  return Message{"rules.empty_input", {{"op", site.name()}, {"shape", shape}, {"made_nan", site.made_nan()}}};
}

Answer all_missing(const Site& site, const Operand& values) {
  const Stats& stats = site.stats(values);
  if (!site.is("nanmean nanmedian") || stats.nan < stats.count) return std::nullopt;
  return Message{"rules.all_missing", {{"op", site.name()}, {"count", stats.count}}};
}

Answer too_few(const Site& site, const Operand& values) {
  if (!site.is("var std var_mean std_mean")) return std::nullopt;
  const std::int64_t count = values.array.count() / site.result()->array.count();
  const double correction = site.number("correction unbiased ddof").value_or(1);
  if (static_cast<double>(count) > correction) return std::nullopt;
  return Message{"rules.too_few_values", {{"op", site.name()}, {"count", count}, {"correction", correction}}};
}

}  // namespace

Answer reductions(const Site& site) {
  if (site.result() == nullptr || site.call().inputs.empty()) return std::nullopt;
  for (const auto rule : {empty, all_missing, too_few}) {
    if (Answer answer = rule(site, site.call().inputs[0])) return answer;
  }
  return std::nullopt;
}

}  // namespace firstfault::rules
