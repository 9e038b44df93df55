// Finds the updates that lie many times further from the median than the others do. Statistics are checked apart, and
// far more loosely: they describe each client's data, which may well be unlike any other's.
#include <algorithm>
#include <limits>

#include "aggregate/distances.h"
#include "aggregate/validate.h"

namespace firstfault::aggregation {
namespace {

constexpr double kFar = 10;
constexpr double kFartherForStatistics = 100;
// Among a handful of numbers, chance alone often makes one gap ten times another.
constexpr double kFarAmongFew = 30;
constexpr std::int64_t kFewValues = 32;
// Two usual updates are at most 2 usual distances apart, and an outlier at least 9 from either.
constexpr double kUnevenRing = 4;

double upper_median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

// Returns whether the medians are worth computing, which takes another pass.
bool ring_is_uneven(const Table& table, const Survey& survey, const std::vector<bool>& ignored, const Rule& median) {
  std::vector<double> ring(table.rows());
  std::vector<bool> unmeasured(table.tensors());
  for (std::size_t tensor = 0; tensor < table.tensors(); ++tensor) {
    if (ignored[tensor]) continue;
    for (std::size_t row = 0; row < table.rows(); ++row) {
      const double gap = survey.gap(tensor, row);
      ring[row] += gap < 0x1p900 ? gap : 0;
      if (!(gap < 0x1p900)) unmeasured[tensor] = true;
    }
  }
  if (std::ranges::max(ring) > kUnevenRing * kUnevenRing * std::ranges::min(ring)) return true;
  if (std::ranges::find(unmeasured, true) == unmeasured.end()) return false;
  // Masks, which are the same in every update, or huge values.
  const Spread spread = spread_about(table, median, [&](std::size_t tensor) { return unmeasured[tensor]; });
  return std::ranges::any_of(spread, [](const std::vector<WideSum>& sums) {
    return std::any_of(sums.begin(), sums.end() - 1, [](const WideSum& sum) { return sum.scaled() > 0; });
  });
}

double power_of_two(double exponent) { return std::min(std::exp2(exponent), std::numeric_limits<double>::max()); }

Message describe(std::span<const Tensor> tensors, const Spread& spread, std::size_t row, double own, double usual) {
  const auto worst = std::ranges::max_element(spread, {}, [&](const auto& sums) { return log_distance(sums[row]); });
  return {"state.outlier",
          {{"distance", power_of_two(own)},
           {"usual", when(!std::isinf(usual), power_of_two(usual))},
           {"ratio", power_of_two(own - usual)},
           {"tensor", when(tensors.size() > 1, tensors[worst - spread.begin()].name)}}};
}

std::vector<Outlier> far_rows(std::span<const Tensor> tensors, const Table& table, const Survey& survey,
                              std::span<const double> weights, const std::vector<bool>& ignored, double leeway) {
  const std::size_t rows = table.rows();
  const Rule median = Rule::median(rows);
  if (!ring_is_uneven(table, survey, ignored, median)) return {};

  const Spread spread = spread_about(table, median, [&](std::size_t tensor) { return !ignored[tensor]; });
  std::vector<double> distances;
  for (std::size_t row = 0; row <= rows; ++row) {
    WideSum squares;
    for (const auto& sums : spread) squares.merge(sums[row]);
    distances.push_back(log_distance(squares));
  }
  const double size = distances.back();
  distances.pop_back();
  std::int64_t values = 0;
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    if (!ignored[tensor] && is_float(table.at(tensor).dtype)) values += table.at(tensor).count();
  }
  const bool few = values * static_cast<std::int64_t>(rows - 2) < kFewValues;
  const double usual = upper_median(distances), usual_weight = upper_median({weights.begin(), weights.end()});
  // Where most updates are equal, only their own size gives a scale.
  const double limit = std::log2(leeway) + (std::isinf(usual) ? size : usual + std::log2(few ? kFarAmongFew : kFar));

  std::vector<Outlier> outliers;
  for (std::size_t row = 0; row < rows; ++row) {
    // A client with more data takes more steps, and gets further.
    const double more = usual_weight > 0 ? std::max(0.0, std::log2(weights[row]) - std::log2(usual_weight)) : 0;
    if (distances[row] > limit + more / 2) {
      outliers.push_back({row, describe(tensors, spread, row, distances[row], usual)});
    }
  }
  return outliers;
}

}  // namespace

std::vector<Outlier> find_outliers(std::span<const Tensor> tensors, const Table& table, const Survey& survey,
                                   std::span<const double> weights) {
  if (table.rows() < 3) return {};
  std::vector<bool> ignored = find_statistics(tensors, table);
  std::vector<Outlier> outliers = far_rows(tensors, table, survey, weights, ignored, 1);
  ignored.flip();
  for (Outlier& outlier : far_rows(tensors, table, survey, weights, ignored, kFartherForStatistics)) {
    const auto place = std::ranges::lower_bound(outliers, outlier.update, {}, &Outlier::update);
    if (place == outliers.end() || place->update != outlier.update) outliers.insert(place, std::move(outlier));
  }
  return outliers;
}

}  // namespace firstfault::aggregation
