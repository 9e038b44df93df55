// Masks that cover too much, or that reach a result.
#include <cmath>

#include "rules/families.h"

namespace firstfault::rules {
namespace {

struct Rows {
  std::int64_t total = 0;
  std::int64_t masked = 0;
  std::string first;  // "[3, :, 5]"
};

Rows rows_filled_with(const ArrayView& array, int axis, double value) {
  Rows rows;
  if (array.count() == 0 || axis < 0 || axis >= std::max(array.rank, 1)) return rows;
  const std::int64_t length = array.rank == 0 ? 1 : array.shape[axis];
  std::int64_t step = 1;
  for (int inner = axis + 1; inner < array.rank; ++inner) step *= array.shape[inner];
  rows.total = array.count() / length;
  for (std::int64_t row = 0; row < rows.total; ++row) {
    std::int64_t start = row / step * step * length + row % step;
    std::int64_t filled = 0;
    while (filled < length && array.at(start + filled * step) == value) ++filled;
    if (filled < length || rows.masked++ > 0) continue;
    for (int each = array.rank - 1; each >= 0; --each) {
      const std::string coordinate = each == axis ? ":" : std::to_string(start % array.shape[each]);
      rows.first = text(each > 0 ? ", " : "", coordinate, rows.first);
      start /= array.shape[each];
    }
    rows.first = text("[", rows.first, "]");
  }
  return rows;
}

Answer fully_masked(const Operand& operand, const Rows& rows, const char* what, const std::string& who) {
  if (rows.masked == 0) return std::nullopt;
  const std::string which = rows.masked == 1
                                ? text("row ", rows.first)
                                : text(rows.masked, " of ", rows.total, " rows, starting with ", rows.first, ",");
  return Explanation{"FF0203",
                     text("Every score in ", which, " is ", what, mask_note(operand), ", so ", who, " divides 0 by 0."),
                     "Keep at least one position of each sequence unmasked, or drop empty sequences."};
}

}  // namespace

Answer masked_rows(const Site& site) {
  if (!site.made_nan() || site.call().inputs.empty()) return std::nullopt;
  if (site.is("softmax log_softmax safe_softmax")) {
    const Operand& scores = site.call().inputs[0];
    const double dim = site.number("dim axis").value_or(-1);
    if (!(std::abs(dim) <= ArrayView::kMaxRank)) return std::nullopt;
    const int axis = static_cast<int>(dim) + (dim < 0 ? std::max(scores.array.rank, 1) : 0);
    return fully_masked(scores, rows_filled_with(scores.array, axis, -HUGE_VAL), "-inf", site.subject());
  }
  if (!site.mentions("attention") && !site.mentions("transformer") && !site.is("masked_softmax")) return std::nullopt;
  const Operand* mask = site.input("attn_mask attn_bias mask");
  if (mask == nullptr) return std::nullopt;
  // A boolean `attn_mask` marks what takes part, and a boolean `mask` what does not.
  const double hidden = is_float(mask->array.dtype) ? -HUGE_VAL : mask->name == "mask" ? 1 : 0;
  return fully_masked(*mask, rows_filled_with(mask->array, mask->array.rank - 1, hidden), "hidden",
                      text("the softmax in ", site.name()));
}

Answer masked_values(const Site& site) {
  const Operand* mask = site.with_inf();
  if (mask == nullptr || !mask->mask || site.result() == nullptr || site.with_nan() != nullptr) return std::nullopt;
  const Stats& stats = site.stats(*mask);
  const std::string cause = text(site.name(), " takes in values that are ", stats.negative_inf > 0 ? "-inf" : "inf",
                                 mask_note(*mask), ": ", stats.inf, " of the ", stats.count, " in its operand.");
  if (site.name().starts_with("cross_entropy") && site.is("sum")) {
    return Explanation{"FF0208", text(cause, " Label smoothing gives every class a share, the masked ones too."),
                       "Turn label smoothing off, or spread it by hand over the classes that are not masked."};
  }
  return Explanation{
      "FF0208", cause,
      "Select the unmasked entries first, or set the masked ones to 0 with masked_fill before they are used."};
}

}  // namespace firstfault::rules
