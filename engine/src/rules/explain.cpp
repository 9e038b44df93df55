// Tries the kernel rules in order, and adds the context of a gradient or an optimizer to the answer.
#include "rules/rule.h"

namespace firstfault {
namespace rules {

// The build lists the files of rules/kernels in FIRSTFAULT_KERNEL_RULES.
using KernelRule = Answer(const Site&);
KernelRule FIRSTFAULT_KERNEL_RULES;

bool in_family(const Message& message, std::string_view families) {
  const std::string_view name = std::string_view(message.key).substr(message.key.find('.') + 1);
  return among(name.substr(0, name.find('_')), families);
}

namespace {

Message from_kernel(const Site& site) {
  for (KernelRule* rule : {FIRSTFAULT_KERNEL_RULES}) {
    if (Answer answer = rule(site)) return *answer;
  }
  return {"rules.unknown",
          {{"op", site.subject()},
           {"made", when(site.result() != nullptr, site.made_nan() ? "NaN" : "Inf")},
           {"operands", site.operands()}}};
}

}  // namespace
}  // namespace rules

Message explain(const Evidence& evidence) {
  using namespace rules;
  const Site site(evidence.call);
  const bool computed = evidence.source == Source::operation;
  Message message = computed ? from_kernel(site) : already_bad(evidence, site);
  if (computed && evidence.forward) message = in_gradient(Site(*evidence.forward), site, message);
  if (!evidence.hidden_by.empty()) return in_hidden_branch(evidence, message);
  return in_optimizer(evidence, site, message).value_or(message);
}

}  // namespace firstfault
