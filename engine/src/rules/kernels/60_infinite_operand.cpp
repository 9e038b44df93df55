// Explains an infinity that a kernel was given: a plain number, or a mask that reaches a result.
#include "rules/rule.h"

namespace firstfault::rules {

Answer infinite_operand(const Site& site) {
  const Operand* mask = site.with_inf();
  if (Answer answer = bad_constant(site, mask)) return answer;
  if (mask == nullptr || !mask->mask || site.result() == nullptr || site.with_nan() != nullptr) return std::nullopt;
  const Stats& stats = site.stats(*mask);
  return Message{"rules.masked_values",
                 {{"op", site.name()},
                  {"value", stats.negative_inf > 0 ? "-inf" : "inf"},
                  {"mask", mask_note(*mask)},
                  {"inf", stats.inf},
                  {"count", stats.count},
                  {"smoothing", site.name().starts_with("cross_entropy") && site.is("sum")}}};
}

}  // namespace firstfault::rules
