// Finds what changed when a climb began, and which layer went first.
#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "divergence/climb.h"

namespace firstfault::divergence {
namespace {

// Says what changed, and at which point.
struct Trigger {
  Change change = Change::none;
  std::size_t at = 0;
  Message message;
};

Points usual_before(Points points, std::size_t at) { return points.first(at).last(std::min(at, kUsualPoints)); }

double largest(Points points, double Observation::* field) {
  double result = Observation::kUnknown;
  for (const Point* point : points) result = std::fmax(result, point->*field);
  return result;
}

// An unstable direction grows unseen until it outweighs the rest of the loss, so its cause may come a little earlier:
// by as long as the climb then took to grow a thousandfold.
std::size_t earliest_cause(Points points, Signal signal, const Climb& climb) {
  std::size_t high = climb.start;
  while (high + 1 < points.size() && size_of(*points[high], signal) < climb.usual * 1e3) ++high;
  const std::int64_t start = points[climb.start]->step;
  const std::int64_t since = start - std::max<std::int64_t>(points[high]->step - start, 3);
  std::size_t earliest = climb.start - 1;
  while (earliest > 0 && points[earliest - 1]->step >= since) --earliest;
  return std::max<std::size_t>(earliest, 1);
}

std::optional<Trigger> rate_jumped(Points points, std::size_t at) {
  const double before = points[at - 1]->learning_rate;
  const double after = points[at]->learning_rate;
  const bool warming_up =
      at > 1 ? before > points[at - 2]->learning_rate * 1.1 && after < before * 2.5 : after < before * 2.5;
  if (!(after >= before * 1.5) || after <= 0 || warming_up) return std::nullopt;
  return Trigger{Change::learning_rate, at, {"state.rate_rose", {{"before", before}, {"after", after}}}};
}

std::optional<Trigger> scale_jumped(Points points, std::size_t at) {
  const double before = largest(usual_before(points, at), &Observation::input_scale);
  const double after = points[at]->input_scale;
  if (!(after > before * 2)) return std::nullopt;
  return Trigger{Change::input_scale, at, {"state.scale_rose", {{"before", before}, {"after", after}}}};
}

// Shapes that vary all the time say nothing, and nor does an epoch's short last batch that merely came near.
std::optional<Trigger> shape_changed(Points points, std::size_t at, std::size_t start) {
  const InputShape& before = points[at - 1]->input_shape;
  const InputShape& after = points[at]->input_shape;
  std::set<std::uint64_t> seen;
  for (const Point* point : points.first(at)) seen.insert(point->input_shape.id);
  const bool lasts = after.id == points[std::min(start + 1, points.size() - 1)]->input_shape.id;
  if (before.id == 0 || after.id == 0 || seen.contains(after.id) || 4 * seen.size() > at || seen.size() > 4 || !lasts) {
    return std::nullopt;
  }
  const auto spelled = [](const InputShape& shape) { return bracketed(std::span(shape.sizes).first(shape.rank)); };
  const bool known = before.rank > 0 && after.rank > 0;
  return Trigger{Change::input_shape,
                 at,
                 {"state.shape_changed", {{"before", when(known, spelled(before))}, {"after", spelled(after)}}}};
}

Trigger find_trigger(Points points, Signal signal, const Climb& climb) {
  const std::size_t earliest = earliest_cause(points, signal, climb);
  std::optional<Trigger> found;
  for (std::size_t at = climb.start; at >= earliest && !found; --at) found = rate_jumped(points, at);
  for (std::size_t at = earliest; at <= climb.start && !found; ++at) found = scale_jumped(points, at);
  for (std::size_t at = earliest; at <= climb.start && !found; ++at) found = shape_changed(points, at, climb.start);
  if (found) return *found;

  const double rate = points[climb.start]->learning_rate;
  if (rate > largest(points.first(earliest), &Observation::learning_rate)) {
    return {Change::learning_rate, climb.start, {"state.rate_peaked", {{"rate", rate}}}};
  }
  // The first update is what raised the second step's loss.
  return {
      Change::none, climb.start == 1 ? 0 : climb.start, {"state.no_change", {{"rate", when(!std::isnan(rate), rate)}}}};
}

// Returns the layer whose gradient norm was the first to pass ten times its usual largest, or passed it furthest.
std::string first_layer(Points points, std::size_t onset, std::span<const std::string> names) {
  std::map<std::string_view, std::vector<std::size_t>> layers;
  for (std::size_t i = 0; i < names.size(); ++i) {
    layers[std::string_view(names[i]).substr(0, names[i].rfind('.'))].push_back(i);
  }
  std::string_view first;
  std::pair<std::size_t, double> best{points.size(), 0};  // the point, and minus the growth
  const std::size_t from = std::max<std::size_t>(onset, 1);
  for (const auto& layer : layers) {
    const auto norm = [&](const Point* point) {
      double result = 0;
      for (const std::size_t i : layer.second)
        result = std::hypot(result, i < point->norms.size() ? point->norms[i] : 0);
      return result;
    };
    double usual = 0;
    for (const Point* point : usual_before(points, from)) usual = std::max(usual, norm(point));
    std::size_t at = from;
    while (at < points.size() && norm(points[at]) <= 10 * usual) ++at;
    if (usual == 0 || at == points.size()) continue;
    if (const std::pair rank{at, -norm(points[at]) / usual}; rank < best) {
      best = rank;
      first = layer.first;
    }
  }
  return std::string(first);
}

}  // namespace

Divergence describe(Points points, Signal signal, const Climb& climb, std::int64_t last_step,
                    std::span<const std::string> names, bool overflowed) {
  const Trigger trigger = find_trigger(points, signal, climb);
  const std::int64_t onset = points[trigger.at]->step;
  const std::int64_t steps = last_step - onset + 1;
  const std::string layer = first_layer(points, trigger.at, names);

  const Message message{"state.divergence",
                        {{"overflowed", overflowed},
                         {"onset", onset},
                         {"steps", steps},
                         {"changed", trigger.change != Change::none},
                         {"trigger", trigger.message},
                         {"from_start", trigger.at == 0},
                         {"of_loss", signal == Signal::loss},
                         {"usual", climb.usual},
                         {"top", climb.top},
                         {"layer", layer}}};
  return {.onset = onset,
          .steps = steps,
          .growth = climb.top / climb.usual,
          .layer = layer,
          .change = trigger.change,
          .message = message};
}

}  // namespace firstfault::divergence
