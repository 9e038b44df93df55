#include "firstfault/first_difference.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

namespace firstfault {
namespace {

constexpr double kRounding = 1e-4;
constexpr double kVisible = 1e-2;

// Holds the same updates of both runs.
struct Pair {
  Row a;
  Row b;

  // Relative to the larger. A value that only one run knows says nothing.
  [[nodiscard]] double gap(std::size_t column) const {
    const double one = a.values[column];
    const double other = b.values[column];
    if (one == other || std::isnan(one) || std::isnan(other)) return 0;
    return std::abs(one - other) / std::max(std::abs(one), std::abs(other));
  }

  [[nodiscard]] Contrast contrast(std::size_t column) const {
    return {{a.first_step, a.last_step}, a.values[column], b.values[column]};
  }

  [[nodiscard]] std::optional<Contrast> difference(std::size_t column) const {
    return gap(column) > 0 ? std::optional(contrast(column)) : std::nullopt;
  }

  [[nodiscard]] std::vector<double> gaps(std::size_t first, std::size_t count) const {
    std::vector<double> found(count);
    for (std::size_t at = 0; at < count; ++at) found[at] = gap(first + at);
    return found;
  }
};

// Joins rows until both runs' spans end together.
std::vector<Pair> line_up(std::span<const Row> a, std::span<const Row> b) {
  std::vector<Pair> pairs;
  for (std::size_t i = 0, j = 0; i < a.size() && j < b.size(); ++i, ++j) {
    Pair pair{a[i], b[j]};
    while (pair.a.end != pair.b.end) {
      const bool a_lags = pair.a.end < pair.b.end;
      if (a_lags ? ++i == a.size() : ++j == b.size()) return pairs;
      (a_lags ? pair.a : pair.b).absorb(a_lags ? a[i] : b[j]);
    }
    pairs.push_back(std::move(pair));
  }
  return pairs;
}

// Returns the end of the updates among which the first difference lies.
std::uint64_t compare_marks(const Series& a, const Series& b, FirstDifference& difference) {
  std::uint32_t next_step = 0;
  for (std::size_t i = 0, j = 0; i < a.marks.size() && j < b.marks.size();) {
    const Checkmark& one = a.marks[i];
    const Checkmark& other = b.marks[j];
    i += one.end <= other.end ? 1 : 0;
    j += other.end <= one.end ? 1 : 0;
    if (one.end != other.end) continue;
    if (one.digest != other.digest) {
      difference.steps = {one.end == difference.agreed + 1 ? one.step : std::min(next_step, one.step), one.step};
      return one.end;
    }
    difference.agreed = one.end;
    next_step = one.step + 1;
  }
  return difference.agreed;
}

std::size_t count_differing(std::span<const double> gaps) {
  return static_cast<std::size_t>(std::ranges::count_if(gaps, [](double gap) { return gap > 0; }));
}

std::size_t widest(std::span<const double> gaps) {
  return static_cast<std::size_t>(std::ranges::max_element(gaps) - gaps.begin());
}

bool stands_out(std::span<const double> gaps) {
  const double most = gaps[widest(gaps)];
  return most > 0 && std::ranges::count_if(gaps, [&](double gap) { return gap * 3 > most; }) == 1;
}

// Weights that were changed between two updates are seen only in the row after their gradients.
std::optional<Suspect> find_suspect(const Pair& pair, const Pair* next, std::size_t layers) {
  const std::size_t first_weight = kFirstLayer + layers;
  const auto by_weights = [&](const Pair& where, std::span<const double> gaps) {
    const Clue clue = count_differing(gaps) == 1 ? Clue::kOnlyWeights : Clue::kMostWeights;
    return Suspect{widest(gaps), clue, where.contrast(first_weight + widest(gaps))};
  };
  if (const auto weights = pair.gaps(first_weight, layers); count_differing(weights) > 0) {
    return by_weights(pair, weights);
  }
  const std::vector<double> gradients = pair.gaps(kFirstLayer, layers);
  if (count_differing(gradients) == 0) return std::nullopt;
  if (pair.a.values[kLoss] == pair.b.values[kLoss] && pair.a.end == pair.a.begin + 1) {
    std::size_t last = layers - 1;
    while (gradients[last] == 0) --last;
    return Suspect{last, Clue::kFirstGradient, pair.contrast(kFirstLayer + last)};
  }
  if (next != nullptr && pair.gap(kInputScale) == 0) {
    if (const auto weights = next->gaps(first_weight, layers); stands_out(weights)) return by_weights(*next, weights);
  }
  return Suspect{widest(gradients), Clue::kMostGradient, pair.contrast(kFirstLayer + widest(gradients))};
}

}  // namespace

FirstDifference find_first_difference(const Series& a, const Series& b, bool same_layers) {
  FirstDifference difference;
  const std::uint64_t end = compare_marks(a, b, difference);
  if (!difference.steps) return difference;

  const std::size_t layers = same_layers && a.layers == b.layers ? a.layers : 0;
  const std::vector<Pair> pairs = line_up(a.rows, b.rows);
  const auto from = std::ranges::find_if(pairs, [&](const Pair& pair) { return pair.a.end > difference.agreed; });
  const auto visible = std::find_if(from, pairs.end(), [](const Pair& pair) {
    return std::max(pair.gap(kLoss), pair.gap(kGradientNorm)) > kVisible;
  });
  if (visible != pairs.end()) {
    difference.visible = {std::max(visible->a.first_step, difference.steps->first), visible->a.last_step};
  }
  for (auto pair = from; pair != pairs.end() && pair->a.begin < end; ++pair) {
    const std::vector<double> gaps = pair->gaps(0, kFirstLayer + 2 * layers);
    if (count_differing(gaps) == 0) continue;
    difference.loss = pair->difference(kLoss);
    difference.learning_rate = pair->difference(kLearningRate);
    difference.input_scale = pair->difference(kInputScale);
    difference.rounding = gaps[widest(gaps)] < kRounding;
    if (layers > 0) difference.suspect = find_suspect(*pair, pair + 1 == pairs.end() ? nullptr : &pair[1], layers);
    break;
  }
  return difference;
}

}  // namespace firstfault
