#include "firstfault/history.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "divergence/climb.h"
#include "divergence/range_test.h"

namespace firstfault {

using namespace divergence;

namespace {

constexpr std::size_t kTiers = 8;
constexpr std::size_t kTierPoints = 64;
constexpr std::size_t kMerged = 4;

// Keeps points in a ring whose slots keep their memory, so that a step allocates nothing.
class Tier {
 public:
  [[nodiscard]] std::size_t size() const { return size_; }
  const Point& operator[](std::size_t i) const { return slots_[(head_ + i) % kTierPoints]; }

  Point& push() {
    if (slots_.size() < kTierPoints) slots_.emplace_back();
    return slots_[(head_ + size_++) % kTierPoints];
  }

  Point& pop() {
    --size_;
    return slots_[std::exchange(head_, (head_ + 1) % kTierPoints)];
  }

 private:
  std::vector<Point> slots_;
  std::size_t head_ = 0;
  std::size_t size_ = 0;
};

void merge(Point& into, const Point& later) {
  into.loss = std::fmax(into.loss, later.loss);
  into.gradient = std::fmax(into.gradient, later.gradient);
  into.learning_rate = std::fmax(into.learning_rate, later.learning_rate);
  into.input_scale = std::fmax(into.input_scale, later.input_scale);
  into.input_shape = later.input_shape;
  into.norms.resize(std::max(into.norms.size(), later.norms.size()));
  for (std::size_t i = 0; i < later.norms.size(); ++i) into.norms[i] = std::max(into.norms[i], later.norms[i]);
}

void fill(Point& point, const Observation& observation, std::span<const double> norms) {
  static_cast<Observation&>(point) = observation;
  point.loss = std::isfinite(observation.loss) ? std::abs(observation.loss) : Observation::kUnknown;
  point.norms.resize(norms.size());
  double squares = 0;
  for (std::size_t i = 0; i < norms.size(); ++i) {
    squares += norms[i] * norms[i];
    point.norms[i] = static_cast<float>(std::min<double>(norms[i], std::numeric_limits<float>::max()));
  }
  point.gradient = std::isfinite(squares) && !norms.empty() ? std::sqrt(squares) : Observation::kUnknown;
  if (std::isnan(point.gradient)) point.norms.clear();
}

// Keeps the history as it was when the warning fell due, since the onset's detail is merged away later.
struct Episode {
  std::vector<Point> points;
  Signal signal;
  Climb climb;
  int calm_steps = 0;
};

}  // namespace

struct History::State {
  std::array<Tier, kTiers> tiers;  // the newest first
  Point first;                     // the first loss and gradient norm that were known
  std::int64_t loss_votes = 0;     // steps with a loss, less those without
  std::int64_t last_step = 0;
  double examined = 0;  // the size at the last search for a climb
  bool warned = false;
  std::optional<Episode> episode;
  RangeTest sweep;

  [[nodiscard]] Signal signal() const { return loss_votes >= 0 ? Signal::loss : Signal::gradient; }

  Point& push() {
    std::size_t full = 0;
    while (full < kTiers && tiers[full].size() == kTierPoints) ++full;
    if (full == kTiers) tiers[--full].pop();
    for (; full > 0; --full) {
      Point& merged = tiers[full].push();
      std::swap(merged, tiers[full - 1].pop());
      for (std::size_t i = 1; i < kMerged; ++i) merge(merged, tiers[full - 1].pop());
    }
    return tiers[0].push();
  }

  [[nodiscard]] std::vector<const Point*> known_points() const {
    std::vector<const Point*> points;
    for (std::size_t tier = kTiers; tier-- > 0;) {
      for (std::size_t i = 0; i < tiers[tier].size(); ++i) {
        if (!std::isnan(size_of(tiers[tier][i], signal()))) points.push_back(&tiers[tier][i]);
      }
    }
    return points;
  }

  void follow_episode(const Point& point) {
    if (!episode) return;
    const double size = size_of(point, episode->signal);
    if (std::isnan(size)) return;
    episode->climb.top = std::max(episode->climb.top, size);
    const bool calm =
        size < std::max(episode->climb.usual, size_of(first, episode->signal)) * kAfterOverflow.over_first;
    episode->calm_steps = calm ? episode->calm_steps + 1 : 0;
    if (episode->calm_steps == 3) episode.reset();
  }

  // Searches only when the size is past the threshold and has doubled, so that a run with large values pays nothing.
  bool warning_due(double size) {
    if (size < examined / 100) examined = size;
    const double first_size = size_of(first, signal());
    if (size < std::max({kWhileFinite.size, first_size * kWhileFinite.over_first, 2 * examined})) return false;
    examined = size;
    const std::vector<const Point*> points = known_points();
    const std::optional<Climb> climb = find_climb(points, signal(), first_size, kWhileFinite);
    if (!climb) return false;
    Episode found{.points = {}, .signal = signal(), .climb = *climb};
    for (const Point* point : points) found.points.push_back(*point);
    episode = std::move(found);
    warned = true;
    return true;
  }
};

InputShape InputShape::of(std::span<const std::int64_t> sizes) {
  InputShape shape{.id = 1};
  for (const std::int64_t size : sizes) shape.id = shape.id * 1'000'003 + static_cast<std::uint64_t>(size);
  if (sizes.size() <= kMaxRank) {
    shape.rank = static_cast<int>(sizes.size());
    std::ranges::copy(sizes, shape.sizes.begin());
  }
  return shape;
}

History::History() : state_(std::make_unique<State>()) {}
History::History(History&&) noexcept = default;
History& History::operator=(History&&) noexcept = default;
History::~History() = default;

bool History::add(const Observation& observation, std::span<const double> norms) {
  State& state = *state_;
  Point& point = state.push();
  fill(point, observation, norms);
  state.sweep.add(observation.learning_rate);
  if (std::isnan(state.first.loss)) state.first.loss = point.loss;
  if (std::isnan(state.first.gradient)) state.first.gradient = point.gradient;
  if (!std::isnan(point.loss)) {
    ++state.loss_votes;
  } else if (std::isnan(observation.loss) && !std::isnan(point.gradient)) {
    --state.loss_votes;
  }

  const double size = size_of(point, state.signal());
  if (std::isnan(size)) return false;
  state.last_step = point.step;
  state.follow_episode(point);
  return !state.warned && state.warning_due(size);
}

bool History::sweeps() const { return state_->sweep.is_going(); }

std::optional<Divergence> History::diverged(std::span<const std::string> names, bool overflowed) const {
  const State& state = *state_;
  std::vector<const Point*> points;
  if (const std::optional<Episode>& episode = state.episode) {
    for (const Point& point : episode->points) points.push_back(&point);
    return describe(points, episode->signal, episode->climb, state.last_step, names, overflowed);
  }
  points = state.known_points();
  const Signal signal = state.signal();
  std::optional<Climb> climb =
      find_climb(points, signal, size_of(state.first, signal), overflowed ? kAfterOverflow : kWhileFinite);
  if (!climb && overflowed && signal == Signal::loss) climb = find_climb_after_leap(points, state.first.loss);
  if (!climb) return std::nullopt;
  return describe(points, signal, *climb, state.last_step, names, overflowed);
}

std::size_t History::entries() const {
  std::size_t count = 0;
  for (const Tier& tier : state_->tiers) count += tier.size();
  return count;
}

}  // namespace firstfault
