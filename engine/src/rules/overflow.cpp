// Results too large for their type.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "rules/families.h"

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

Explanation too_large(const Site& site, const std::string& what) {
  const DType dtype = site.dtype();
  const std::string cause = text(what, "; ", limit_of(dtype), ".");
  if (is_narrow(dtype)) {
    return {
        "FF0202", cause,
        "Do this operation in float32 (call .float() on its operands, outside autocast), use bfloat16, or scale the "
        "operands down first."};
  }
  return {"FF0204", cause,
          "Find out why the operands are so large: look for unscaled inputs, placeholder values and growing weights. "
          "If the size is real, scale them down first or work with logarithms."};
}

Answer exponential(const Site& site, const Point& at) {
  const DType dtype = site.dtype();
  const double log_max = std::log(info(dtype).max);
  if (site.is("pow")) {
    const double log_size = at.y * std::log(std::abs(at.x));
    if (!(log_size >= log_max - epsilon(dtype))) return std::nullopt;
    const std::string what = text(site.subject(), " raises ", at.x, " to the power ", at.y, site.place(at, nullptr));
    if (std::abs(at.y) <= 4) return too_large(site, what);
    return Explanation{"FF0201", text(what, "; ", limit_of(dtype), "."),
                       "Clamp the base or the exponent, or work with exponent * log(base)."};
  }
  const bool even = site.is("sinh cosh i0 i1");
  const double edge = site.is("exp2") ? log_max / std::numbers::ln2 : even ? log_max + std::numbers::ln2 : log_max;
  // Some builds compute sinh and cosh through exp, and overflow where it does.
  if ((even ? std::abs(at.x) + 1 : at.x) < edge * (1 - epsilon(dtype))) return std::nullopt;
  return Explanation{
      "FF0201",
      text(site.subject(), " is given ", at.x, site.place(at, nullptr), ", and overflows ", info(dtype).name,
           " beyond ", edge, "."),
      "Clamp the argument, or use a form that cannot overflow: logsumexp, softplus, log_softmax or tanh. "
      "If the argument is far too large, look for an unscaled input."};
}

Answer element_wise(const Site& site, const Point& at) {
  if (!std::isfinite(at.x) || !std::isfinite(at.y) || !std::isfinite(at.z)) return std::nullopt;
  if (site.is("exp exp2 expm1 sinh cosh i0 i1 pow")) return exponential(site, at);
  const double factor = site.number("alpha value").value_or(1);
  const auto formula = [&](double value, const std::string& written) -> Answer {
    if (!exceeds(std::abs(value), site.dtype())) return std::nullopt;
    return too_large(site, text(site.subject(), " computes ", written, site.place(at, nullptr)));
  };
  const auto scaled = [&](double value) { return factor == 1 ? text(value) : text(factor, " * ", value); };
  if (site.is(kCasts)) {
    if (!exceeds(std::abs(at.x), site.dtype())) return std::nullopt;
    return too_large(site,
                     text(site.name(), " converts ", at.x, site.place(at, nullptr), " to ", info(site.dtype()).name));
  }
  if (site.is("add")) return formula(std::abs(at.x) + std::abs(factor * at.y), text(at.x, " + ", scaled(at.y)));
  if (site.is("sub")) return formula(std::abs(at.x) + std::abs(factor * at.y), text(at.x, " - ", scaled(at.y)));
  if (site.is("rsub")) return formula(std::abs(at.y) + std::abs(factor * at.x), text(at.y, " - ", scaled(at.x)));
  if (site.is("mul")) return formula(std::max(std::abs(at.x * at.y), std::abs(at.y)), text(at.x, " * ", at.y));
  if (site.is("square")) return formula(at.x * at.x, text(at.x, " * ", at.x));
  if (site.is("div true_divide floor_divide")) return formula(at.x / at.y, text(at.x, " / ", at.y));
  if (site.is("reciprocal")) return formula(1 / at.x, text("1 / ", at.x));
  if (site.is("addcmul addcdiv")) {
    const double term = site.is("addcmul") ? at.y * at.z : at.y / at.z;
    return formula(std::abs(at.x) + std::abs(term) * std::max(1.0, std::abs(factor)),
                   text(at.x, " + ", scaled(at.y), site.is("addcmul") ? " * " : " / ", at.z));
  }
  return std::nullopt;
}

// The most that a kernel which combines many values could have reached on the way; 0 for one that is not known.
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

  std::string sizes;
  int shown = 0;
  for (const Operand& operand : site.call().inputs) {
    if (operand.literal || !is_float(operand.array.dtype) || shown == 4) continue;
    const Stats& stats = site.stats(operand);
    sizes += text(shown++ > 0 ? ", " : "", operand.name, " has ", counted(stats.count, "value"), " of size up to ",
                  peak(stats));
  }
  const std::string did =
      exact && exceeds(std::abs(terms->sum), site.dtype()) ? text(" should give ", terms->sum) : " overflows";
  const std::string what = text(site.name(), did, " (", sizes, ")");
  if (!site.is("prod cumprod det")) return too_large(site, what);
  return Explanation{"FF0201", text(what, "; ", limit_of(site.dtype()), "."),
                     "Add logarithms instead of multiplying: x.log().sum(), or slogdet for a determinant."};
}

}  // namespace

Answer overflow(const Site& site) {
  if (site.result() == nullptr) return std::nullopt;
  const std::optional<Point>& at = site.birth();
  return at ? element_wise(site, *at) : accumulated(site);
}

}  // namespace firstfault::rules
