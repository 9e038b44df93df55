#include <array>

#include "rules/families.h"

namespace firstfault {
namespace {

using namespace rules;

// The first that answers wins, so the rules that know one kernel come before those that fit many.
constexpr std::array kKernelRules{
    matrices, plain_nan, masked_rows,     losses,   reductions, normalization,
    division, domain,    undefined_forms, overflow, plain_inf,  masked_values,
};

Explanation general(const Site& site) {
  const std::string name = site.name().empty() ? "An operation" : site.subject();
  const char* made = site.result() == nullptr ? "a NaN or an Inf" : site.made_nan() ? "NaN" : "Inf";
  const std::string operands = site.call().inputs.empty() ? "." : text(" from these operands: ", site.operands(), ".");
  return {"FF0001", text(name, " gave ", made, operands),
          "Compare the operands with the values that the operation accepts, and keep them inside that range."};
}

Explanation from_kernel(const Site& site) {
  for (const auto rule : kKernelRules) {
    if (Answer answer = rule(site)) return *answer;
  }
  return general(site);
}

}  // namespace

Explanation explain(const Evidence& evidence) {
  const Site site(evidence.call);
  const bool computed = evidence.source == Source::operation;
  Explanation explanation = computed ? from_kernel(site) : already_bad(evidence, site);
  if (computed && evidence.forward) explanation = in_gradient(Site(*evidence.forward), site, explanation);
  if (!evidence.hidden_by.empty()) return in_hidden_branch(evidence, explanation);
  return in_optimizer(evidence, site, explanation).value_or(explanation);
}

}  // namespace firstfault
