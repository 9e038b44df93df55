// Explains a NaN that a kernel was passed as a plain number.
#include "rules/rule.h"

namespace firstfault::rules {

Answer nan_constant(const Site& site) {
  for (const Operand& operand : site.call().inputs) {
    if (operand.literal && site.stats(operand).nan > 0) return bad_constant(site, &operand);
  }
  return std::nullopt;
}

}  // namespace firstfault::rules
