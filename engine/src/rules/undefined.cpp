// Inf - Inf, 0 * Inf and Inf / Inf: a NaN made from an infinity, which may itself have been harmless.
#include <cmath>

#include "rules/families.h"

namespace firstfault::rules {
namespace {

Explanation form(const Site& site, const char* code, const std::string& did, const char* fix) {
  std::string cause = text(site.subject(), " ", did, ", which is undefined.");
  for (const Operand& operand : site.call().inputs) {
    if (!operand.mask || site.stats(operand).inf == 0) continue;
    cause += operand.made_at.empty() ? " The infinity was written as a mask."
                                     : text(" The infinity is the mask written at ", operand.made_at, ".");
    break;
  }
  return {code, cause, fix};
}

Explanation difference(const Site& site, const std::string& did) {
  return form(site, "FF0205", did,
              "Leave the infinite entries out before this operation, or mask with a large finite value such as "
              "torch.finfo(dtype).min / 2.");
}

Explanation product(const Site& site, const std::string& did) {
  return form(site, "FF0206", did,
              "Multiplying by 0 does not remove an infinity. Select with masked_fill or where instead, or replace the "
              "infinity with a finite value before the product.");
}

Explanation quotient(const Site& site, const std::string& did) {
  return form(site, "FF0207", did,
              "Cancel the large factor before dividing (tanh, sigmoid and softmax do), or replace the infinities with "
              "finite values.");
}

bool zero_and_inf(double a, double b) { return (a == 0 && std::isinf(b)) || (b == 0 && std::isinf(a)); }

Answer element_wise(const Site& site, const Point& at) {
  const auto computes = [&](double a, const char* sign, double b, Test test) {
    return text("computes ", a, sign, b, site.place(at, test));
  };
  const Test both_infinite = [](const Point& p) { return std::isinf(p.x) && std::isinf(p.y); };
  const Test one_zero = [](const Point& p) { return zero_and_inf(p.x, p.y); };
  if (site.is("add sub rsub lerp") && both_infinite(at)) {
    return difference(site, computes(at.x, site.is("add") ? " + " : " - ", at.y, nullptr));
  }
  if (site.is("lerp") && (std::isinf(at.x) || std::isinf(at.y))) {
    return difference(site, text("subtracts an infinity from itself", site.place(at, nullptr)));
  }
  if (site.is("add sub") && zero_and_inf(at.y, at.z)) return product(site, computes(at.z, " * ", at.y, nullptr));
  if (site.is("mul") && one_zero(at)) return product(site, computes(at.x, " * ", at.y, one_zero));
  if (site.is("addcmul") && zero_and_inf(at.y, at.z)) return product(site, computes(at.y, " * ", at.z, nullptr));
  if (site.is("silu gelu mish hardswish") && std::isinf(at.x)) {
    return product(site, text("multiplies ", at.x, " by a gate of 0", site.place(at, nullptr)));
  }
  if (site.is("div true_divide floor_divide") && both_infinite(at)) {
    return quotient(site, computes(at.x, " / ", at.y, both_infinite));
  }
  if (site.is("addcdiv") && std::isinf(at.y) && std::isinf(at.z)) {
    return quotient(site, computes(at.y, " / ", at.z, nullptr));
  }
  return std::nullopt;
}

Answer combined(const Site& site) {
  const Operand* infinite = site.with_inf();
  if (infinite == nullptr || site.with_nan() != nullptr) return std::nullopt;
  const Stats& stats = site.stats(*infinite);
  const std::string holds = text(" (", infinite->name, " holds ", stats.inf, " Inf)");
  if (const std::optional<Terms> terms = site.terms()) {
    if (terms->zero_times_inf) return product(site, text("multiplies an infinity by 0", holds));
    if (std::isnan(terms->sum)) return difference(site, text("adds inf to -inf", holds));
    return std::nullopt;
  }
  const bool positive = stats.inf > stats.negative_inf;
  if ((site.is("sum mean cumsum") && positive && stats.negative_inf > 0) || site.mentions("conv")) {
    return difference(site,
                      text(site.mentions("conv") ? "multiplies an infinity by 0 or " : "", "adds inf to -inf", holds));
  }
  if (site.is("softmax log_softmax safe_softmax") && positive) {
    return difference(site, text("subtracts a row's largest score, inf, from itself", holds));
  }
  const bool centres = site.is("var std var_mean std_mean") || site.mentions("layer_norm") ||
                       site.mentions("batch_norm") || site.mentions("group_norm");
  if (centres && infinite == site.call().inputs.data()) {
    return difference(site, text("subtracts an infinite mean from an infinite value", holds));
  }
  if (site.is("mse_loss smooth_l1_loss huber_loss") &&
      site.find([](const Point& p) { return std::isinf(p.x) && p.x == p.y; })) {
    return difference(site, text("subtracts an infinite target from an infinite prediction", holds));
  }
  if (site.is("prod cumprod") && site.find([](const Point& p) { return p.x == 0; })) {
    return product(site, text("multiplies an infinity by 0", holds));
  }
  return std::nullopt;
}

}  // namespace

Answer undefined_forms(const Site& site) {
  if (!site.made_nan()) return std::nullopt;
  const std::optional<Point>& at = site.birth();
  return at ? element_wise(site, *at) : combined(site);
}

}  // namespace firstfault::rules
