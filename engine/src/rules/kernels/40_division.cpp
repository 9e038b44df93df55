// Explains 0/0 and x/0.
#include "rules/rule.h"

namespace firstfault::rules {
namespace {

Message by_zero(const Site& site, const Point& at, double numerator, Test alike) {
  const Message message{numerator == 0 ? "rules.division_zero_by_zero" : "rules.division_by_zero",
                        limits_of(site.dtype())};
  // `2 / x` runs as a reciprocal and a product, so the real numerator is not among the operands.
  const bool shown = !site.is("reciprocal") || site.name() == "reciprocal";
  return message.with({{"op", shown ? site.subject() : site.name()},
                       {"numerator", when(shown, numerator)},
                       {"place", site.place(at, alike)}});
}

}  // namespace

Answer division(const Site& site) {
  const std::optional<Point>& at = site.origin();
  if (!at) return std::nullopt;
  if (site.is("reciprocal") && at->x == 0) return by_zero(site, *at, 1, [](const Point& p) { return p.x == 0; });
  if (site.is("div true_divide floor_divide fmod remainder") && site.call().inputs.size() > 1 && at->y == 0) {
    const Test both_zero = [](const Point& p) { return p.x == 0 && p.y == 0; };
    const Test divisor_zero = [](const Point& p) { return p.y == 0; };
    return by_zero(site, *at, at->x, at->x == 0 ? both_zero : divisor_zero);
  }
  if (site.is("addcdiv") && site.call().inputs.size() > 2 && at->z == 0) {
    const Test both_zero = [](const Point& p) { return p.y == 0 && p.z == 0; };
    const Test divisor_zero = [](const Point& p) { return p.z == 0; };
    return by_zero(site, *at, at->y, at->y == 0 ? both_zero : divisor_zero);
  }
  return std::nullopt;
}

}  // namespace firstfault::rules
