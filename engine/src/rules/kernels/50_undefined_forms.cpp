// Explains Inf - Inf, 0 * Inf and Inf / Inf: a NaN made from an infinity, which may itself have been harmless.
#include <algorithm>
#include <cmath>

#include "rules/rule.h"

namespace firstfault::rules {
namespace {

// `action` is the phrase for what the kernel did.
Message undefined(const char* key, const Site& site, const Message& action) {
  const std::vector<Operand>& inputs = site.call().inputs;
  const auto mask =
      std::ranges::find_if(inputs, [&](const Operand& input) { return input.mask && site.stats(input).inf > 0; });
  const Message message{key, {{"op", site.subject()}, {"action", action}}};
  return mask == inputs.end() ? message : message.with({{"is_mask", true}, {"made_at", mask->made_at}});
}

Message difference(const Site& site, const Message& action) { return undefined("rules.inf_minus_inf", site, action); }
Message product(const Site& site, const Message& action) { return undefined("rules.zero_times_inf", site, action); }
Message quotient(const Site& site, const Message& action) { return undefined("rules.inf_over_inf", site, action); }

bool zero_and_inf(double a, double b) { return (a == 0 && std::isinf(b)) || (b == 0 && std::isinf(a)); }

Answer element_wise(const Site& site, const Point& at) {
  const auto computes = [&](double a, const char* sign, double b, Test test = nullptr) {
    return Message{"rules.computes", {{"a", a}, {"sign", sign}, {"b", b}, {"place", site.place(at, test)}}};
  };
  const Test both_infinite = [](const Point& p) { return std::isinf(p.x) && std::isinf(p.y); };
  const Test one_zero = [](const Point& p) { return zero_and_inf(p.x, p.y); };
  if (site.is("add sub rsub lerp") && both_infinite(at)) {
    return difference(site, computes(at.x, site.is("add") ? "+" : "-", at.y));
  }
  if (site.is("lerp") && (std::isinf(at.x) || std::isinf(at.y))) {
    return difference(site, {"rules.subtracts_from_itself", {{"place", site.place(at)}}});
  }
  if (site.is("add sub") && zero_and_inf(at.y, at.z)) return product(site, computes(at.z, "*", at.y));
  if (site.is("mul") && one_zero(at)) return product(site, computes(at.x, "*", at.y, one_zero));
  if (site.is("addcmul") && zero_and_inf(at.y, at.z)) return product(site, computes(at.y, "*", at.z));
  if (site.is("silu gelu mish hardswish") && std::isinf(at.x)) {
    return product(site, {"rules.multiplies_by_gate", {{"value", at.x}, {"place", site.place(at)}}});
  }
  if (site.is("div true_divide floor_divide") && both_infinite(at)) {
    return quotient(site, computes(at.x, "/", at.y, both_infinite));
  }
  if (site.is("addcdiv") && std::isinf(at.y) && std::isinf(at.z)) {
    return quotient(site, computes(at.y, "/", at.z));
  }
  return std::nullopt;
}

Answer combined(const Site& site) {
  const Operand* infinite = site.with_inf();
  if (infinite == nullptr || site.with_nan() != nullptr) return std::nullopt;
  const Stats& stats = site.stats(*infinite);
  const std::vector<Parameter> holds{{"operand", infinite->name}, {"inf", stats.inf}};
  if (const std::optional<Terms> terms = site.terms()) {
    if (terms->zero_times_inf) return product(site, {"rules.multiplies_by_zero", holds});
    if (std::isnan(terms->sum)) return difference(site, {"rules.adds_opposites", holds});
    return std::nullopt;
  }
  const bool positive = stats.inf > stats.negative_inf;
  if ((site.is("sum mean cumsum") && positive && stats.negative_inf > 0) || site.mentions("conv")) {
    return difference(site, {site.mentions("conv") ? "rules.convolves_inf" : "rules.adds_opposites", holds});
  }
  if (site.is("softmax log_softmax safe_softmax") && positive) {
    return difference(site, {"rules.subtracts_largest", holds});
  }
  const bool centres = site.is("var std var_mean std_mean") || site.mentions("layer_norm") ||
                       site.mentions("batch_norm") || site.mentions("group_norm");
  if (centres && infinite == site.call().inputs.data()) {
    return difference(site, {"rules.subtracts_mean", holds});
  }
  if (site.is("mse_loss smooth_l1_loss huber_loss") &&
      site.find([](const Point& p) { return std::isinf(p.x) && p.x == p.y; })) {
    return difference(site, {"rules.subtracts_target", holds});
  }
  if (site.is("prod cumprod") && site.find([](const Point& p) { return p.x == 0; })) {
    return product(site, {"rules.multiplies_by_zero", holds});
  }
  return std::nullopt;
}

}  // namespace

Answer undefined_forms(const Site& site) {
  if (!site.made_nan()) return std::nullopt;
  const std::optional<Point>& at = site.origin();
  return at ? element_wise(site, *at) : combined(site);
}

}  // namespace firstfault::rules
