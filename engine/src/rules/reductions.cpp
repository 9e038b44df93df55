// Averages of nothing, and spreads of one value.
#include "rules/families.h"

namespace firstfault::rules {
namespace {

Answer empty(const Site& site, const Operand& values) {
  const bool averages = site.is("mean nanmean median nanmedian quantile var std var_mean std_mean logsumexp") ||
                        site.mentions("loss") || site.mentions("cross_entropy") || site.mentions("pool");
  if (!averages || values.array.count() != 0) return std::nullopt;
  const std::string shape = words::shape({values.array.shape.data(), static_cast<std::size_t>(values.array.rank)});
  return Explanation{"FF0209",
                     text(site.name(), " is taken over no values: its input has shape ", shape,
                          site.made_nan() ? ", so it divides 0 by 0." : "."),
                     "Skip this term when the selection is empty, or divide a sum by max(count, 1)."};
}

Answer all_missing(const Site& site, const Operand& values) {
  const Stats& stats = site.stats(values);
  if (!site.is("nanmean nanmedian") || stats.nan < stats.count) return std::nullopt;
  return Explanation{"FF0209", text(site.name(), " is taken over no values: all ", stats.count, " are NaN."),
                     "Skip this term when every value is missing."};
}

Answer too_few(const Site& site, const Operand& values) {
  if (!site.is("var std var_mean std_mean")) return std::nullopt;
  const std::int64_t each = values.array.count() / site.result()->array.count();
  const double correction = site.number("correction unbiased ddof").value_or(1);
  if (static_cast<double>(each) > correction) return std::nullopt;
  return Explanation{"FF0210",
                     text(site.name(), " is taken over ", counted(each, "value"), ", and divides by n - ", correction,
                          ", which leaves nothing to divide by."),
                     "Pass correction=0, or skip groups that are too small. If this is the last batch of an epoch, set "
                     "drop_last=True."};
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
