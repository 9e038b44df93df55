// Tells a blow-up from noise, from a spike and from a jump to a new level. Heights are sizes in decades.
#include "divergence/climb.h"

#include <algorithm>
#include <cmath>

namespace firstfault::divergence {
namespace {

constexpr double kSmallest = 1e-6;
constexpr double kRung = 0.5;
// Healthy runs drift by orders of magnitude, so a climb that takes longer than this must be as high as for a warning.
constexpr std::int64_t kSlowSteps = 100;
// Only a climb shorter than this may consist of two jumps.
constexpr std::int64_t kBriefSteps = 8;

// A leap takes the learning rate this many times past any that the run has had, and then the loss past its usual sizes.
constexpr double kLeap = 10;
// A warm-up that starts near 0 multiplies the rate by any factor in its first steps.
constexpr std::size_t kPointsBeforeLeap = 4;

using Heights = std::vector<double>;

// Returns the highest of each point and the two before it, so that a climb which oscillates is still one climb.
Heights envelope(const Heights& heights) {
  Heights result = heights;
  for (std::size_t i = 1; i < heights.size(); ++i) {
    result[i] = std::max({heights[i], heights[i - 1], heights[i > 1 ? i - 2 : 0]});
  }
  return result;
}

std::optional<std::size_t> last_below(const Heights& heights, double level) {
  for (std::size_t i = heights.size(); i-- > 0;) {
    if (heights[i] <= level) return i;
  }
  return std::nullopt;
}

// Walks down from the top, rung by rung, until the next rung lies far longer ago than the climb has lasted.
std::optional<std::size_t> find_foot(Points points, const Heights& upper) {
  std::optional<std::size_t> foot = last_below(upper, upper.back() - 2);
  while (foot) {
    const std::optional<std::size_t> lower = last_below(upper, upper[*foot] - kRung);
    if (!lower) break;
    const std::int64_t lasted = points.back()->step - points[*foot]->step;
    if (points[*foot]->step - points[*lower]->step > lasted + 4) break;
    foot = lower;
  }
  return foot;
}

double median(Heights heights) {
  const auto middle = heights.begin() + (std::ssize(heights) - 1) / 2;
  std::ranges::nth_element(heights, middle);
  return *middle;
}

struct Band {
  double middle;
  double edge;
};

Band usual_band(const Heights& upper, std::size_t foot) {
  const auto before = std::span(upper).first(foot + 1).last(std::min(foot + 1, kUsualPoints));
  Heights heights(before.begin(), before.end());
  const double middle = median(heights);
  for (double& height : heights) height = std::abs(height - middle);
  return {middle, middle + std::clamp(4 * median(heights), 0.05, 1.5)};
}

// A jump to a new level is one large rise, and a drift slows down. A blow-up rises again and again, up to the end.
bool keeps_rising(Points points, const Heights& upper, std::size_t start, double edge) {
  const std::int64_t lasted = points.back()->step - points[start]->step;
  double highest = edge;
  double at_half = edge;
  double at_two_thirds = edge;
  double largest_rise = 0;
  double second_rise = 0;
  double largest_late_rise = 0;
  for (std::size_t i = start; i < upper.size(); ++i) {
    const double rise = upper[i] - highest;
    second_rise = std::max(second_rise, std::min(rise, largest_rise));
    largest_rise = std::max(largest_rise, rise);
    highest = std::max(highest, upper[i]);
    const std::int64_t elapsed = points[i]->step - points[start]->step;
    if (2 * elapsed <= lasted) at_half = highest;
    if (3 * elapsed <= 2 * lasted) {
      at_two_thirds = highest;
    } else {
      largest_late_rise = std::max(largest_late_rise, rise);
    }
  }
  const double top = upper.back();
  const double jumps = largest_rise + (lasted >= kBriefSteps ? second_rise : 0);
  const double late_jump = lasted >= 4 * kBriefSteps ? largest_late_rise : 0;
  return top - edge - jumps >= 2 && top - at_half >= 2 * kRung && top - at_two_thirds - late_jump >= kRung;
}

// In a deep network the growth compounds: a step or two above the usual sizes, then one huge one, then the overflow.
bool explodes(const Heights& upper, double edge) {
  const double before = upper[upper.size() - 2];
  return before >= edge + kRung && upper.back() >= before + 4;
}

std::optional<std::size_t> recent_leap(Points points) {
  double highest = 0;
  for (std::size_t i = 0; i < points.size(); ++i) {
    const bool recent = i >= kPointsBeforeLeap && points.back()->step - points[i]->step <= kBriefSteps;
    if (recent && highest > 0 && points[i]->learning_rate >= highest * kLeap) return i;
    highest = std::fmax(highest, points[i]->learning_rate);
  }
  return std::nullopt;
}

}  // namespace

std::optional<Climb> find_climb_after_leap(Points points, double first_loss) {
  const std::optional<std::size_t> leap = recent_leap(points);
  if (!leap || *leap + 1 == points.size()) return std::nullopt;
  const std::size_t start = *leap + 1;  // a step's loss comes before its update
  std::vector<double> before;
  for (const Point* point : points.first(start).last(std::min(start, kUsualPoints))) before.push_back(point->loss);
  const double edge = std::max(std::ranges::max(before), kSmallest);
  const auto highest = [](Points some) { return std::ranges::max(some, {}, &Point::loss)->loss; };
  const Points after = points.subspan(start);
  const double top = highest(after);
  const double healthy = std::max({edge, first_loss, 1.0});
  const bool at_once = highest(after.first(std::min<std::size_t>(after.size(), 2))) >= 3 * edge;
  const bool lasts = after.back()->loss >= 3 * healthy;
  if (!at_once || !lasts || top < kLeap * healthy) return std::nullopt;
  return Climb{.start = start, .usual = std::max(median(before), kSmallest), .top = top};
}

std::optional<Climb> find_climb(Points points, Signal signal, double first_size, const Threshold& threshold) {
  if (points.empty()) return std::nullopt;
  Heights heights;
  heights.reserve(points.size());
  for (const Point* point : points) heights.push_back(std::log10(std::max(size_of(*point, signal), kSmallest)));
  const Heights upper = envelope(heights);
  const double top = std::pow(10.0, upper.back());
  if (top < threshold.size || top < first_size * threshold.over_first) return std::nullopt;

  const std::optional<std::size_t> foot = find_foot(points, upper);
  if (!foot) return std::nullopt;
  const Band band = usual_band(upper, *foot);
  const std::size_t start = last_below(upper, band.edge).value_or(*foot) + 1;
  if (points.size() - start < threshold.points) return std::nullopt;
  const bool rising = keeps_rising(points, upper, start, band.edge);
  if (!rising && !(threshold.may_explode && explodes(upper, band.edge))) return std::nullopt;

  // Gradients also grow on the way to a singular point, which is then the better answer.
  const bool doubtful = signal == Signal::gradient || points.back()->step - points[start]->step > kSlowSteps;
  if (upper.back() - band.edge < std::log10(doubtful ? kWhileFinite.growth : threshold.growth)) return std::nullopt;
  return Climb{.start = start, .usual = std::pow(10.0, band.middle), .top = top};
}

}  // namespace firstfault::divergence
