// 0/0 and x/0.
#include "rules/families.h"

namespace firstfault::rules {
namespace {

Explanation by_zero(const Site& site, const Point& at, double numerator, Test alike) {
  const bool undefined = numerator == 0;
  std::string fix = undefined ? "Keep the divisor away from 0, as in x / d.clamp(min=eps), or handle the all-zero case "
                                "before dividing."
                              : "Keep the divisor away from 0, as in x / d.clamp(min=eps), or leave out the entries "
                                "where it is 0 before dividing.";
  if (is_narrow(site.dtype())) {
    const DTypeInfo& type = info(site.dtype());
    fix += text(" In ", type.name, " an epsilon must be at least ", type.smallest, ", or it rounds to 0.");
  }
  const std::string place = site.place(at, alike);
  return {undefined ? "FF0107" : "FF0108", text(site.subject(), " divides ", numerator, " by 0", place, "."), fix};
}

}  // namespace

Answer division(const Site& site) {
  const std::optional<Point>& at = site.birth();
  if (!at) return std::nullopt;
  if (site.is("reciprocal") && at->x == 0) {
    Explanation found = by_zero(site, *at, 1, [](const Point& p) { return p.x == 0; });
    // `2 / x` runs as a reciprocal and a product, so the real numerator is not among the operands.
    if (site.name() != "reciprocal") {
      found.cause = text(site.name(), " divides by 0", site.place(*at, [](const Point& p) { return p.x == 0; }), ".");
    }
    return found;
  }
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
