// What changed when a climb began, and which layer went first.
#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "divergence/climb.h"
#include "words.h"

namespace firstfault::divergence {
namespace {

using words::text;

struct Trigger {
  Change change = Change::none;
  std::size_t at = 0;
  std::string cause;
  std::string fix;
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
  return Trigger{Change::learning_rate, at, text("the learning rate rose from ", before, " to ", after),
                 "Check the schedule, or whatever sets the learning rate at that step."};
}

std::optional<Trigger> scale_jumped(Points points, std::size_t at) {
  const double before = largest(usual_before(points, at), &Observation::input_scale);
  const double after = points[at]->input_scale;
  if (!(after > before * 2)) return std::nullopt;
  return Trigger{Change::input_scale, at,
                 text("the input's scale (root mean square) rose from ", before, " to ", after),
                 "Check the data that arrives at that step, and normalise it like the rest."};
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
  const auto spelled = [](const InputShape& shape) { return words::shape(std::span(shape.sizes).first(shape.rank)); };
  const std::string how =
      before.rank > 0 && after.rank > 0 ? text(" from ", spelled(before), " to ", spelled(after)) : "";
  return Trigger{Change::input_shape, at, text("the input's shape changed", how),
                 "Check that the loss is a mean and not a sum, and that the learning rate suits the new shape."};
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
    return {Change::learning_rate, climb.start, text("the learning rate, which was rising, had reached ", rate),
            text("Keep the peak learning rate well below ", rate, ", or clip the gradients.")};
  }
  // The first update is what raised the second step's loss.
  return {Change::none, climb.start == 1 ? 0 : climb.start, "",
          text("Lower the learning rate", std::isnan(rate) ? "" : text(" from ", rate),
               ", add a warm-up, normalise the inputs or clip the gradients.")};
}

// The layer whose gradient norm was the first to pass ten times its usual largest, or passed it furthest.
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

  const std::string what = signal == Signal::loss ? "the loss's magnitude" : "the gradient norm";
  std::string cause = trigger.change == Change::none ? text("From step ", onset, ", ")
                                                     : text("At step ", onset, " ", trigger.cause, ". From there ");
  cause += text(what, " grew from about ", words::number(climb.usual, 2), " to ", words::number(climb.top, 2), " in ",
                words::counted(steps, "step"), overflowed ? ", until a value was no longer finite." : ".");
  if (!layer.empty()) cause += text(" The gradient grew first in ", layer, ".");
  if (trigger.change == Change::none) {
    cause += trigger.at == 0 ? " It was unstable from the optimizer's first update."
                             : " No change was seen then in the learning rate, or in the input's scale or shape.";
  }
  const std::string resume = trigger.at == 0 ? "" : text(" Resume from a checkpoint older than step ", onset, ".");
  return {.onset = onset,
          .steps = steps,
          .growth = climb.top / climb.usual,
          .layer = layer,
          .change = trigger.change,
          .explanation = {overflowed ? "FF0701" : "FF0702", cause, trigger.fix + resume}};
}

}  // namespace firstfault::divergence
