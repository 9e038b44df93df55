// Explains bad values that the backward pass makes, and those that only the backward pass reveals.
#include <algorithm>
#include <array>
#include <cmath>

#include "rules/rule.h"

namespace firstfault::rules {
namespace {

struct Singularity {
  std::string_view kernels;
  Test test;
  bool pair;  // both operands are shown
  const char* key;
};

constexpr std::array<Singularity, 12> kSingularities{{
    {"sqrt", [](const Point& p) { return p.x == 0; }, false, "rules.slope_sqrt"},
    {"rsqrt reciprocal log log2 log10", [](const Point& p) { return p.x == 0; }, false, "rules.slope_at_zero"},
    {"log1p", [](const Point& p) { return p.x == -1; }, false, "rules.slope_log1p"},
    {"pow", [](const Point& p) { return p.x == 0 && p.y < 1 && p.y != 0; }, true, "rules.slope_pow_zero"},
    {"pow", [](const Point& p) { return p.x < 0; }, true, "rules.slope_pow_negative"},
    {"acos asin atanh erfinv", [](const Point& p) { return std::abs(p.x) == 1; }, false, "rules.slope_at_one"},
    {"acosh", [](const Point& p) { return p.x == 1; }, false, "rules.slope_acosh"},
    {"logit", [](const Point& p) { return p.x == 0 || p.x == 1; }, false, "rules.slope_logit"},
    {"atan2 hypot", [](const Point& p) { return p.x == 0 && p.y == 0; }, true, "rules.slope_at_origin"},
    {"div true_divide", [](const Point& p) { return p.y == 0; }, true, "rules.slope_div"},
    {"xlogy", [](const Point& p) { return p.y == 0; }, true, "rules.slope_xlogy"},
    {"logaddexp logaddexp2", [](const Point& p) { return std::isinf(p.x) && p.x == p.y; }, true,
     "rules.slope_logaddexp"},
}};

Answer singular_point(const Site& forward) {
  for (const Singularity& rule : kSingularities) {
    if (!forward.is(rule.kernels) || forward.call().inputs.size() < (rule.pair ? 2 : 1)) continue;
    const std::optional<Matches> matches = forward.find(rule.test);
    if (!matches) continue;
    const Point& at = matches->first;
    return Message{rule.key,
                   {{"op", forward.subject()},
                    {"x", at.x},
                    {"y", when(rule.pair, at.y)},
                    {"place", forward.place(at, rule.test)}}};
  }
  return std::nullopt;
}

std::int64_t zeros_in(const ArrayView& array) {
  std::int64_t zeros = 0;
  for (std::int64_t i = 0, count = array.count(); i < count; ++i) zeros += array.at(i) == 0 ? 1 : 0;
  return zeros;
}

Answer singular_result(const Site& forward) {
  if (forward.call().outputs.empty() || forward.call().inputs.empty()) return std::nullopt;
  const Operand& output = forward.call().outputs[0];
  const Stats& stats = forward.stats(output);
  if (forward.is("logsumexp logcumsumexp") && stats.negative_inf > 0) {
    return Message{"rules.slope_masked_row",
                   {{"op", forward.name()},
                    {"masked", stats.negative_inf},
                    {"rows", stats.count},
                    {"mask", mask_note(forward.call().inputs[0])}}};
  }
  const bool spread = forward.is("std std_mean");
  if (!spread && !forward.is("norm vector_norm dist cdist_forward pdist_forward euclidean_dist")) return std::nullopt;
  if (const std::int64_t zeros = zeros_in(output.array); zeros > 0) {
    return Message{"rules.slope_zero_norm",
                   {{"op", forward.subject()}, {"zeros", zeros}, {"count", stats.count}, {"is_std", spread}}};
  }
  const double order = forward.number("ord p").value_or(2);
  if (order >= 1 || zeros_in(forward.call().inputs[0].array) == 0) return std::nullopt;
  return Message{"rules.slope_low_order", {{"op", forward.subject()}, {"order", order}}};
}

Answer repeated_values(const Site& forward) {
  if (!forward.is("eigh eig symeig svd") || forward.call().outputs.empty()) return std::nullopt;
  // The values have one dimension fewer than the vectors, in whatever order a framework returns them.
  const Operand& values =
      *std::ranges::min_element(forward.call().outputs, {}, [](const Operand& output) { return output.array.rank; });
  const ArrayView& array = values.array;
  if (array.rank == 0) return std::nullopt;
  const std::int64_t n = array.shape[array.rank - 1];
  const auto answer = [&](const char* key, std::int64_t index) {
    return Message{key,
                   {{"op", forward.name()},
                    {"is_svd", forward.is("svd")},
                    {"index", index % n},
                    {"matrix", when(array.count() > n, index / n)}}};
  };
  // An exact tie is the surer cause, so look for one before settling for values that differ by rounding.
  for (const double tolerance : {0.0, 4 * epsilon(array.dtype)}) {
    for (std::int64_t i = 1, count = array.count(); i < count; ++i) {
      const double value = array.at(i);
      if (i % n == 0 || !(std::abs(value - array.at(i - 1)) <= tolerance * std::abs(value))) continue;
      return answer("rules.slope_repeated_values", i).with({{"previous", i % n - 1}, {"value", value}});
    }
  }
  for (std::int64_t i = 0, count = array.count(); forward.is("svd") && i < count; ++i) {
    if (array.at(i) == 0) return answer("rules.slope_zero_singular_value", i);
  }
  return std::nullopt;
}

}  // namespace

Message in_gradient(const Site& forward, const Site& site, const Message& inner) {
  const std::vector<Parameter> context{{"op", forward.name()}, {"inner", inner}, {"operands", forward.operands()}};
  if (forward.is("custom_function")) return {"rules.gradient_custom", context};
  if (in_family(inner, "labels")) return inner;
  if (in_family(inner, "overflow")) return Message{"rules.gradient_overflow", context}.with(limits_of(site.dtype()));
  for (const auto rule : {repeated_values, singular_point, singular_result}) {
    if (Answer answer = rule(forward)) return *answer;
  }
  return {in_family(inner, "domain pole division") ? "rules.gradient_singular" : "rules.gradient_other", context};
}

Message in_hidden_branch(const Evidence& evidence, const Message& inner) {
  return {"rules.hidden_branch",
          {{"inner", inner},
           {"op", evidence.hidden_by},
           {"at", evidence.hidden_at},
           {"computed", evidence.source == Source::operation}}};
}

}  // namespace firstfault::rules
