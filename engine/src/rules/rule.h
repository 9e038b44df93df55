// Declares what the rules share.
//
// A kernel rule is a file kernels/NN_name.cpp that defines `Answer name(const Site&)`. The build finds it. The rules
// are tried in the order of NN and the first that answers wins, so one that knows few kernels comes before one that
// fits many. A rule answers only if the operands show its cause.
#pragma once

#include <optional>

#include "firstfault/rules.h"
#include "rules/site.h"

namespace firstfault::rules {

using Answer = std::optional<Message>;

// Explains a value that was bad before any operation read it.
Message already_bad(const Evidence& evidence, const Site& site);
// Explains a bad value that was passed to a kernel as a plain number.
Answer bad_constant(const Site& site, const Operand* operand);

// Each of these adds its context to `inner`, which is what the kernel's operands, or the source, say by themselves.
Message in_gradient(const Site& forward, const Site& site, const Message& inner);
Message in_hidden_branch(const Evidence& evidence, const Message& inner);
Answer in_optimizer(const Evidence& evidence, const Site& site, const Message& inner);

// Returns whether a message's family is one of the space-separated `families`. That of "rules.pole_rsqrt" is "pole".
bool in_family(const Message& message, std::string_view families);

}  // namespace firstfault::rules
