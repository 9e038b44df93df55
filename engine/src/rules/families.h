// The families of rules, one to a file. Each answers only when the operands show its cause; explain.cpp has the order.
#pragma once

#include <optional>

#include "firstfault/rules.h"
#include "rules/site.h"
#include "words.h"

namespace firstfault::rules {

using Answer = std::optional<Explanation>;
using words::counted;
using words::text;

// From one kernel's operands.
Answer division(const Site& site);
Answer domain(const Site& site);
Answer losses(const Site& site);
Answer masked_rows(const Site& site);
Answer masked_values(const Site& site);
Answer matrices(const Site& site);
Answer normalization(const Site& site);
Answer overflow(const Site& site);
Answer plain_inf(const Site& site);
Answer plain_nan(const Site& site);
Answer reductions(const Site& site);
Answer undefined_forms(const Site& site);

// From the circumstances. `inner` is what the kernel's operands, or the source, say by themselves.
Explanation already_bad(const Evidence& evidence, const Site& site);
Explanation in_gradient(const Site& forward, const Site& site, const Explanation& inner);
Explanation in_hidden_branch(const Evidence& evidence, const Explanation& inner);
Answer in_optimizer(const Evidence& evidence, const Site& site, const Explanation& inner);

inline bool is_overflow(const Explanation& explanation) { return among(explanation.code, "FF0201 FF0202 FF0204"); }

}  // namespace firstfault::rules
