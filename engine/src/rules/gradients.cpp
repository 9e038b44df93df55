// Bad values born in the backward pass, and those that only the backward pass brings to light.
#include <algorithm>
#include <array>
#include <cmath>

#include "rules/families.h"

namespace firstfault::rules {
namespace {

struct Singularity {
  std::string_view kernels;
  Test test;
  bool pair;  // both operands are shown
  const char* why;
  const char* fix;
};

constexpr const char* kAwayFromZero = "Keep the argument away from 0 before the call, with clamp(min=eps).";

constexpr std::array<Singularity, 12> kSingularities{{
    {"sqrt", [](const Point& p) { return p.x == 0; }, false, "its value is 0 but its slope is infinite",
     "Add an epsilon under the root, as in sqrt(x + 1e-8), or use x.clamp(min=1e-8).sqrt()."},
    {"rsqrt reciprocal log log2 log10", [](const Point& p) { return p.x == 0; }, false, "its slope is infinite",
     kAwayFromZero},
    {"log1p", [](const Point& p) { return p.x == -1; }, false, "its slope is infinite",
     "Keep the argument above -1 with clamp(min=-1 + eps)."},
    {"pow", [](const Point& p) { return p.x == 0 && p.y < 1 && p.y != 0; }, true,
     "a power below 1 has an infinite slope", "Keep the base away from 0, as in (x + 1e-8) ** p."},
    {"pow", [](const Point& p) { return p.x < 0; }, true, "the slope needs the logarithm of a negative base",
     "Keep the base positive, or detach the exponent."},
    {"acos asin atanh erfinv", [](const Point& p) { return std::abs(p.x) == 1; }, false, "its slope is infinite",
     "Clamp the argument to [-1 + eps, 1 - eps]; clamping to [-1, 1] is not enough."},
    {"acosh", [](const Point& p) { return p.x == 1; }, false, "its slope is infinite",
     "Clamp the argument with clamp(min=1 + eps)."},
    {"logit", [](const Point& p) { return p.x == 0 || p.x == 1; }, false, "its slope is infinite",
     "Clamp the probability to [eps, 1 - eps]."},
    {"atan2 hypot", [](const Point& p) { return p.x == 0 && p.y == 0; }, true, "there is no direction to follow",
     "Add an epsilon to one coordinate, or leave out the points at the origin before the call."},
    {"div true_divide", [](const Point& p) { return p.y == 0; }, true, "the divisor is 0",
     "Keep the divisor away from 0 before dividing, with clamp(min=eps)."},
    {"xlogy", [](const Point& p) { return p.y == 0; }, true, "the logarithm's slope is infinite", kAwayFromZero},
    {"logaddexp logaddexp2", [](const Point& p) { return std::isinf(p.x) && p.x == p.y; }, true,
     "its slope subtracts one infinity from the other", "Use a large finite value, such as -1e30, in place of -inf."},
}};

Answer singular_point(const Site& forward) {
  for (const Singularity& rule : kSingularities) {
    if (!forward.is(rule.kernels) || forward.call().inputs.size() < (rule.pair ? 2 : 1)) continue;
    const std::optional<Matches> matches = forward.find(rule.test);
    if (!matches) continue;
    const Point& at = matches->first;
    return Explanation{"FF0301",
                       text(forward.subject(), " was given ", at.x, rule.pair ? text(" and ", at.y) : "",
                            forward.place(at, rule.test), ", where ", rule.why, ", so its gradient is not finite."),
                       rule.fix};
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
    return Explanation{
        "FF0203",
        text("Every score in ", stats.negative_inf, " of ", counted(stats.count, "row"), " of ", forward.name(),
             " is -inf", mask_note(forward.call().inputs[0]), ", so its gradient, a softmax, divides 0 by 0."),
        "Keep at least one position of each row unmasked, or mask with a large finite value."};
  }
  const bool spread = forward.is("std std_mean");
  if (!spread && !forward.is("norm vector_norm dist cdist_forward pdist_forward euclidean_dist")) return std::nullopt;
  if (const std::int64_t zeros = zeros_in(output.array); zeros > 0) {
    return Explanation{"FF0301",
                       text(forward.subject(), " is exactly 0 in ", zeros, " of ", counted(stats.count, "result"),
                            spread ? ", as the values are all equal" : "", ", and its gradient divides by it."),
                       spread ? "Use sqrt(var + 1e-8)." : "Use sqrt((x * x).sum() + 1e-8), or the squared distance."};
  }
  const double order = forward.number("ord p").value_or(2);
  if (order >= 1 || zeros_in(forward.call().inputs[0].array) == 0) return std::nullopt;
  return Explanation{"FF0301", text(forward.subject(), " of order ", order, " has an infinite slope at an entry of 0."),
                     "Add an epsilon to the absolute values before taking the norm."};
}

Answer repeated_values(const Site& forward) {
  if (!forward.is("eigh eig symeig svd") || forward.call().outputs.empty()) return std::nullopt;
  // The values have one dimension fewer than the vectors, in whatever order a framework returns them.
  const Operand& values =
      *std::ranges::min_element(forward.call().outputs, {}, [](const Operand& output) { return output.array.rank; });
  const ArrayView& array = values.array;
  if (array.rank == 0) return std::nullopt;
  const std::int64_t n = array.shape[array.rank - 1];
  const char* kind = forward.is("svd") ? "Singular value" : "Eigenvalue";
  const auto answer = [&](std::int64_t index, const std::string& what, const char* divisor) {
    const std::string batch = array.count() > n ? text(" of matrix ", index / n) : "";
    return Explanation{
        "FF0303", text(kind, what, batch, " ", divisor),
        "If only the values are needed, use eigvalsh or svdvals. Otherwise separate them by adding a small "
        "diagonal of distinct entries; a multiple of the identity leaves them equal."};
  };
  // An exact tie is the surer cause, so look for one before settling for values that differ by rounding.
  for (const double tolerance : {0.0, 4 * epsilon(array.dtype)}) {
    for (std::int64_t i = 1, count = array.count(); i < count; ++i) {
      const double value = array.at(i);
      if (i % n == 0 || !(std::abs(value - array.at(i - 1)) <= tolerance * std::abs(value))) continue;
      const std::string why =
          text("are both ", value, ", and the gradient of ", forward.name(), " divides by their difference.");
      return answer(i, text("s ", i % n - 1, " and ", i % n), why.c_str());
    }
  }
  for (std::int64_t i = 0, count = array.count(); forward.is("svd") && i < count; ++i) {
    if (array.at(i) != 0) continue;
    return answer(i, text(" ", i % n), text("is 0, and the gradient of ", forward.name(), " divides by it.").c_str());
  }
  return std::nullopt;
}

}  // namespace

Explanation in_gradient(const Site& forward, const Site& site, const Explanation& inner) {
  if (forward.is("custom_function")) {
    return {"FF0305", text("The backward method of ", forward.name(), " made the bad value: ", inner.cause),
            text("Change ", forward.name(), ".backward. ", inner.fix)};
  }
  if (among(inner.code, "FF0211 FF0212")) return inner;
  const std::string given =
      forward.call().inputs.empty() ? "" : text(" Its forward operands: ", forward.operands(), ".");
  if (is_overflow(inner)) {
    return {
        "FF0304", text("The gradient of ", forward.name(), " overflows: ", inner.cause, given),
        is_narrow(site.dtype())
            ? "Use a GradScaler or lower the loss scale, or run this part in float32 or bfloat16."
            : "Keep this operation's operands away from extremes, and scale the loss down. Clipping comes too late, "
              "as the overflow is inside the backward pass."};
  }
  for (const auto rule : {repeated_values, singular_point, singular_result}) {
    if (Answer answer = rule(forward)) return *answer;
  }
  const std::string cause = text("In the gradient of ", forward.name(), ", ", inner.cause, given);
  if (!inner.code.starts_with("FF01")) return {inner.code, cause, inner.fix};
  return {"FF0301", cause, "Keep the operands away from the point where the operation has no finite slope."};
}

Explanation in_hidden_branch(const Evidence& evidence, const Explanation& inner) {
  const std::string at = evidence.hidden_at.empty() ? "" : text(" at ", evidence.hidden_at);
  const bool computed = evidence.source == Source::operation;
  return {"FF0302",
          text(inner.cause, " ", evidence.hidden_by, at,
               " keeps the bad value out of the loss, but not out of the backward pass, where a gradient of 0 meets it "
               "and becomes NaN."),
          computed
              ? "Mask before the operation, not only after it: safe = where(ok, x, 1), then where(ok, f(safe), 0). "
                "Or select first: f(x[ok])."
              : "Replace the bad values before anything is computed from them, with nan_to_num, or select the good "
                "entries first; keep the mask as well."};
}

}  // namespace firstfault::rules
