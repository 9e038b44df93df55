// Declares what the parts of divergence detection share. A climb is a rise of the loss that lasts until the latest
// step.
#pragma once

#include <vector>

#include "firstfault/history.h"

namespace firstfault::divergence {

// Holds one step, or several merged: then `step` is the first, and each number is the largest.
struct Point : Observation {
  double gradient = kUnknown;  // the norm of all the gradients
  std::vector<float> norms;
};

// Chooses the loss's magnitude, or the gradient norm in a program whose loss is not seen.
enum class Signal : std::uint8_t { loss, gradient };

inline double size_of(const Point& point, Signal signal) {
  return signal == Signal::loss ? point.loss : point.gradient;
}

// Lists points oldest first, each with a known size.
using Points = std::span<const Point* const>;

// How many points show what was usual before a given one.
constexpr std::size_t kUsualPoints = 24;

// Locates a climb among the points.
struct Climb {
  std::size_t start = 0;  // the first point above the usual sizes
  double usual = 0;       // the typical size before it
  double top = 0;
};

// Says what it takes to call a climb a blow-up.
struct Threshold {
  double growth;       // over the upper edge of the usual sizes
  double over_first;   // over the run's first size: a converged run may bounce back to where it began
  double size;         // a loss that starts near 0, as with sparse rewards, grows by any factor
  std::size_t points;  // on the climb
  bool may_explode;    // one huge last rise is enough
};
// An overflow is evidence in itself, and float16 overflows early.
constexpr Threshold kAfterOverflow{.growth = 1e3, .over_first = 1e2, .size = 1e3, .points = 2, .may_explode = true};
constexpr Threshold kWhileFinite{.growth = 1e6, .over_first = 1e3, .size = 1e6, .points = 4, .may_explode = false};

// Finds the climb that the points end in, if it passes the threshold.
std::optional<Climb> find_climb(Points points, Signal signal, double first_size, const Threshold& threshold);

// Finds a blow-up that overflowed too soon to show its shape, known by the leap in the learning rate that set it off.
std::optional<Climb> find_climb_after_leap(Points points, double first_loss);

// Finds what changed when a climb began, and which layer went first.
Divergence describe(Points points, Signal signal, const Climb& climb, std::int64_t last_step,
                    std::span<const std::string> names, bool overflowed);

}  // namespace firstfault::divergence
