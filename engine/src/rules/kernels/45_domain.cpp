// Explains a function that is called outside its domain, or at a pole.
#include <algorithm>
#include <array>
#include <cmath>

#include "rules/rule.h"

namespace firstfault::rules {
namespace {

struct Rule {
  std::string_view kernels;
  Test test;
  double Point::* shown;  // the operand at fault
  double edge;            // the magnitude that it must be told apart from when it is printed
  const char* key;
};

bool whole(double value) { return value == std::floor(value); }

// Returns how many digits it takes to tell a value from the edge of a domain: "1.0000001", not "1".
std::int64_t digits_to_tell(double value, double edge) {
  const double gap = std::abs(std::abs(value) - edge);
  return edge == 0 || gap == 0 ? 4 : std::lround(std::clamp(std::ceil(-std::log10(gap)) + 1, 4.0, 17.0));
}

constexpr std::array<Rule, 21> kRules{{
    {"log log2 log10", [](const Point& p) { return p.x == 0; }, &Point::x, 0, "rules.domain_log_zero"},
    {"log1p", [](const Point& p) { return p.x == -1; }, &Point::x, 1, "rules.domain_log1p_zero"},
    {"xlogy", [](const Point& p) { return p.x != 0 && p.y == 0; }, &Point::y, 0, "rules.domain_xlogy_zero"},
    {"xlog1py", [](const Point& p) { return p.x != 0 && p.y == -1; }, &Point::y, 1, "rules.domain_xlog1py_zero"},
    {"log log2 log10 entr", [](const Point& p) { return p.x < 0; }, &Point::x, 0, "rules.domain_log_negative"},
    {"log1p", [](const Point& p) { return p.x < -1; }, &Point::x, 1, "rules.domain_log1p_negative"},
    {"xlogy", [](const Point& p) { return p.y < 0; }, &Point::y, 0, "rules.domain_xlogy_negative"},
    {"xlog1py", [](const Point& p) { return p.y < -1; }, &Point::y, 1, "rules.domain_log1p_negative"},
    {"sqrt rsqrt", [](const Point& p) { return p.x < 0; }, &Point::x, 0, "rules.domain_sqrt"},
    {"pow", [](const Point& p) { return p.x < 0 && !whole(p.y); }, &Point::x, 0, "rules.domain_pow"},
    {"acos asin atanh erfinv", [](const Point& p) { return std::abs(p.x) > 1; }, &Point::x, 1,
     "rules.domain_within_one"},
    {"acosh", [](const Point& p) { return p.x < 1; }, &Point::x, 1, "rules.domain_acosh"},
    {"logit ndtri", [](const Point& p) { return p.x < 0 || p.x > 1; }, &Point::x, 1, "rules.domain_probability"},
    {"sin cos tan", [](const Point& p) { return std::isinf(p.x); }, &Point::x, 0, "rules.domain_periodic"},
    {"fmod remainder", [](const Point& p) { return std::isinf(p.x); }, &Point::x, 0, "rules.domain_remainder"},
    {"rsqrt", [](const Point& p) { return p.x == 0; }, &Point::x, 0, "rules.pole_rsqrt"},
    {"pow", [](const Point& p) { return p.x == 0 && p.y < 0; }, &Point::x, 0, "rules.pole_pow"},
    {"atanh erfinv", [](const Point& p) { return std::abs(p.x) == 1; }, &Point::x, 1, "rules.pole_at_one"},
    {"logit ndtri", [](const Point& p) { return p.x == 0 || p.x == 1; }, &Point::x, 1, "rules.pole_probability"},
    {"lgamma gammaln digamma", [](const Point& p) { return p.x <= 0 && whole(p.x); }, &Point::x, 0, "rules.pole_gamma"},
    {"polygamma", [](const Point& p) { return p.y <= 0 && whole(p.y); }, &Point::y, 0, "rules.pole_gamma"},
}};

}  // namespace

Answer domain(const Site& site) {
  const std::optional<Point>& at = site.origin();
  if (!at) return std::nullopt;
  for (const Rule& rule : kRules) {
    if (!site.is(rule.kernels) || !rule.test(*at)) continue;
    const double value = (*at).*rule.shown;
    return Message{rule.key,
                   {{"op", site.subject()},
                    {"value", value},
                    {"digits", digits_to_tell(value, rule.edge)},
                    {"exponent", when(site.is("pow"), at->y)},
                    {"place", site.place(*at, rule.test)}}};
  }
  return std::nullopt;
}

}  // namespace firstfault::rules
