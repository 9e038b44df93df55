// Explains a result that is too large for its type.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "rules/rule.h"

namespace firstfault::rules {
namespace {

constexpr std::string_view kCasts = "to_copy copy cast";
constexpr std::string_view kProducts =
    "mm bmm addmm baddbmm addbmm mv addmv addr dot vdot matmul linear einsum scaled_mm cross trilinear";
constexpr std::string_view kSums =
    "sum nansum cumsum mean trace index_add scatter_add scatter_reduce index_put embedding_dense_backward "
    "embedding_bag nll_loss_forward nll_loss2d_forward log_softmax smooth_l1_loss huber_loss "
    "binary_cross_entropy_with_logits";
constexpr std::string_view kSquares =
    "var std var_mean std_mean mse_loss cdist_forward pdist_forward euclidean_dist dist";

// Rounding can take a result that is just inside the range over the edge.
bool exceeds(double size, DType dtype) { return size >= info(dtype).max * (1 - epsilon(dtype)); }

Message answer(const char* key, const Site& site, const std::vector<Parameter>& parameters) {
  return Message{key, limits_of(site.dtype())}.with(parameters);
}

Answer exponential(const Site& site, const Point& at) {
  const DType dtype = site.dtype();
  const double log_max = std::log(info(dtype).max);
  if (site.is("pow")) {
    const double log_size = at.y * std::log(std::abs(at.x));
    if (!(log_size >= log_max - epsilon(dtype))) return std::nullopt;
    return answer(std::abs(at.y) <= 4 ? "rules.overflow_low_power" : "rules.overflow_power", site,
                  {{"op", site.subject()}, {"base", at.x}, {"exponent", at.y}, {"place", site.place(at)}});
  }
  const bool even = site.is("sinh cosh i0 i1");
  const double edge = site.is("exp2") ? log_max / std::numbers::ln2 : even ? log_max + std::numbers::ln2 : log_max;
  // Some builds compute sinh and cosh through exp, and overflow where it does.
  if ((even ? std::abs(at.x) + 1 : at.x) < edge * (1 - epsilon(dtype))) return std::nullopt;
  return answer("rules.overflow_exponential", site,
                {{"op", site.subject()}, {"value", at.x}, {"edge", edge}, {"place", site.place(at)}});
}

Answer element_wise(const Site& site, const Point& at) {
  if (!std::isfinite(at.x) || !std::isfinite(at.y) || !std::isfinite(at.z)) return std::nullopt;
  if (site.is("exp exp2 expm1 sinh cosh i0 i1 pow")) return exponential(site, at);
  const double factor = site.number("alpha value").value_or(1);
  using Formula = std::vector<ParameterValue>;
  const auto formula = [&](double value, const Formula& terms) -> Answer {
    if (!exceeds(std::abs(value), site.dtype())) return std::nullopt;
    return answer("rules.overflow_formula", site,
                  {{"op", site.subject()}, {"formula", terms}, {"place", site.place(at)}});
  };
  // Lists the terms of `left sign factor * right`, without a factor of 1.
  const auto scaled = [&](double left, const char* sign, Formula right) {
    if (factor != 1) right.insert(right.begin(), {factor, "*"});
    right.insert(right.begin(), {left, sign});
    return right;
  };
  if (site.is(kCasts)) {
    if (!exceeds(std::abs(at.x), site.dtype())) return std::nullopt;
    return answer("rules.overflow_cast", site, {{"op", site.name()}, {"value", at.x}, {"place", site.place(at)}});
  }
  if (site.is("add")) return formula(std::abs(at.x) + std::abs(factor * at.y), scaled(at.x, "+", {at.y}));
  if (site.is("sub")) return formula(std::abs(at.x) + std::abs(factor * at.y), scaled(at.x, "-", {at.y}));
  if (site.is("rsub")) return formula(std::abs(at.y) + std::abs(factor * at.x), scaled(at.y, "-", {at.x}));
  if (site.is("mul")) return formula(std::max(std::abs(at.x * at.y), std::abs(at.y)), {at.x, "*", at.y});
  if (site.is("square")) return formula(at.x * at.x, {at.x, "*", at.x});
  if (site.is("div true_divide floor_divide")) return formula(at.x / at.y, {at.x, "/", at.y});
  if (site.is("reciprocal")) return formula(1 / at.x, {1.0, "/", at.x});
  if (site.is("addcmul addcdiv")) {
    const double term = site.is("addcmul") ? at.y * at.z : at.y / at.z;
    return formula(std::abs(at.x) + std::abs(term) * std::max(1.0, std::abs(factor)),
                   scaled(at.x, "+", {at.y, site.is("addcmul") ? "*" : "/", at.z}));
  }
  return std::nullopt;
}

// Returns the most that a kernel which combines many values could have reached on the way, or 0 for an unknown one.
double reach(const Site& site) {
  double largest = 0;
  double second = 0;
  double total = 0;
  for (const Operand& operand : site.call().inputs) {
    if (operand.literal || !is_float(operand.array.dtype)) continue;
    const Stats& stats = site.stats(operand);
    second = std::max(second, std::min(largest, stats.norm));
    largest = std::max(largest, stats.norm);
    total += stats.norm * std::sqrt(static_cast<double>(stats.count));
  }
  if (site.is(kProducts) || site.mentions("conv")) return largest * second + total;
  if (site.is(kSums) || site.mentions("pool")) return total;
  const double squares = (largest + second) * (largest + second);
  if (site.is("norm vector_norm")) {
    const double order = site.number("ord p").value_or(2);
    return std::isfinite(order) ? std::max(total, std::pow(largest, order)) : 0;
  }
  if (site.is(kSquares) || site.mentions("_norm") || site.mentions("attention")) return squares;
  if (site.is("prod cumprod") && !site.call().inputs.empty()) {
    const Stats& stats = site.stats(site.call().inputs[0]);
    return std::pow(peak(stats), static_cast<double>(stats.count));
  }
  if (site.is("det") && !site.call().inputs.empty()) {
    const ArrayView& matrix = site.call().inputs[0].array;
    return matrix.rank < 2 ? 0 : std::pow(largest, static_cast<double>(matrix.shape[matrix.rank - 1]));
  }
  return 0;
}

Answer accumulated(const Site& site) {
  if (site.with_nan() != nullptr) return std::nullopt;
  // An infinity that came in explains one that goes out, unless the element's own terms say otherwise.
  const std::optional<Terms> terms = site.terms();
  const bool exact = terms && std::isfinite(terms->sum);
  if ((site.with_inf() != nullptr && !exact) || !exceeds(reach(site), site.dtype())) return std::nullopt;

  std::vector<ParameterValue> sizes;
  for (const Operand& operand : site.call().inputs) {
    if (operand.literal || !is_float(operand.array.dtype) || sizes.size() == 4) continue;
    const Stats& stats = site.stats(operand);
    sizes.emplace_back(
        Message{"rules.operand_size", {{"name", operand.name}, {"count", stats.count}, {"peak", peak(stats)}}});
  }
  const double sum = exact ? terms->sum : 0;
  return answer(site.is("prod cumprod det") ? "rules.overflow_product" : "rules.overflow_sum", site,
                {{"op", site.name()}, {"sizes", sizes}, {"sum", when(exceeds(std::abs(sum), site.dtype()), sum)}});
}

}  // namespace

Answer overflow(const Site& site) {
  if (site.result() == nullptr) return std::nullopt;
  const std::optional<Point>& at = site.origin();
  return at ? element_wise(site, *at) : accumulated(site);
}

}  // namespace firstfault::rules
