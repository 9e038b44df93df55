// Explains a softmax over a row that is masked entirely.
#include <cmath>

#include "rules/rule.h"

namespace firstfault::rules {
namespace {

struct Rows {
  std::int64_t total = 0;
  std::int64_t masked = 0;
  std::string first;  // "3, :, 5"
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
    for (int outer = array.rank - 1; outer >= 0; --outer) {
      rows.first.insert(0, outer == axis ? ":" : std::to_string(start % array.shape[outer]));
      if (outer > 0) rows.first.insert(0, ", ");
      start /= array.shape[outer];
    }
  }
  return rows;
}

Answer fully_masked(const char* key, const ParameterValue& op, const Operand& operand, const Rows& rows) {
  if (rows.masked == 0) return std::nullopt;
  return Message{
      key,
      {{"op", op}, {"masked", rows.masked}, {"rows", rows.total}, {"first", rows.first}, {"mask", mask_note(operand)}}};
}

}  // namespace

Answer masked_rows(const Site& site) {
  if (!site.made_nan() || site.call().inputs.empty()) return std::nullopt;
  if (site.is("softmax log_softmax safe_softmax")) {
    const Operand& scores = site.call().inputs[0];
    const double dim = site.number("dim axis").value_or(-1);
    if (!(std::abs(dim) <= ArrayView::kMaxRank)) return std::nullopt;
    const int axis = static_cast<int>(dim) + (dim < 0 ? std::max(scores.array.rank, 1) : 0);
    return fully_masked("rules.masked_row", site.subject(), scores, rows_filled_with(scores.array, axis, -HUGE_VAL));
  }
  if (!site.mentions("attention") && !site.mentions("transformer") && !site.is("masked_softmax")) return std::nullopt;
  const Operand* mask = site.input("attn_mask attn_bias mask");
  if (mask == nullptr) return std::nullopt;
  // A boolean `attn_mask` marks what takes part, and a boolean `mask` what does not.
  const double hidden = is_float(mask->array.dtype) ? -HUGE_VAL : mask->name == "mask" ? 1 : 0;
  return fully_masked("rules.masked_attention", site.name(), *mask,
                      rows_filled_with(mask->array, mask->array.rank - 1, hidden));
}

}  // namespace firstfault::rules
