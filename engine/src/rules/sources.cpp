// Explains values that were bad before any operation touched them.
#include "rules/rule.h"

namespace firstfault::rules {
namespace {

ParameterValue contents(const Site& site) {
  if (site.result() == nullptr) return "NaN or Inf";
  const Stats& stats = site.stats(*site.result());
  const ArrayView& array = site.result()->array;
  if (stats.count == 1) return array.at(0);
  return Message{"rules.bad_values",
                 {{"nan", when(stats.nan > 0, stats.nan)},
                  {"inf", when(stats.inf > 0, stats.inf)},
                  {"bad", stats.nan + stats.inf},
                  {"count", stats.count},
                  {"first", position(array, stats.first_bad)}}};
}

}  // namespace

Answer bad_constant(const Site& site, const Operand* operand) {
  if (operand == nullptr || !operand->literal || site.result() == nullptr) return std::nullopt;
  const double value = operand->array.at(site.stats(*operand).first_bad);
  return Message{"rules.bad_constant", {{"op", site.name()}, {"value", value}, {"argument", operand->name}}};
}

Message already_bad(const Evidence& evidence, const Site& site) {
  const char* key = evidence.source == Source::batch       ? "rules.bad_batch"
                    : evidence.source == Source::parameter ? "rules.bad_parameter"
                    : evidence.source == Source::buffer    ? "rules.bad_buffer"
                                                           : "rules.bad_tensor";
  return {key, {{"tensor", evidence.tensor}, {"contents", contents(site)}}};
}

}  // namespace firstfault::rules
