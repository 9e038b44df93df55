// Values that were bad before any operation touched them.
#include "rules/families.h"

namespace firstfault::rules {
namespace {

std::string contents(const Site& site) {
  if (site.result() == nullptr) return "NaN or Inf";
  const Stats& stats = site.stats(*site.result());
  const ArrayView& array = site.result()->array;
  if (stats.count == 1) return text(array.at(0));
  const std::string nan = stats.nan > 0 ? text(stats.nan, " NaN") : "";
  const std::string inf = stats.inf > 0 ? text(stats.nan > 0 ? " and " : "", stats.inf, " Inf") : "";
  return text(nan, inf, " among its ", stats.count, " values, ", stats.nan + stats.inf > 1 ? "the first " : "", "at ",
              position(array, stats.first_bad));
}

Answer plain_number(const Site& site, const Operand* operand) {
  if (operand == nullptr || !operand->literal || site.result() == nullptr) return std::nullopt;
  return Explanation{
      "FF0504",
      text(site.name(), " is passed ", operand->array.at(site.stats(*operand).first_bad),
           " as a plain number (its argument '", operand->name, "')."),
      "Check the Python or NumPy code that computes this number, such as a weight, a schedule or a statistic."};
}

}  // namespace

Answer plain_nan(const Site& site) {
  for (const Operand& operand : site.call().inputs) {
    if (operand.literal && site.stats(operand).nan > 0) return plain_number(site, &operand);
  }
  return std::nullopt;
}

Answer plain_inf(const Site& site) { return plain_number(site, site.with_inf()); }

Explanation already_bad(const Evidence& evidence, const Site& site) {
  const auto holds = [&](const char* named, const char* unnamed) {
    return text(evidence.tensor.empty() ? unnamed : text(named, evidence.tensor), " already holds ", contents(site));
  };
  switch (evidence.source) {
    case Source::batch:
      return {"FF0501", text(holds("The input ", "The batch"), "."),
              "Repair or drop the record, or fill in missing values when the data is loaded. Check any scaling for a "
              "division by 0."};
    case Source::parameter:
    case Source::buffer: {
      const bool parameter = evidence.source == Source::parameter;
      return {"FF0503",
              text(parameter ? holds("The parameter ", "A parameter") : holds("The buffer ", "A buffer"), "."),
              "Check how it was initialised, loaded or last written. torch.empty leaves memory as it finds it, and a "
              "checkpoint can be damaged."};
    }
    default:
      return {
          "FF0502", text(holds("The tensor ", "A tensor from outside this step"), "."),
          "Check the code that makes this tensor: loading, NumPy preprocessing, or a value kept from an earlier step."};
  }
}

}  // namespace firstfault::rules
