// Functions called outside their domain, or at a pole.
#include <array>
#include <cmath>

#include "rules/families.h"

namespace firstfault::rules {
namespace {

struct Rule {
  std::string_view kernels;
  Test test;
  double Point::* shown;  // the operand at fault
  double edge;            // the magnitude that it must be told apart from when it is printed
  const char* code;
  const char* why;
  const char* fix;
};

bool whole(double value) { return value == std::floor(value); }

constexpr const char* kKeepPositive =
    "Keep the argument above 0 with clamp(min=eps). For the log of a softmax or a sigmoid, use log_softmax or "
    "logsigmoid, which do not underflow.";
constexpr const char* kFindNegative =
    "Find out why the argument is below its range. If that is rounding or noise, clamp it before the logarithm.";
constexpr const char* kInsideOne = "Clamp the argument to [-1 + eps, 1 - eps]; the margin keeps the gradient finite.";
constexpr const char* kProbability = "Clamp the probability to [eps, 1 - eps].";

constexpr std::array<Rule, 21> kRules{{
    {"log log2 log10", [](const Point& p) { return p.x == 0; }, &Point::x, 0, "FF0101", "the logarithm of 0 is -inf",
     kKeepPositive},
    {"log1p", [](const Point& p) { return p.x == -1; }, &Point::x, 1, "FF0101", "that is the logarithm of 0, or -inf",
     "Keep the argument above -1 with clamp(min=-1 + eps)."},
    {"xlogy", [](const Point& p) { return p.x != 0 && p.y == 0; }, &Point::y, 0, "FF0101",
     "the logarithm of 0 is -inf, and the factor before it is not 0", kKeepPositive},
    {"xlog1py", [](const Point& p) { return p.x != 0 && p.y == -1; }, &Point::y, 1, "FF0101",
     "that is the logarithm of 0, and the factor before it is not 0", "Keep the second argument above -1."},
    {"log log2 log10 entr", [](const Point& p) { return p.x < 0; }, &Point::x, 0, "FF0102",
     "a negative number has no logarithm", kFindNegative},
    {"log1p", [](const Point& p) { return p.x < -1; }, &Point::x, 1, "FF0102",
     "below -1 that is the logarithm of a negative number", kFindNegative},
    {"xlogy", [](const Point& p) { return p.y < 0; }, &Point::y, 0, "FF0102", "a negative number has no logarithm",
     "Pass probabilities, not logits or log-probabilities. For kl_div with a log target, set log_target=True."},
    {"xlog1py", [](const Point& p) { return p.y < -1; }, &Point::y, 1, "FF0102",
     "below -1 that is the logarithm of a negative number", kFindNegative},
    {"sqrt rsqrt", [](const Point& p) { return p.x < 0; }, &Point::x, 0, "FF0103",
     "a negative number has no square root",
     "Find out why the argument is negative. If that is rounding, as in E[x^2] - E[x]^2, use clamp(min=eps)."},
    {"pow", [](const Point& p) { return p.x < 0 && !whole(p.y); }, &Point::x, 0, "FF0104",
     "a negative number has no fractional power",
     "Clamp the base with clamp(min=eps), or use x.sign() * x.abs() ** p to keep its sign."},
    {"acos asin atanh erfinv", [](const Point& p) { return std::abs(p.x) > 1; }, &Point::x, 1, "FF0105",
     "it is defined only from -1 to 1", kInsideOne},
    {"acosh", [](const Point& p) { return p.x < 1; }, &Point::x, 1, "FF0105", "it is defined only from 1 upwards",
     "Clamp the argument with clamp(min=1 + eps); the margin keeps the gradient finite."},
    {"logit ndtri", [](const Point& p) { return p.x < 0 || p.x > 1; }, &Point::x, 1, "FF0105",
     "it is defined only from 0 to 1", kProbability},
    {"sin cos tan", [](const Point& p) { return std::isinf(p.x); }, &Point::x, 0, "FF0105",
     "it has no value at infinity", "Replace the infinity with a finite value before this call."},
    {"fmod remainder", [](const Point& p) { return std::isinf(p.x); }, &Point::x, 0, "FF0105",
     "an infinity leaves no remainder", "Replace the infinity with a finite value before this call."},
    {"rsqrt", [](const Point& p) { return p.x == 0; }, &Point::x, 0, "FF0106", "1 / sqrt(0) is infinite",
     "Add an epsilon that the type can hold: rsqrt(x + 1e-6)."},
    {"pow", [](const Point& p) { return p.x == 0 && p.y < 0; }, &Point::x, 0, "FF0106",
     "a negative power of 0 is infinite", "Keep the base away from 0 with clamp(min=eps)."},
    {"atanh erfinv", [](const Point& p) { return std::abs(p.x) == 1; }, &Point::x, 1, "FF0106",
     "it is infinite at -1 and 1", kInsideOne},
    {"logit ndtri", [](const Point& p) { return p.x == 0 || p.x == 1; }, &Point::x, 1, "FF0106",
     "it is infinite at 0 and 1", kProbability},
    {"lgamma gammaln digamma", [](const Point& p) { return p.x <= 0 && whole(p.x); }, &Point::x, 0, "FF0106",
     "it has a pole at 0 and at every negative integer", "Keep the argument positive, as in softplus(x) + eps."},
    {"polygamma", [](const Point& p) { return p.y <= 0 && whole(p.y); }, &Point::y, 0, "FF0106",
     "it has a pole at 0 and at every negative integer", "Keep the argument positive, as in softplus(x) + eps."},
}};

}  // namespace

Answer domain(const Site& site) {
  const std::optional<Point>& at = site.birth();
  if (!at) return std::nullopt;
  for (const Rule& rule : kRules) {
    if (!site.is(rule.kernels) || !rule.test(*at)) continue;
    const double value = (*at).*rule.shown;
    const std::string given = words::apart_from(value, std::copysign(rule.edge, value));
    const std::string did =
        site.is("pow") ? text(" raises ", given, " to the power ", at->y) : text(" is given ", given);
    return Explanation{rule.code, text(site.subject(), did, site.place(*at, rule.test), "; ", rule.why, "."), rule.fix};
  }
  return std::nullopt;
}

}  // namespace firstfault::rules
